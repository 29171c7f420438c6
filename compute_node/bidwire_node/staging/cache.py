"""Keeps fetched inputs up to a size, and gives each task a copy or a clone of its own.

An entry is `cache-1/SOURCE.VERSION.SIZE.CRC.RANDOM/content`. It gets that name in one step, once it is whole.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
import zlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import anyio

from bidwire_node.keeper.disk.free_space import TIGHT_RESERVES
from bidwire_node.keeper.layout import CACHE
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.runtime.disk import reserve_bytes
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.runtime.ticks import next_tick

# For each owner, so that nobody's small input waits for another's large ones. Each holds a few megabytes.
MAX_FETCHES = 8
_LOOK_EVERY_S = 1.0
_BLOCK_BYTES = 4096
_CONTENT = "content"
_NAME = re.compile(r"([0-9a-f]{32})\.([0-9a-f]{32})\.(\d+)\.(\d+)\.[0-9a-f]+")

IsCached = Callable[[str], bool]
# Writes the input at a path, unless its present version is cached. Returns that version, if it has one.
Fetch = Callable[[Path, IsCached], Awaitable[str | None]]


@dataclass(slots=True, eq=False)
class _Entry:
    """One that an earlier agent left is not yet `trusted`: a power loss may have cut its files short."""

    path: Path
    version: str
    size: int
    crc: int
    trusted: bool
    kept: bool
    copiers: int = 0


class InputCache:
    """Touches the disk only once a job has an input. The least recently used entries go first."""

    def __init__(self, state_dir: Path, limit_bytes: int) -> None:
        self._root, self._limit_bytes = state_dir.resolve() / CACHE, limit_bytes
        self._locks: dict[str, asyncio.Lock] = {}
        self._wanted: Counter[str] = Counter()
        self._fetches = defaultdict[str, anyio.Semaphore](lambda: anyio.Semaphore(MAX_FETCHES))
        self._doomed: list[_Entry] = []
        self._kept_bytes = 0

    def has(self, source: str) -> bool:
        """One that is on its way counts too."""
        return (key := _key(source)) in self._entries or key in self._wanted

    async def use(
        self,
        owner: str,
        source: str,
        fetch: Fetch,
        copy: Callable[[Listing], None],
        fixed: bool = False,
        of_bytes: int = 0,
        sha256: str = "",
    ) -> None:
        """Call `copy`, in a thread, with the input's files. Tasks that want one source share its fetch.

        A `fixed` source has only one version, so a cached one needs no `fetch`. A part of an input of
        `of_bytes` is kept only if all of that would fit, since its last parts would push out its first.
        A file that `fetch` checks against a `sha256` needs no other checksum, which saves reading it again.
        """
        async with self.held(owner, source, fetch, fixed, of_bytes, sha256) as content:
            await in_thread(lambda: copy(_listing(content.parent)))

    @contextlib.asynccontextmanager
    async def held(
        self, owner: str, source: str, fetch: Fetch, fixed: bool = False, of_bytes: int = 0, sha256: str = ""
    ) -> AsyncIterator[Path]:
        """As `use`, but it gives the path of the content, which stays there meanwhile."""
        key = _key(source)
        self._wanted[key] += 1
        try:
            async with self._locks.setdefault(key, asyncio.Lock()):
                cached = await self._sound(key, sha256)
                entry = (
                    cached
                    if cached and fixed
                    else await self._current(owner, key, cached, fetch, of_bytes, sha256)
                )
                self._entries[key] = self._entries.pop(key)
                os.utime(entry.path)
                entry.copiers += 1
            try:
                yield entry.path / _CONTENT
            finally:
                entry.copiers -= 1
        finally:
            self._wanted -= Counter([key])
            if key not in self._wanted:
                del self._locks[key]
                if key in self._entries and not self._entries[key].kept:
                    self._drop(key)
            with anyio.CancelScope(shield=True):
                await self._trim()

    async def watch_disk(self) -> NoReturn:
        """Give the room back when the disk runs low, since all of it can be fetched again."""
        while True:
            if self._disk_shortage() and self._entries:
                await self._trim()
            await next_tick(_LOOK_EVERY_S)

    def _disk_shortage(self) -> int:
        try:
            disk = shutil.disk_usage(self._root)
        except OSError:
            return 0
        return max(TIGHT_RESERVES * reserve_bytes(disk.total) - disk.free, 0)

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        """By source, the least recently used first."""
        entries: dict[str, _Entry] = {}
        with contextlib.suppress(OSError):
            for path in sorted(self._root.iterdir(), key=lambda path: path.lstat().st_mtime_ns):
                if (match := _NAME.fullmatch(path.name)) and match[1] not in entries:
                    entries[match[1]] = _Entry(path, match[2], int(match[3]), int(match[4]), False, True)
                    self._kept_bytes += int(match[3])
                else:
                    self._doomed.append(_Entry(path, "", 0, 0, trusted=False, kept=False))
        return entries

    async def _sound(self, key: str, sha256: str) -> _Entry | None:
        if not (entry := self._entries.get(key)):
            return None
        # Someone may have cleared out the folder, too.
        with contextlib.suppress(OSError, InputError):
            listing = await _list(entry.path)
            if _size(listing) == entry.size and (
                entry.trusted or await in_thread(_is_intact, listing, entry.crc, sha256)
            ):
                entry.trusted = True
                return entry
        self._drop(key)
        return None

    async def _current(
        self, owner: str, key: str, cached: _Entry | None, fetch: Fetch, of_bytes: int, sha256: str
    ) -> _Entry:
        def is_cached(version: str) -> bool:
            return cached is not None and cached.version == _key(version)

        token = os.urandom(8).hex()
        fresh = _Entry(self._root / f"partial-{token}", "", 0, 0, trusted=True, kept=False)
        self._root.mkdir(0o700, exist_ok=True)
        fresh.path.mkdir()
        try:
            async with self._fetches[owner]:
                version = await fetch(fresh.path / _CONTENT, is_cached)
            if cached and version is not None and is_cached(version):
                fresh.path.rmdir()
                return cached
            listing = await _list(fresh.path)
            fresh.size = _size(listing)
            fresh.version = _key(token if version is None else version)
            if version is not None and max(fresh.size, of_bytes) <= self._limit_bytes:
                fresh.crc, fresh.kept = 0 if sha256 else await in_thread(_crc, listing), True
                name = f"{key}.{fresh.version}.{fresh.size}.{fresh.crc}.{token}"
                fresh.path = fresh.path.rename(self._root / name)
        except BaseException:
            self._doomed.append(fresh)
            raise
        if cached:
            self._drop(key)
        # Even one that is not to be kept serves the tasks that are waiting for it.
        self._entries[key] = fresh
        self._kept_bytes += fresh.size * fresh.kept
        return fresh

    def _drop(self, key: str) -> None:
        self._doomed.append(entry := self._entries.pop(key))
        self._kept_bytes -= entry.size * entry.kept

    async def _trim(self) -> None:
        excess, spare = self._kept_bytes - self._limit_bytes, []
        if shortage := self._disk_shortage():
            excess = max(excess, shortage)
        for key, entry in self._entries.items():
            if excess <= 0:
                break
            if key not in self._wanted:
                excess -= entry.size
                spare.append(key)
        for key in spare:
            self._drop(key)
        unused = [entry.path for entry in self._doomed if not entry.copiers]
        self._doomed = [entry for entry in self._doomed if entry.copiers]
        for path in unused:
            await in_thread(safe_paths.remove_tree, path)


def _key(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _listing(path: Path) -> Listing:
    return safe_paths.list_tree(path, {"": _CONTENT})


async def _list(path: Path) -> Listing:
    """One file is not worth a thread."""
    return _listing(path) if os.path.isfile(f"{path}/{_CONTENT}") else await in_thread(_listing, path)


def _size(listing: Listing) -> int:
    """With a block for each name, so that tiny files cannot fill the disk."""
    return sum(entry.size + _BLOCK_BYTES for entry in listing.entries)


def _is_intact(listing: Listing, crc: int, sha256: str) -> bool:
    if not sha256:
        return _crc(listing) == crc
    digest = hashlib.sha256()
    for entry in listing.entries:
        for block in safe_paths.blocks(listing.root, entry):
            digest.update(block)
    return digest.hexdigest() == sha256


def _crc(listing: Listing) -> int:
    crc = 0
    for entry in listing.entries:
        crc = zlib.crc32(os.fsencode(f"{entry.name} {entry.kind} {entry.size}"), crc)
        for block in safe_paths.blocks(listing.root, entry) if entry.size else ():
            crc = zlib.crc32(block, crc)
    return crc

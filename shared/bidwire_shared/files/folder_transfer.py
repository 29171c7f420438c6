"""Stores a folder in the cluster and fetches it, moving only the parts that the other side lacks."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.archive import LargeEntry, Place, Unpacker, first_name, no_such_part, pack_order
from bidwire_shared.files.index import MAGIC, Index, Part, decode_index
from bidwire_shared.files.packing import Content, Packed
from bidwire_shared.files.safe_paths import Entry, Listing
from bidwire_shared.files.transfer_link import TransferLink, together
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.transfer import (
    START_OVER,
    Get,
    GetPart,
    Put,
    PutIndex,
    PutPart,
    Result,
    Upload,
    is_set,
)
from bidwire_shared.runtime.threads import in_thread

_T = TypeVar("_T")
_PARTS_AT_ONCE = 6
_MAX_LINK_DEPTH = 8

Progress = Callable[[int], None]


class Cache(Protocol):
    async def __call__(
        self,
        name: str,
        write: Callable[[Path], Awaitable[None]],
        read: Callable[[Listing], None],
        of_bytes: int,
    ) -> None:
        """Have the file with the hash `name` written unless it is cached, and then read in a thread.

        Its folder is `of_bytes`.
        """


async def send_folder(
    link: TransferLink, folder: Packed, result: Result | None = None, progress: Progress = lambda _: None
) -> None:
    """Store a result, or else an upload. `progress` hears how much of `folder.size` the cluster has."""
    top = folder.top
    if not folder.parts:
        await link.put(top, Put(top.size, folder.sha256, result=result))
        progress(folder.size)
        return
    stored = 0

    def advance(more: int) -> None:
        nonlocal stored
        stored += more
        progress(stored)

    async def send(each: tuple[Part, Content]) -> None:
        part, content = each
        await link.put(content, PutPart(part.size, part.sha256, result=result, index=folder.sha256), advance)

    while missing := await link.put(top, PutIndex(top.size, folder.sha256, result=result)):
        parts = [each for at, each in enumerate(folder.parts) if is_set(missing, at)]
        progress(stored := folder.size - top.size - sum(part.size for part, _ in parts))
        try:
            await for_each(send, parts)
        except ClusterError as error:
            if error.code != START_OVER:
                raise
    progress(folder.size)


async def receive_folder(
    link: TransferLink, file: Upload | Result, place: Place, cache: Cache | None = None, only: str = ""
) -> None:
    """After a failure, what is at `place` is for the caller to remove.

    With `only`, just that file or folder in it is fetched, and a link that leads out of that becomes a copy.
    """
    await _Receiver(link, file, cache).receive(only, place)


async def receive_small_files(link: TransferLink, file: Result, place: Place) -> list[LargeEntry]:
    """The folder without its large files. It gives those, and a `GetPart` fetches each."""
    return await _Receiver(link, file, None).receive_small(place)


class _Receiver:
    def __init__(self, link: TransferLink, file: Upload | Result, cache: Cache | None) -> None:
        self._link, self._file, self._cache = link, file, cache
        self._index: Index | None = None
        self._first_names: dict[Part, bytes] = {}
        self._large: defaultdict[Part, list[LargeEntry]] = defaultdict(list)
        self._entries = self._size = 0
        # Threads that each make many short system calls only slow each other down.
        self._unpacking = threading.Lock()

    async def receive(self, only: str, place: Place) -> None:
        await self._unpack(only, place)
        files = set(self._index.files if self._index else ())
        if not (self._large.keys() <= files if only else self._large.keys() == files):
            raise InputError("the folder's index does not match its packs")
        self._size += sum(part.size for part in self._large) if only else 0
        await for_each(partial(self._place_large, place.root), list(self._large))

    async def receive_small(self, place: Place) -> list[LargeEntry]:
        await self._unpack("", place)
        return [entry for entries in self._large.values() for entry in entries]

    async def _unpack(self, only: str, place: Place, through: tuple[str, ...] = ()) -> None:
        """All but the large files. `through` has the paths whose links have led here."""
        if only in through or len(through) > _MAX_LINK_DEPTH:
            raise InputError(
                f"the links in {quoted(through[0], 200)} lead in a circle: take a folder above it"
            )
        unpackers = [] if self._index else await self._read_top(only, place)

        async def unpack(pack: Part) -> None:
            with contextlib.closing(Unpacker(place, only)) as unpacker:

                def take(data: bytes) -> None:
                    with self._unpacking:
                        unpacker.feed(data)

                await self._read(self._get(pack), pack.sha256, take)
                unpackers.append(self._finish(unpacker))

        if self._index:
            packs = await self._packs_with(self._index.packs, only) if only else self._index.packs
            if not through:
                self._size = sum(part.size for part in (packs if only else self._index.parts))
            await for_each(unpack, packs)
        if not any(unpacker.taken for unpacker in unpackers):
            raise no_such_part(only)
        for path, there in (each for unpacker in unpackers for each in unpacker.outside):
            await self._unpack(path, there, (*through, only))

    async def _read_top(self, only: str, place: Place) -> list[Unpacker]:
        """Learn the index, or else unpack the archive that is there instead."""
        index, file = bytearray(), self._file
        with contextlib.closing(Unpacker(place, only)) as unpacker:

            def take(data: bytes) -> None:
                is_index = index or (not unpacker.begun and data.startswith(MAGIC))
                (index.extend if is_index else unpacker.feed)(data)

            await self._read(Get(file), file.sha256 if isinstance(file, Upload) else "", take)
            if not index:
                return [self._finish(unpacker)]
        self._index = await in_thread(decode_index, bytes(index))
        return []

    async def _packs_with(self, packs: list[Part], only: str) -> list[Part]:
        """Those that may have the path, what is in it, or a link on the way to it."""
        key = pack_order(only)
        start = max(await self._count_before(packs, key + b"\0") - 1, 0)
        return packs[start : max(await self._count_before(packs, key + b"\1"), start + 1)]

    async def _count_before(self, packs: list[Part], key: bytes) -> int:
        """How many begin before the key, by bisection."""
        low, high = 0, len(packs)
        while low < high:
            if (pack := packs[middle := (low + high) // 2]) not in self._first_names:
                await self._read(self._get(pack), pack.sha256, (data := bytearray()).extend)
                self._first_names[pack] = pack_order(first_name(bytes(data)))
            low, high = (middle + 1, high) if self._first_names[pack] < key else (low, middle)
        return low

    def _finish(self, unpacker: Unpacker) -> Unpacker:
        unpacker.finish()
        self._entries += unpacker.taken
        if self._entries > safe_paths.MAX_ENTRIES:
            raise InputError(f"the folder has more than {safe_paths.MAX_ENTRIES:,} files")
        for entry in unpacker.large:
            self._large[entry.part].append(entry)
        return unpacker

    async def _place_large(self, root: Path, part: Part) -> None:
        entries = self._large.pop(part)

        def copy(source: Listing, entries: list[LargeEntry] = entries) -> None:
            for entry in entries:
                safe_paths.copy_file(source.root, source.entries[0], root, entry.name, entry.program)

        if self._cache:
            await self._from_cache(self._cache, self._get(part), part.sha256, copy)
            return
        first, *others = entries
        with safe_paths.create_file(root, first.name, first.program) as file:
            await self._link.get(self._get(part), part.sha256, file.write)
        if others:
            await in_thread(copy, Listing(root, [Entry("", "file", part.size, first.name)], []), others)

    def _get(self, part: Part) -> GetPart:
        return GetPart(self._file, sha256=part.sha256, size=part.size)

    async def _read(self, get: Get, sha256: str, take: Callable[[bytes], object]) -> None:
        def read(cached: Listing) -> None:
            for block in safe_paths.blocks(cached.root, cached.entries[0]):
                take(block)

        if self._cache and sha256:
            await self._from_cache(self._cache, get, sha256, read)
        else:
            await self._link.get(get, sha256, take)

    async def _from_cache(self, cache: Cache, get: Get, sha256: str, read: Callable[[Listing], None]) -> None:
        async def download(path: Path) -> None:
            with path.open("xb") as file:
                await self._link.get(get, sha256, file.write)

        await cache(sha256, download, read, self._size)


async def for_each(act: Callable[[_T], Awaitable[None]], items: Sequence[_T]) -> None:
    """A few at once."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            await act(item)

    await together(work() for _ in items[:_PARTS_AT_ONCE])

"""Measures what a task has added to the disks. All of it blocks, so the keeper does it in threads."""

import contextlib
import ctypes
import functools
import os
import stat
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bidwire_node.keeper.protocol import Container

Unit = Literal["bytes", "files"]
# By device and unit.
Usage = Counter[tuple[int, Unit]]

_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_STATX_BTIME_OFFSET = 80
_INSPECT_S = 60.0
# Files get their times from a clock that lags by up to a tick.
_CLOCK_TICK_S = 0.01


class FileId(NamedTuple):
    device: int
    inode: int


def walk(folder: str, left_out: Collection[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Each file and folder below `folder` once. Follows no link, and stays on one file system."""
    try:
        device = os.stat(folder).st_dev
    except OSError:
        return
    pending, linked = [os.path.realpath(folder)], set()
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                try:
                    info = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                if stat.S_ISDIR(info.st_mode):
                    if info.st_dev != device or entry.path in left_out:
                        continue
                    pending.append(entry.path)
                elif info.st_nlink > 1:
                    if info.st_ino in linked:
                        continue
                    linked.add(info.st_ino)
                yield entry.path, info


def allocated(info: os.stat_result) -> int:
    """The holes of a sparse file take no room."""
    return info.st_blocks * 512


def container_bytes(container: Container) -> int | None:
    """What it wrote outside its mounts. Only the runtime knows, whatever its storage driver."""
    import subprocess

    argv = [container.client, "container", "inspect", "--size", "--format={{.SizeRw}}", container.name]
    try:
        return int(subprocess.run(argv, capture_output=True, timeout=_INSPECT_S, check=False).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


@dataclass(slots=True)
class _File:
    path: str
    earlier_bytes: int
    bytes: int


class OpenFiles:
    """The files at `wanted` paths that a task was seen to have open for writing, deleted or not."""

    def __init__(self, started_at: float, wanted: Callable[[str], bool] = bool) -> None:
        self._started_at, self._wanted = started_at, wanted
        # Replaced whole and never changed, because two threads look.
        self._files: dict[FileId, _File] = {}

    def look(self, pids: Iterable[int]) -> dict[FileId, int]:
        """The bytes that the task has added to each."""
        found = {}
        for link in _written_descriptors(pids):
            with contextlib.suppress(OSError):
                info = os.stat(link)
                key = FileId(info.st_dev, info.st_ino)
                # A memfd is memory, though it looks like a deleted file.
                path = os.readlink(link) if stat.S_ISREG(info.st_mode) else ""
                if path and not path.startswith("/memfd:") and self._wanted(path):
                    if known := self._files.get(key):
                        earlier = known.earlier_bytes
                    else:
                        earlier = 0 if born_since(link, info, self._started_at) else allocated(info)
                    found[key] = _File(path, earlier, allocated(info))
        for key, closed in self._files.items():
            if key not in found and closed.bytes > closed.earlier_bytes:
                with contextlib.suppress(OSError):
                    info = os.lstat(closed.path)
                    if (info.st_dev, info.st_ino) == key:
                        # Whatever it gains from now on may be someone else's.
                        found[key] = _File(
                            closed.path, closed.earlier_bytes, min(closed.bytes, allocated(info))
                        )
        self._files = found
        return {key: max(file.bytes - file.earlier_bytes, 0) for key, file in found.items()}


def _written_descriptors(pids: Iterable[int]) -> Iterator[str]:
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    # The link's own mode tells how the file was opened.
                    if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        yield entry.path


def born_since(path: str, info: os.stat_result, since: float) -> bool:
    """False where the file system does not say when a file was made."""
    since -= _CLOCK_TICK_S
    if info.st_ctime < since:
        return False
    if (statx := _statx()) is None:
        return bool(getattr(info, "st_birthtime", 0) >= since)
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer):
        return False
    seconds, nanoseconds = struct.unpack_from("qI", answer, _STATX_BTIME_OFFSET)
    return bool(struct.unpack_from("I", answer)[0] & _STATX_BTIME and seconds + nanoseconds / 1e9 >= since)


@functools.cache
def _statx() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "statx", None)

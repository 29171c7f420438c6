"""Finds out whether a task has one of some files open for writing."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator

from bidwire_shared.files.safe_paths import Entry, inode_of
from bidwire_shared.runtime.threads import checkpoint

_START_FIELD = 19


def ticks_since_boot() -> int:
    """As Linux gives the start of a process."""
    if sys.platform != "linux":
        return 0
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


class OpenFiles:
    """Looks at every process that began at `since_ticks` or later: a container's are in no tree of ours."""

    def __init__(self, since_ticks: int) -> None:
        self._since_ticks = since_ticks
        # By pid and its folder's inode, which is another once the pid is used again.
        self._is_older: dict[tuple[str, int], bool] = {}

    def being_written(self, entries: Iterable[Entry]) -> str | None:
        """The name of one that is. They are matched by inode, as a container has other paths. Blocks."""
        files = [entry for entry in entries if entry.stamp]
        names = {inode_of(entry): entry.name for entry in files}
        find = self._open_for_writing if sys.platform == "linux" else _open_in_any_mode
        # To look at any file but these could hang on a file server that is down.
        for path in find({entry.source.rpartition("/")[2] for entry in files}):
            with contextlib.suppress(OSError):
                found = os.stat(path)
                if (name := names.get((found.st_dev, found.st_ino))) is not None:
                    return name
        return None

    def _open_for_writing(self, last_names: set[str]) -> Iterator[str]:
        for pid in self._pids():
            checkpoint()
            try:
                descriptors = os.listdir(f"/proc/{pid}/fd")
            except OSError:
                continue
            for link in (f"/proc/{pid}/fd/{descriptor}" for descriptor in descriptors):
                with contextlib.suppress(OSError):
                    is_named = os.readlink(link).rpartition("/")[2] in last_names
                    if is_named and os.lstat(link).st_mode & stat.S_IWUSR:
                        yield link

    def _pids(self) -> list[str]:
        known = self._is_older
        found = [(entry.name, entry.inode()) for entry in os.scandir("/proc") if entry.name.isdecimal()]
        self._is_older = {key: known[key] if key in known else self._began_before(key[0]) for key in found}
        return [pid for (pid, _), is_older in self._is_older.items() if not is_older]

    def _began_before(self, pid: str) -> bool:
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                return int(file.read(4096).rpartition(b")")[2].split()[_START_FIELD]) < self._since_ticks - 1
        except (OSError, IndexError):
            return False


def _open_in_any_mode(last_names: set[str]) -> Iterator[str]:
    import psutil

    for process in psutil.process_iter(["open_files"]):
        files = process.info["open_files"] or () if process.pid != os.getpid() else ()
        yield from (file.path for file in files if file.path.rpartition("/")[2] in last_names)

"""Follows the free space of the disks that Bidwire needs, and says when to ask who is taking it."""

import contextlib
import math
import os

from bidwire_node.keeper.disk.usage import Unit
from bidwire_shared.runtime.disk import reserve_bytes

# With less than this many reserves free, what nobody needs goes: the cluster's store stops growing at two.
TIGHT_RESERVES = 3
_MOST_RESERVED_FILES = 10_000
# About the most that a machine takes in a second. Looking this often sees the reserve being reached.
FASTEST = {"bytes": 8 * 2**30, "files": 500_000}
_LONGEST_S = 1.0
_SHORTEST_S = 0.001
_SHORTEST_WHILE_STILL_S = 0.005


class FreeSpace:
    """The free bytes, or the free inodes, of the disk that `path` is on."""

    def __init__(self, path: str, unit: Unit) -> None:
        self.path, self.unit = path, unit
        self.key = os.stat(path).st_dev, unit
        self.free = self.reserve = self._peak = 0
        self._falling = False
        self.read()

    def read(self) -> None:
        with contextlib.suppress(OSError):
            disk = os.statvfs(self.path)
            if self.unit == "bytes":
                free, self.reserve = (
                    disk.f_bavail * disk.f_frsize,
                    reserve_bytes(disk.f_blocks * disk.f_frsize),
                )
            else:
                free, self.reserve = disk.f_favail, min(disk.f_files // 16, _MOST_RESERVED_FILES)
            self._falling, self.free, self._peak = free < self.free, free, max(self._peak, free)

    def restart(self) -> None:
        self.read()
        self._peak = self.free

    @property
    def low(self) -> bool:
        return self.free < self.reserve

    @property
    def tight(self) -> bool:
        return self.free < TIGHT_RESERVES * self.reserve

    @property
    def look_again_s(self) -> float:
        if not self.reserve:
            return math.inf
        shortest = _SHORTEST_S if self._falling else _SHORTEST_WHILE_STILL_S
        return min(max((self.free - self.reserve) / FASTEST[self.unit], shortest), _LONGEST_S)

    @property
    def has_fallen(self) -> bool:
        """Whether it has fallen by enough to measure the tasks.

        The steps shrink with what is left. So a disk with room costs next to no measuring, and what a task
        wrote long ago is on record before the disk runs low, and is not taken for the cause.
        """
        step = max(self._peak - self.reserve, self.reserve) // 4
        return self.reserve > 0 and self._peak - self.free > step

    def take_fall(self) -> int:
        fall, self._peak = self._peak - self.free, self.free
        return fall


def watched_spaces(state_dir: str) -> list[FreeSpace]:
    """Of the node's disk, and of the store's where `bidwire up` has one on this machine."""
    paths = [state_dir]
    if home := os.environ.get("BIDWIRE_HOME"):
        paths.append(f"{home}/up/nats")
    spaces: dict[tuple[int, Unit], FreeSpace] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            for space in FreeSpace(path, "bytes"), FreeSpace(path, "files"):
                spaces.setdefault(space.key, space)
    return list(spaces.values())


class SpareFile:
    """A file that holds some room back. Once a disk is full, removing it lets the daemons work again."""

    _MOST_BYTES = 8 * 2**20

    def __init__(self, path: str, space: FreeSpace) -> None:
        self._path, self._space = path, space
        self._held = os.path.exists(path)

    def keep(self) -> None:
        space = self._space
        if not self._held and space.free > 2 * space.reserve and hasattr(os, "posix_fallocate"):
            self._held = True
            with contextlib.suppress(OSError), open(self._path, "wb") as file:
                os.posix_fallocate(file.fileno(), 0, min(space.reserve // 2, self._MOST_BYTES))

    def drop(self) -> None:
        if self._held:
            self._held = False
            with contextlib.suppress(OSError):
                os.unlink(self._path)

"""How much processes have written, as the kernel counts it."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import NamedTuple

from bidwire_node.keeper.processes.tree import LINUX


class Written(NamedTuple):
    """The kernel's counts for some processes: bytes passed to `write`, and bytes bound for a block device."""

    anywhere: int = 0
    to_storage: int = 0

    def plus(self, other: "Written") -> "Written":
        return Written(self.anywhere + other.anywhere, self.to_storage + other.to_storage)

    def minus(self, other: "Written") -> "Written":
        return Written(self.anywhere - other.anywhere, self.to_storage - other.to_storage)

    def at_most(self, device: int) -> int:
        """The likes of tmpfs have no block device, so there only the count that includes pipes is known."""
        return self.to_storage if os.major(device) else max(self)


_reaped_by_others = [Written()]


def written_by(pids: Iterable[int]) -> Written:
    """A process's counts include those of the children that it has reaped. Zero where there is no /proc."""
    total = Written()
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/io", "rb", buffering=0) as file:
            total = total.plus(parse_written(file.fileno()))
    return total


def parse_written(io_file: int | None) -> Written:
    """From a process's open /proc/PID/io."""
    words = [] if io_file is None else os.pread(io_file, 512, 0).split()
    return Written(int(words[3]), int(words[11])) if len(words) > 11 else Written()


def ended_tasks_wrote() -> Written:
    """The kernel adds the counts of each process that the keeper reaps to the keeper's."""
    return parse_written(_own_counts()).plus(_reaped_by_others[0]) if LINUX else Written()


@functools.cache
def _own_counts() -> int | None:
    """It stays open, since it is read three times for each task."""
    try:
        return os.open("/proc/self/io", os.O_RDONLY)
    except OSError:
        return None


def count_as_ended(written: Written) -> None:
    """For a task that a child of the keeper's has reaped."""
    _reaped_by_others[0] = _reaped_by_others[0].plus(written)

"""How much processes have written, as the kernel counts it."""

import contextlib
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


def written_by(pids: Iterable[int]) -> Written:
    """A process's counts include those of the children that it has reaped. Zero where there is no /proc."""
    total = Written()
    for pid in pids:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/io", "rb", buffering=0) as file:
            words = file.read(512).split()
            total = total.plus(Written(int(words[3]), int(words[11])))
    return total


def ended_tasks_wrote() -> Written:
    """The kernel adds the counts of each process that the keeper reaps to the keeper's."""
    return written_by([os.getpid()]) if LINUX else Written()

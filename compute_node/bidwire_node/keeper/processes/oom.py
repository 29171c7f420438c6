"""Has the kernel kill a task before a daemon when the machine runs out of memory, and notices when it did."""

import contextlib
import os
import time

# The highest. Among tasks, the kernel then chooses the one that uses most.
TASK_SCORE = 1000
_SAMPLE_EVERY_S = 1.0


class OomScore:
    """The keeper raises its own score around a spawn: set afterwards, it would miss the first children.

    No privilege is needed to raise it, or to put it back.
    """

    def __init__(self) -> None:
        self._file, self._own = -1, b""
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._own = os.read(self._file, 16)

    def set(self, score: int | None) -> None:
        """Processes spawned from now on inherit it. None gives the keeper its own back."""
        if self._own:
            with contextlib.suppress(OSError):
                os.pwrite(self._file, b"%d" % score if score else self._own, 0)


class OomKills:
    """The kernel counts its kills for the whole machine, and does not tell a parent whom it killed."""

    def __init__(self) -> None:
        self._older = self._newer = _count()
        self._sampled_at = time.monotonic()

    def sample(self, now: float, was_idle: bool = False) -> None:
        """Kills from while no task ran are left out. A long gap is no sign of that: a machine may thrash."""
        if now >= self._sampled_at + _SAMPLE_EVERY_S:
            count = _count()
            self._older, self._newer, self._sampled_at = count if was_idle else self._newer, count, now

    def any_lately(self) -> bool:
        return _count() > self._older


def _count() -> int:
    try:
        with open("/proc/vmstat", "rb") as file:
            return int(file.read().partition(b"\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return 0

"""How long each task waits for room. A wait for another job, or for `max_running`, does not count."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct


class Waits(Struct, frozen=True):
    """Seconds from arrival to start, over the jobs that started. `queued` is how many had to wait."""

    queued: int
    mean_s: float
    p50_s: float
    p95_s: float
    max_s: float


def summarize(waits: Iterable[float]) -> Waits:
    ordered = sorted(waits) or [0.0]

    def percentile(part: float) -> float:
        return ordered[math.ceil(part * len(ordered)) - 1]

    mean = sum(ordered) / len(ordered)
    return Waits(
        sum(wait > 0 for wait in ordered), round(mean, 3), percentile(0.5), percentile(0.95), ordered[-1]
    )


@dataclass(slots=True)
class _Line:
    """A job's tasks that have yet to start, which they do in order of index."""

    waiting: set[int]
    at_once: int
    ready_at: float | None
    ends: list[float] = field(default_factory=list)

    def wait(self, index: int, until: float) -> float:
        """Beyond the first `at_once`, each task may start only when one more has ended."""
        turn = index - self.at_once
        if self.ready_at is None or turn >= len(self.ends):
            return math.inf if until == math.inf else 0.0
        return max(until - (self.ready_at if turn < 0 else self.ends[turn]), 0.0)


class WaitLog:
    """A job is known by its first task's number. A task's number is that plus its index."""

    def __init__(self) -> None:
        self.of_started: dict[int, float] = {}
        self._of_left: dict[int, float] = {}
        self._lines: dict[int, _Line] = {}

    def submitted(self, first: int, count: int, max_running: int | None, ready_at: float | None) -> None:
        self._lines[first] = _Line(set(range(count)), max_running or count, ready_at)

    def ready(self, first: int, now: float) -> None:
        if line := self._lines.get(first):
            line.ready_at = now

    def started(self, first: int, index: int, now: float) -> None:
        """Only its first start counts."""
        self._close(first, index, now, self.of_started)

    def left(self, first: int, index: int, when: float) -> None:
        """Without having started. One that is turned away leaves at infinity."""
        self._close(first, index, when, self._of_left)

    def ended(self, first: int, now: float) -> None:
        if line := self._lines.get(first):
            line.ends.append(now)

    def so_far(self, now: float) -> Iterator[tuple[int, float]]:
        """Every submitted task's number and wait, whether it has started, has left or still waits."""
        yield from self.of_started.items()
        yield from self._of_left.items()
        for first, line in self._lines.items():
            yield from ((first + index, line.wait(index, now)) for index in line.waiting)

    def _close(self, first: int, index: int, when: float, waits: dict[int, float]) -> None:
        if (line := self._lines.get(first)) and index in line.waiting:
            waits[first + index] = line.wait(index, when)
            line.waiting.remove(index)
            if not line.waiting:
                del self._lines[first]

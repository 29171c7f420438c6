"""The time as the state machine takes it, and its timers."""

import heapq
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

_TIMERS_PER_STEP = 128


class Now(NamedTuple):
    """Durations and deadlines use `mono`. `wall` may jump, and only stamps what people read."""

    mono: float
    wall: float


def read_clock() -> Now:
    return Now(time.monotonic(), time.time())


class Clock:
    """It stands still during a step."""

    def __init__(self, now: Now) -> None:
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        self.set(now)

    def set(self, now: Now) -> None:
        self.mono, self.wall = now
        self.date = datetime.fromtimestamp(now.wall, UTC)

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.mono + seconds, next(self._numbers), action))

    def run_timers(self) -> None:
        """A backlog's queue timeouts may all come together, and must not keep the leader from its journal."""
        left = _TIMERS_PER_STEP
        while left and self._timers and self._timers[0][0] <= self.mono:
            heapq.heappop(self._timers)[2]()
            left -= 1

    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

"""Chooses how many calls a worker gets at once, from how long its last ones took."""

import math

_LEAST_BATCH_S, _LONGEST_BATCH_S = 0.02, 0.5
# A worker has one batch at a time, so it is idle for one round trip in so many.
_ROUND_TRIPS = 10
_MAX_CALLS = 1000


class Batching:
    """For one worker. The `size` starts at 1 and at most doubles, since the next calls may be longer."""

    def __init__(self) -> None:
        self.size = 1
        self._round_trip_s = math.inf

    @property
    def hand_back_s(self) -> float:
        """A batch that takes so long was misjudged."""
        return 2 * self._batch_s

    @property
    def _batch_s(self) -> float:
        return min(max(_ROUND_TRIPS * self._round_trip_s, _LEAST_BATCH_S), _LONGEST_BATCH_S)

    def ran(self, calls: int, busy_s: float, elapsed_s: float) -> None:
        self._round_trip_s = min(self._round_trip_s, elapsed_s - busy_s)
        fitting = int(calls * self._batch_s / max(busy_s, 1e-9))
        self.size = max(1, min(fitting, max(2 * calls, self.size), _MAX_CALLS))

    def waited(self, idle_s: float) -> None:
        """Calls that come after a pause are new work."""
        if idle_s > self._batch_s:
            self.size = 1

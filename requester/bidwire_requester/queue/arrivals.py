"""Lets new jobs into the queue: at once, or in groups while short ones stream in one by one.

Nodes that keep up with such a stream would get each job alone, and every message and journal write for
it would be one of its own. A group shares them.
"""

import math

from bidwire_requester.clock import Clock
from bidwire_requester.queue.waiting import PREFETCH_S, Queue, QueuedJob

_STREAM_GAP_S = 0.005


class Arrivals:
    def __init__(self, queue: Queue, clock: Clock) -> None:
        self._queue, self._clock = queue, clock
        self._last_at = -math.inf

    def add(self, queued: QueuedJob) -> None:
        queue = self._queue
        gap_s, self._last_at = self._clock.mono - self._last_at, self._clock.mono
        # A job that already waits could overtake this one meanwhile, and keep the room for days.
        gathers = gap_s < _STREAM_GAP_S and queued.shape.is_short and not queue.order
        queue.arriving.append(queued)
        if not gathers:
            queue.let_in()
        elif len(queue.arriving) == 1:
            self._clock.after(PREFETCH_S, queue.let_in)

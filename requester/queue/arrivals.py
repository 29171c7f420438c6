"""Lets new jobs into the queue: at once, or in groups while short ones stream in one by one.

Nodes that keep up with such a stream would get each job alone, and every message and journal write for
it would be one of its own. A group shares them.
"""

import math

from requester.auction.prefetch import PREFETCH_S, is_short
from requester.scheduler_state import SchedulerState
from requester.state.entities import Job

_STREAM_GAP_S = 0.005


class Arrivals:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._last_at = -math.inf

    def add(self, job: Job, alone: bool) -> None:
        """`alone` means that the job was the only one in its request."""
        cluster, queue = self._cluster, self._cluster.queue
        queued = cluster.open_job(job)
        gap_s, self._last_at = cluster.now.mono - self._last_at, cluster.now.mono
        # A job that already waits could overtake this one meanwhile, and keep the room for days.
        gathers = alone and gap_s < _STREAM_GAP_S and is_short(queued.shape) and not queue.order
        queue.arriving.append(queued)
        if not gathers:
            queue.let_in()
        elif len(queue.arriving) == 1:
            cluster.after(PREFETCH_S, queue.let_in)

"""The jobs that run and those that wait, as time passes."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from bidwire.simulator.cluster import Cluster, Place, Request, has_room
from bidwire.simulator.reservations import Reservations
from bidwire.simulator.trace import TraceJob
from bidwire_requester.config.settings import Config
from bidwire_requester.nodes.node_state import NodeState


class Timing(NamedTuple):
    """The rules of a timed run. With `timeouts`, each job's duration is known beforehand as its timeout."""

    reserve_after_s: float = Config().reserve_after_s
    timeouts: bool = False


class Floor:
    """As in the requester, each shape has a queue, served by age. Without `timing` none waits or ends.

    `allocated_s` and `reserved_s` sum, over time, the GPU that jobs hold and that idles on reserved nodes.
    """

    def __init__(self, cluster: Cluster, jobs: Sequence[TraceJob], timing: Timing | None) -> None:
        self._cluster, self._jobs, self._timing = cluster, jobs, timing
        self._reservations = Reservations(cluster)
        self._queues: dict[Request, deque[int]] = {}
        # A queue that moves is not starved, however old its first job.
        self._moved_at: dict[Request, float] = {}
        self._ends: list[tuple[float, int]] = []
        self._opened: dict[NodeState, None] = {}
        self._now = self._arrival(0)
        self._review_at = math.inf
        self.places: dict[int, Place] = {}
        self.waits: dict[int, float] = {}
        self.demand = self.allocated = 0
        self.allocated_s = self.reserved_s = 0.0

    def arrive(self, number: int) -> None:
        job = self._jobs[number]
        if self._timing:
            self.run_until(self._arrival(number))
            self._advance(self._arrival(number))
        request = self._cluster.submit(job, self._arrival(number))
        # Where older jobs of its shape still wait, only a reserved node can have room for it.
        among = list(self._reservations.held) if request in self._queues else None
        if not self._start(number, request, among) and self._timing:
            if not self._cluster.suitable(request):
                return
            self._queues.setdefault(request, deque()).append(number)
        if self._queues:
            self._review_at = self._now
        self.demand += job.gpu_demand

    def run_until(self, time: float) -> None:
        ends = self._ends
        while (now := min(ends[0][0] if ends else math.inf, self._review_at)) <= time and now < math.inf:
            self._advance(now)
            while ends and ends[0][0] == now:
                _, number = heapq.heappop(ends)
                self._opened[self._cluster.end(number, self._jobs[number], self.places[number])] = None
                del self._reservations.ends_by[number]
                self.demand -= self._jobs[number].gpu_demand
                self.allocated -= sum(milli for _, milli in self.places[number].shares)
            while self._opened:
                self._serve()
            self._review()

    def _arrival(self, number: int) -> float:
        return self._jobs[number].arrives_s or 0.0

    def _advance(self, now: float) -> None:
        self.allocated_s += self.allocated * (now - self._now)
        self.reserved_s += self._reservations.idle_gpu_milli() * (now - self._now)
        self._now = now

    def _review(self) -> None:
        assert self._timing
        delay = self._timing.reserve_after_s
        heads = sorted((queue[0], request) for request, queue in self._queues.items())
        due = [
            max(self._arrival(number), self._moved_at.get(request, 0)) + delay for number, request in heads
        ]
        starved = [head for head, at in zip(heads, due, strict=True) if at <= self._now]
        self._reservations.review(starved, self._now)
        self._review_at = min((at for at in due if at > self._now), default=math.inf)

    def _serve(self) -> None:
        """No waiting job could start before, so only the nodes that opened up can take one.

        A job that gives up a reservation opens that node, and serving begins again with the oldest.
        """
        opened, self._opened = list(self._opened), {}
        turns = [(queue[0], 0, request) for request, queue in self._queues.items()]
        heapq.heapify(turns)
        while turns and not self._opened:
            number, at, request = heapq.heappop(turns)
            queue = self._queues[request]
            if self._start(number, request, opened):
                del queue[at]
                if not at:
                    self._moved_at[request] = self._now
            else:
                at = self._next_backfiller(request, at, opened)
            if at < len(queue):
                heapq.heappush(turns, (queue[at], at, request))
            elif not queue:
                del self._queues[request]
        if self._opened:
            self._opened.update(dict.fromkeys(opened))

    def _next_backfiller(self, request: Request, after: int, opened: list[NodeState]) -> int:
        """The place in the shape's queue of the next job that is short enough for a reserved node."""
        queue, reservations = self._queues[request], self._reservations
        windows = [
            reservations.window(peer, self._now)
            for peer in opened
            if peer in reservations.held and has_room(peer, request.terms.need)
        ]
        if widest := max((window for window in windows if window.admits(self._now)), default=None):
            for at, number in enumerate(queue):
                if at > after and widest.admits(self._ends_by(number)):
                    return at
        return len(queue)

    def _ends_by(self, number: int) -> float:
        runs_s = self._jobs[number].runs_s
        return (
            self._now + runs_s if self._timing and self._timing.timeouts and runs_s is not None else math.inf
        )

    def _start(self, number: int, request: Request, among: list[NodeState] | None) -> bool:
        job, reservations, ends_by = self._jobs[number], self._reservations, self._ends_by(number)
        if among is not None and not (among := [peer for peer in among if has_room(peer, job.need)]):
            return False
        place = self._cluster.start(
            number, job, request, among, reservations.barred(number, job.need, ends_by, self._now)
        )
        if not place:
            return False
        self.places[number] = place
        self.allocated += sum(milli for _, milli in place.shares)
        if self._timing:
            self.waits[number] = self._now - self._arrival(number)
            if job.runs_s is not None:
                heapq.heappush(self._ends, (self._now + job.runs_s, number))
                reservations.ends_by[number] = ends_by
            for released in reservations.started(number, self._cluster.peers[place.node], self._now):
                self._opened[released] = None
        return True

"""Who is next in one scheduling pass: by priority and then age, among the jobs that might now find room."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial

from bidwire_requester.clock import Clock
from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.openings import Openings
from bidwire_requester.queue.waiting import Queue, QueuedJob, Shape, SortKey

# A pass stops at this much work, in tasks planned or their like, so that messages are not kept waiting.
BUDGET = 512
_GROUPS_PER_WORK = 40
# A look at one node costs as much as a look at this many groups.
_GROUPS_PER_NODE = 16
_RECHECK_S = 1.0


class Order:
    """Call `served` after each `next_job`, and `finish` at the end."""

    def __init__(self, queue: Queue, node_index: NodeIndex, clock: Clock) -> None:
        self._queue, self._node_index, self._clock = queue, node_index, clock
        self.budget = BUDGET
        # The only nodes worth a look for the present job, or None for all.
        self.among: list[NodeState] | None = None
        self._breadth = 0
        self._opened = Openings(node_index.opened, queue.least_cpu_milli)
        # Shapes to be served out of `queue.order`: fresh ones, and those that come round again.
        self._later = [(shape.listed_under, id(shape), shape) for shape in queue.fresh if shape.listed_under]
        heapq.heapify(self._later)
        self._shapes = self._in_order(self._later)
        self._has_run_out = False
        # Jobs that left room unused. They stand aside until the end, so that later ones get a look.
        self._passed: list[QueuedJob] = []

    def next_job(self) -> QueuedJob | None:
        if self.budget <= 0:
            return None
        for shape in self._shapes:
            if queued := shape.head():
                self._breadth = self._node_index.breadth(shape.request)
                few = len(self._opened) <= self._breadth // _GROUPS_PER_NODE + len(queued.placed)
                self.among = self._opened.pruned() if few and shape not in self._queue.fresh else None
                return queued
            self._queue.relist(shape)
        self._has_run_out = True
        return None

    def served(self, queued: QueuedJob, no_room: bool, skipped: Iterable[int], work: int) -> None:
        """`no_room` holds for the job's whole shape. The `skipped` tasks go behind its others."""
        queue, shape = self._queue, queued.shape
        for index in skipped:
            if index in queued.due:
                queued.due[index] = queued.due.pop(index)
        self.budget -= work
        # A look that changed nothing is free, or every pass could stop at the same place.
        if self.among is None and (work or (no_room and shape in queue.fresh)):
            self.budget -= 1 + self._breadth // _GROUPS_PER_WORK
        if no_room:
            if self.among is None:
                shape.blocked = not any(other.shape is shape for other in self._passed)
            queue.fresh.pop(shape, None)
            return
        if shape.head() is queued and self.budget > 0:
            shape.pop()
            self._passed.append(queued)
            shape.blocked = False
        if head := shape.head():
            heapq.heappush(self._later, (head.sort_key, id(shape), shape))
        queue.relist(shape)

    def finish(self) -> None:
        self._node_index.opened = {} if self._has_run_out else dict.fromkeys(self._opened.pruned())
        for queued in self._passed:
            self._queue.put_back(queued)
            # It may get a node that it passed over without any event, as its history changes.
            if queued.due and queued.recheck_at <= self._clock.mono:
                queued.recheck_at = self._clock.mono + _RECHECK_S
                self._clock.after(_RECHECK_S, partial(self._queue.wake, queued))

    def _in_order(self, later: list[tuple[SortKey, int, Shape]]) -> Iterator[Shape]:
        """The shapes that an opened node may help, merged with those in `later`."""
        was_fresh, opened = set(self._queue.fresh), self._opened
        for sort_key, shape in list(self._queue.order) if opened else ():
            while later and later[0][0] <= sort_key:
                yield heapq.heappop(later)[2]
            if shape not in was_fresh and opened.could_take(shape.request.need):
                yield shape
            elif not opened:
                break
        while later:
            yield heapq.heappop(later)[2]

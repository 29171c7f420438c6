"""Who is next in one scheduling pass: the owner who holds least, among the jobs that might now find room."""

import heapq
import math
from collections.abc import Iterable
from functools import partial

from bidwire_requester.clock import Clock
from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.lines import Line, Place, SortKey
from bidwire_requester.queue.openings import Openings
from bidwire_requester.queue.waiting import Queue, QueuedJob, Shape

# A pass stops at this much work, in tasks planned or their like, so that messages are not kept waiting.
BUDGET = 512
_GROUPS_PER_WORK = 40
# A look at one node costs as much as a look at this many groups.
_GROUPS_PER_NODE = 16
_RECHECK_S = 1.0


class _Cursor:
    """Goes through one line: its fresh shapes, those that come round again, and those that openings help."""

    def __init__(self, line: Line[Shape], fresh: list[Shape], opened: Openings) -> None:
        self.line, self._opened, self._was_fresh = line, opened, set(fresh)
        self.next = [(shape.listed_under, id(shape), shape) for shape in fresh if shape.listed_under]
        heapq.heapify(self.next)
        self._unseen = line.shapes[::-1] if opened else []

    def peek(self) -> SortKey | None:
        unseen, opened = self._unseen, self._opened
        while unseen and opened and not (self.next and self.next[0][0] <= unseen[-1][0]):
            sort_key, shape = unseen.pop()
            if shape not in self._was_fresh and opened.could_take(shape.request.need):
                heapq.heappush(self.next, (sort_key, id(shape), shape))
        return self.next[0][0] if self.next else None


class Order:
    """Call `served` after each `next_job`, and `finish` at the end."""

    def __init__(self, queue: Queue, node_index: NodeIndex, clock: Clock) -> None:
        self._queue, self._node_index, self._clock = queue, node_index, clock
        self.budget = BUDGET
        # For the present job: the only nodes worth a look, or None for all; and how many tasks it may
        # place before it is another owner's turn.
        self.among: list[NodeState] | None = None
        self.most = BUDGET
        self._breadth = 0
        self._opened = opened = Openings(node_index.opened, queue.least_cpu_milli)
        fresh: dict[Line[Shape], list[Shape]] = {}
        for shape in queue.fresh:
            fresh.setdefault(shape.owners_line, []).append(shape)
        self._has_fresh = fresh.keys()
        # The lines that only an opening could help, the first last. They get a cursor when they are reached.
        self._unreached = queue.order.ranked()[::-1] if opened else []
        self._cursors: list[tuple[Place, _Cursor]] = []
        for line, shapes in fresh.items():
            self._push(_Cursor(line, shapes, opened))
        self._serving: _Cursor | None = None
        self._has_run_out = False
        # Jobs that left room unused. They stand aside until the end, so that later ones get a look.
        self._passed: list[QueuedJob] = []

    def next_job(self) -> QueuedJob | None:
        while self.budget > 0 and (cursor := self._next_cursor()):
            shape = heapq.heappop(cursor.next)[2]
            if queued := shape.head():
                self._breadth = self._node_index.breadth(shape.request)
                few = len(self._opened) <= self._breadth // _GROUPS_PER_NODE + len(queued.placed)
                # An opening is of use to a task across nodes only together with the room on others.
                is_enough = few and shape.key.nodes == 1 and shape not in self._queue.fresh
                self.among = self._opened.pruned() if is_enough else None
                self.most = self._turn(cursor.line, shape)
                return queued
            self._queue.relist(shape)
        self._has_run_out = self.budget > 0
        return None

    def served(self, queued: QueuedJob, no_room: bool, skipped: Iterable[int], work: int, tasks: int) -> None:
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
        if shape.head() is queued and self.budget > 0 and tasks < self.most:
            shape.pop()
            self._passed.append(queued)
            shape.blocked = False
        if (head := shape.head()) and self._serving:
            heapq.heappush(self._serving.next, (head.sort_key, id(shape), shape))
        queue.relist(shape)

    def finish(self) -> None:
        self._node_index.opened = {} if self._has_run_out else dict.fromkeys(self._opened.pruned())
        for queued in self._passed:
            self._queue.put_back(queued)
            # It may get a node that it passed over without any event, as its history changes.
            if queued.due and queued.recheck_at <= self._clock.mono:
                queued.recheck_at = self._clock.mono + _RECHECK_S
                self._clock.after(_RECHECK_S, partial(self._queue.wake, queued))

    def _push(self, cursor: _Cursor) -> None:
        if first := cursor.peek():
            place = Place(self._queue.order.score(cursor.line), first, cursor.line.number)
            heapq.heappush(self._cursors, (place, cursor))

    def _next_cursor(self) -> _Cursor | None:
        cursors, unreached = self._cursors, self._unreached
        if self._serving:
            self._push(self._serving)
        while True:
            while unreached and self._opened and not (cursors and cursors[0][0] < unreached[-1][0]):
                if (line := unreached.pop()[1]) not in self._has_fresh:
                    self._push(_Cursor(line, [], self._opened))
            if not cursors:
                return None
            place, self._serving = heapq.heappop(cursors)
            # Its owner's other line may have been served since.
            if place.score >= self._queue.order.score(self._serving.line):
                return self._serving
            self._push(self._serving)

    def _turn(self, line: Line[Shape], shape: Shape) -> int:
        """Until the owner's share passes that of the next line."""
        order, owner = self._queue.order, line.owner
        rivals = [*self._cursors[:1], *(self._unreached[-1:] if self._opened else ())]
        if not (owner and rivals and order.is_contested):
            return BUDGET
        lead = min(place.score for place, _ in rivals) - order.score(line)
        each = self._queue.shares.share(owner, shape.use, line.of_gpus) * shape.key.nodes
        return min(max(math.ceil(max(lead, 0) / each), 1), BUDGET) if each else BUDGET

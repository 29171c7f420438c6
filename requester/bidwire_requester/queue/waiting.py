"""The jobs that wait, in one line for each shape, served by their owner's share, priority and age."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple, TypeVar

from bidwire_requester.clock import Clock
from bidwire_requester.kinds import kind_of
from bidwire_requester.kinds.batch import backoff_s
from bidwire_requester.nodes.node_index import PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.lines import Line, Lines, SortKey
from bidwire_requester.queue.shares import Owner, Shares, Use
from bidwire_requester.state.entities import Job
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.messages import Decline

# How much work is sent ahead to a node that gets through short tasks.
PREFETCH_S = 0.04
_STREAM_GAP_S = 0.005
_FRONT = 7
_MAX_DECLINE_BACKOFF_S = 10.0
_REPEATED_ASKS_PER_S = 50

_Key = TypeVar("_Key")


class Declined(NamedTuple):
    """A node is not asked for this job again before `until`."""

    reason: str
    until: float
    times: int
    busy: bool
    cause: str


class ShapeKey(NamedTuple):
    request: PlacementRequest
    # The longest that one of its tasks may hold a node's room.
    longest_s: float
    owner: str
    # Set for a job whose tasks are bound, which must not stand at the head of jobs that could go anywhere.
    job: str
    is_preemptible: bool
    is_urgent: bool
    # How many nodes one of its tasks takes at once.
    nodes: int


@dataclass(slots=True, eq=False)
class Shape:
    """One owner's jobs that are alike for placing, so that one look at the nodes answers for all."""

    key: ShapeKey
    request: PlacementRequest
    owner: Owner
    owners_line: "Line[Shape]"
    # What each of its tasks counts against its owner, on each of its nodes.
    use: Use
    # A heap of those that may have a task to place.
    line: "list[tuple[SortKey, QueuedJob]]" = field(default_factory=list)
    # How many unfinished jobs have this shape.
    jobs: int = 0
    # The sort key under which it stands in its owner's line.
    listed_under: SortKey | None = None
    # No node had room at the last look, so only nodes that open up need another.
    blocked: bool = False
    # When a task of it was last placed, and before when it need not look for a node to reserve.
    awarded_at: float = -math.inf
    review_at: float = -math.inf
    # The earliest wall time that its reservation has promised. Backfill must not push that back.
    room_by: float = math.inf
    # Before when it need not look for tasks to move.
    search_moves_at: float = -math.inf
    # A moving average over its latest tasks.
    runtime_s: float | None = None
    # Nodes that may want work sent ahead, and when a task of this shape last ended there.
    wants_prefetch: dict[NodeState, float] = field(default_factory=dict)
    # For explanations: each text that is dear to work out, with the stamp under which it holds.
    explained: dict[str, tuple[int, str]] = field(default_factory=dict)

    @property
    def is_short(self) -> bool:
        """Whether its tasks need no GPU, and have lately taken so little time that round trips matter."""
        return (self.runtime_s or PREFETCH_S) * 2 <= PREFETCH_S and not self.request.need.gpu_count

    @property
    def allowed(self) -> float:
        """How many more of its tasks its owner's limit on GPUs allows."""
        left = self.owner.gpu_limit_milli - self.owner.firm_gpu_milli
        is_limited = left < math.inf and self.use.gpu_milli and not self.key.is_preemptible
        return max(left // (self.use.gpu_milli * self.key.nodes), 0) if is_limited else math.inf

    def head(self) -> "QueuedJob | None":
        """The first job with a task to place. Those before it leave the line."""
        while self.line and self.allowed:
            queued = self.line[0][1]
            if queued.wanted:
                return queued
            self.pop()
        return None

    def front(self) -> "list[QueuedJob]":
        """A few of the first jobs with a task to place, in order."""
        return [queued for _, queued in sorted(self.line[:_FRONT]) if queued.wanted]

    def pop(self) -> None:
        heapq.heappop(self.line)[1].in_line = False


class QueuedJob:
    """An unfinished job's place in the queue."""

    __slots__ = (
        *("active", "by_pool", "closed", "declines", "due", "in_line", "job", "kind", "limit", "pins"),
        *("placed", "planned", "recheck_at", "request", "shape", "sort_key", "timed"),
    )

    def __init__(self, job: Job, shape: Shape) -> None:
        self.job, self.shape, self.request, self.kind = job, shape, shape.request, kind_of(job.spec)
        self.sort_key: SortKey = (-job.spec.priority, job.order)
        # It is in its shape's line; it has ended; its queue timeout has a timer.
        self.in_line = self.closed = self.timed = False
        # How many of its unstarted tasks are in open auctions.
        self.planned = 0
        # Its other tasks that wait for an attempt, whose pause is over and that are in no auction.
        self.due: dict[int, None] = dict.fromkeys(sorted(job.again))
        # Its attempts and planned tasks, or their members: on each node, in each pool, and in all.
        self.placed: dict[NodeState, int] = {}
        self.by_pool: dict[str, int] = {}
        self.active = 0
        self.limit = job.spec.max_running if job.spec.pools is None else _most_at_once(job.spec)
        # If its tasks are bound to nodes: the task of each node that is there to take it.
        self.pins: dict[str, int] | None = {} if self.kind.is_bound else None
        self.declines: dict[NodeState, Declined] = {}
        self.recheck_at = 0.0

    def __lt__(self, other: "QueuedJob") -> bool:
        """Sort keys tie only when a job is retried while its closed entry is still in the line."""
        return self.closed

    @property
    def unplanned(self) -> int:
        """Its unstarted tasks that are free to start and in no auction."""
        if self.closed or self.job.is_deferred:
            return 0
        unstarted = self.kind.unstarted(self.job)
        return unstarted - self.planned if unstarted > self.planned else 0

    @property
    def wanted(self) -> int:
        """How many tasks would go to auction now, if there were room."""
        waiting = self.unplanned + len(self.due)
        return waiting if self.limit is None else max(min(waiting, self.limit - self.at_once), 0)

    @property
    def at_once(self) -> int:
        """What `limit` caps. A task across nodes counts once, from its auction to the end of its pause."""
        if self.job.spec.nodes == 1:
            return self.active
        return self.job.counts["running"] + self.planned + len(self.job.again) - len(self.due)

    def make_due(self, index: int) -> None:
        """A task whose node is away waits outside the queue, so that it is in no other job's way."""
        if self.pins is None or self.job.tasks[index].node in self.pins:
            self.due[index] = None

    def set_pins(self, present: Collection[str]) -> None:
        """`present` are the nodes that are there to take their tasks."""
        job, before = self.job, self.pins or {}
        self.pins = {task.node: index for index, task in job.tasks.items() if task.node in present}
        self.due = {index: None for index in self.due if job.tasks[index].node in present}
        self.due.update(
            (i, None) for name, i in self.pins.items() if before.get(name) != i and i in job.again
        )

    def change_pool(self, node: NodeState, pool: str) -> None:
        """Call before a node's info names another pool."""
        _add(self.by_pool, node.info.pool, -self.placed[node])
        _add(self.by_pool, pool, self.placed[node])

    def nodes_lacking(self, nodes: Iterable[NodeState]) -> int:
        """How many more than these one of its tasks would need."""
        spec, pools = self.job.spec, (node.info.pool for node in nodes)
        return self.kind.nodes_needed(spec) - self.kind.nodes_found(spec, pools)

    def wants(self, node: NodeState) -> bool:
        """Whether a task of it may go to this node, as far as its binding tells."""
        return self.pins is None or self.pins.get(node.name) in self.due


def _add(counts: dict[_Key, int], key: _Key, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        del counts[key]


def _most_at_once(spec: JobSpec) -> int | None:
    maximums = [share.max for share in spec.pools.values()] if spec.pools else [None]
    in_pools = None if None in maximums else sum(filter(None, maximums))
    return min((limit for limit in (spec.max_running, in_pools) if limit is not None), default=None)


class Queue:
    """`for_owner` adds to a request what the rankers must know of the job's owner."""

    def __init__(
        self, clock: Clock, shares: Shares, for_owner: Callable[[PlacementRequest, str], PlacementRequest]
    ) -> None:
        self._clock, self.shares, self._for_owner = clock, shares, for_owner
        # Every unfinished job, by its id.
        self.jobs: dict[str, QueuedJob] = {}
        # The shapes that wait, in fair order. The `fresh` ones need a look at every node.
        self.order = Lines[Shape](shares)
        self.fresh: dict[Shape, None] = {}
        # New jobs that are not in line yet, and jobs whose queue timeout has to be set going.
        self.arriving: list[QueuedJob] = []
        self.untimed: list[QueuedJob] = []
        # Shapes with nodes that want work sent ahead.
        self.prefetching: dict[Shape, None] = {}
        # No unfinished job needs less, so a node with less free helps none.
        self.least_cpu_milli = 0
        # The jobs with `pins`, each with the node index's membership that it was last bound for.
        self.bound: dict[QueuedJob, int] = {}
        self._shapes: dict[ShapeKey, Shape] = {}
        # The shapes that their owner's limit on GPUs holds back.
        self._at_limit: dict[Owner, dict[Shape, None]] = {}
        self._arrived_at = -math.inf
        self._found_busy: dict[NodeState, set[QueuedJob]] = {}

    def open(self, job: Job, request: PlacementRequest) -> QueuedJob:
        """It is not in line until `wake`."""
        request = self._for_owner(request, job.owner)
        cpu_milli, is_bound = request.need.cpu_milli, kind_of(job.spec).is_bound
        self.least_cpu_milli = min(self.least_cpu_milli, cpu_milli) if self.jobs else cpu_milli
        spec, its_own = job.spec, job.id if is_bound else ""
        key = ShapeKey(
            request, spec.longest_hold_s(), job.owner, its_own, spec.is_preemptible, job.urgent, spec.nodes
        )
        if not (shape := self._shapes.get(key)):
            owner = self.shares.owner(job.owner)
            line = self.order.line(None if job.urgent else owner, request.need.gpu_count > 0)
            shape = self._shapes[key] = Shape(key, request, owner, line, self.shares.use_of(request.need))
        shape.jobs += 1
        queued = self.jobs[job.id] = QueuedJob(job, shape)
        self.rebind(queued)
        return queued

    def close(self, queued: QueuedJob) -> None:
        del self.jobs[queued.job.id]
        queued.closed = True
        queued.due.clear()
        self.bound.pop(queued, None)
        shape = queued.shape
        shape.jobs -= 1
        self.relist(shape)
        if not shape.jobs:
            del self._shapes[shape.key]

    def renew_requests(self) -> None:
        """Call when `for_owner` may answer otherwise. A shape has one owner, so none splits."""
        for shape in self._shapes.values():
            shape.request = self._for_owner(shape.request, shape.key.owner)
            shape.key = shape.key._replace(request=shape.request)
        self._shapes = {shape.key: shape for shape in self._shapes.values()}
        for queued in self.jobs.values():
            queued.request = queued.shape.request

    def count_placed(self, queued: QueuedJob, node: NodeState, change: int) -> None:
        """For attempts, and for tasks in an auction: a burst would outrun a count of awards alone."""
        shape, owner = queued.shape, queued.shape.owner
        queued.active += change
        _add(queued.placed, node, change)
        _add(queued.by_pool, node.info.pool, change)
        self.charge(shape, change)
        if shape.use.gpu_milli and not shape.key.is_preemptible:
            owner.firm_gpu_milli += change * shape.use.gpu_milli
            for held_back in self._at_limit.pop(owner, ()) if change < 0 else ():
                held_back.blocked, self.fresh[held_back] = False, None
                self.relist(held_back)

    def charge(self, shape: Shape, tasks: int) -> None:
        self.shares.charge(shape.owner, shape.use, tasks)
        self.order.share_changed(shape.owner)

    def rebind(self, queued: QueuedJob | None = None) -> None:
        """Have this job, or else every one, look at the nodes again if its tasks are bound to them."""
        if queued is None:
            self.bound = dict.fromkeys(self.bound, -1)
        elif queued.pins is not None:
            self.bound[queued] = -1

    def to_bind(self, membership: int) -> list[QueuedJob]:
        stale = [
            queued for queued, seen in self.bound.items() if seen != membership and not queued.job.is_deferred
        ]
        self.bound.update(dict.fromkeys(stale, membership))
        return stale

    def wake(self, queued: QueuedJob) -> None:
        """Call when the job may have more to place, or more nodes to ask."""
        if queued.wanted:
            self.put_back(queued)
            if not queued.shape.blocked and queued.shape.allowed:
                self.fresh[queued.shape] = None

    def arrive(self, queued: QueuedJob) -> None:
        """Let a new job in: at once, or in a group while short ones stream in one by one.

        Nodes that keep up with such a stream would get each job alone, and every message and journal write
        for it would be one of its own. A group shares them.
        """
        gap_s, self._arrived_at = self._clock.mono - self._arrived_at, self._clock.mono
        # A job that already waits could overtake this one meanwhile, and keep the room for days.
        gathers = gap_s < _STREAM_GAP_S and queued.shape.is_short and not self.order
        self.arriving.append(queued)
        if not gathers:
            self.let_in()
        elif len(self.arriving) == 1:
            self._clock.after(PREFETCH_S, self.let_in)

    def let_in(self) -> None:
        for queued in self.arriving:
            self.wake(queued)
        self.arriving.clear()

    def put_back(self, queued: QueuedJob) -> None:
        if not queued.in_line:
            queued.in_line = True
            heapq.heappush(queued.shape.line, (queued.sort_key, queued))
            self.relist(queued.shape)

    def relist(self, shape: Shape) -> None:
        """Bring the shape's place in `order` up to date."""
        head = shape.head()
        sort_key = head.sort_key if head else None
        if sort_key != shape.listed_under:
            if shape.listed_under is not None:
                self.order.remove(shape.owners_line, shape.listed_under)
            if sort_key is not None:
                self.order.add(shape.owners_line, sort_key, shape)
            shape.listed_under = sort_key
        if sort_key is None:
            shape.blocked = False
            self.fresh.pop(shape, None)
            if shape.line:
                self._at_limit.setdefault(shape.owner, {})[shape] = None

    def back_off(self, queued: QueuedJob, node: NodeState, decline: Decline) -> None:
        """Leave the node out of this job's auctions for a while."""
        times = queued.declines[node].times + 1 if node in queued.declines else 1
        most_s = max(_MAX_DECLINE_BACKOFF_S, node.declined_jobs / _REPEATED_ASKS_PER_S)
        wait_s = math.inf if decline.for_good else backoff_s(times, most_s)
        queued.declines[node] = Declined(
            decline.reason, self._clock.mono + wait_s, times, decline.busy, decline.cause
        )
        if decline.busy:
            self._found_busy.setdefault(node, set()).add(queued)
        if not decline.for_good:
            self._clock.after(wait_s, partial(self.wake, queued))

    def ask_again(self, node: NodeState, only_if_busy: bool) -> None:
        """End the node's backoffs. One that was only busy is worth asking once it has finished something."""
        busy = self._found_busy.pop(node, ())
        for queued in sorted(busy, key=attrgetter("sort_key")) if only_if_busy else self.jobs.values():
            if queued.declines.pop(node, None):
                self.wake(queued)

    def ahead_of(self, queued: QueuedJob, counts: Callable[[PlacementRequest], bool]) -> Iterator[QueuedJob]:
        """Its owner's earlier jobs, and the first of each shape of those who hold less, in no order.

        Only the shapes that count. It looks at no part of a heap behind the job.
        """
        own_line = queued.shape.owners_line
        own_score = self.order.score(own_line)
        for shape in self.order:
            line = shape.owners_line
            if (self.order.score(line), shape.listed_under or (0, 0)) >= (own_score, queued.sort_key):
                break
            branches = [0] if counts(shape.request) else []
            if line.owner not in (own_line.owner, None):
                yield from shape.front()[: len(branches)]
                continue
            is_wholly_ahead = line.owner is not own_line.owner
            while branches:
                at = branches.pop()
                other = shape.line[at][1] if at < len(shape.line) else None
                if other and (is_wholly_ahead or other.sort_key < queued.sort_key):
                    branches += (2 * at + 1, 2 * at + 2)
                    if other.wanted:
                        yield other

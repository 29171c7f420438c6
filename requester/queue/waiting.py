"""The jobs that wait, in one queue per shape, served by priority and then age."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from requester.nodes.market import PlacementRequest
from requester.nodes.node_state import NodeState
from requester.state import ranges
from requester.state.entities import Job
from shared.job import JobSpec

Turn = tuple[int, int]
_ShapeKey = tuple[PlacementRequest, float, str, str]
_Key = TypeVar("_Key")
_FRONT = 7


class Declined(NamedTuple):
    """A node is not asked for this job again before `until`."""

    reason: str
    until: float
    times: int
    busy: bool


def _add(counts: dict[_Key, int], key: _Key, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        del counts[key]


def longest_run_s(spec: JobSpec) -> float:
    return math.inf if spec.timeout_s is None else spec.timeout_s + spec.kill_grace_s


def _most_at_once(spec: JobSpec) -> int | None:
    maximums = [share.max for share in spec.pools.values()] if spec.pools else [None]
    in_pools = None if None in maximums else sum(filter(None, maximums))
    return min((limit for limit in (spec.max_running, in_pools) if limit is not None), default=None)


class Shape:
    """One owner's jobs with equal needs, constraints and timeout, or else one job for every node.

    `blocked` means that no node had room at the last look, so only nodes that open up need another.
    """

    __slots__ = (
        "awarded_at",
        "blocked",
        "jobs",
        "key",
        "listed_at",
        "longest_s",
        "misfit",
        "queued_jobs",
        "request",
        "review_at",
        "runtime_s",
        "standings",
        "wants_prefetch",
    )

    def __init__(self, key: _ShapeKey) -> None:
        self.key = key
        self.request, self.longest_s, *_ = key
        # When a task of it was last placed, and before when it need not look for a node to reserve.
        self.awarded_at = self.review_at = -math.inf
        self.queued_jobs: list[tuple[Turn, QueuedJob]] = []
        self.jobs = 0
        self.listed_at: Turn | None = None
        self.blocked = False
        self.runtime_s: float | None = None
        # On a large cluster: until when the summary of its nodes stands, and that summary.
        self.standings = (0.0, "")
        # Why no node suits it, and the market's membership when that was worked out.
        self.misfit = (-1, "", "")
        # Nodes that may want follow-on work, and when a task of this shape last ended there.
        self.wants_prefetch: dict[NodeState, float] = {}

    def head(self) -> "QueuedJob | None":
        """The first queued job with a task to place. Those before it leave the queue."""
        while self.queued_jobs:
            queued = self.queued_jobs[0][1]
            if queued.wanted:
                return queued
            self.pop()
        return None

    def front(self) -> "list[QueuedJob]":
        """A few of the first queued jobs with a task to place, in order."""
        return [queued for _, queued in sorted(self.queued_jobs[:_FRONT]) if queued.wanted]

    def pop(self) -> None:
        heapq.heappop(self.queued_jobs)[1].in_line = False


class QueuedJob:
    """An unfinished job's place in the queue.

    `planned` counts its unstarted tasks in open auctions. `due` has its other tasks that wait for an
    attempt, whose backoff is over and that are in no auction. `placed` counts its attempts and planned
    tasks on each node, `by_pool` in each pool, and `active` in all, which `limit` caps. A job for every
    node has `pins`, the task of each node that is there to take it.
    """

    __slots__ = (
        "active",
        "by_pool",
        "closed",
        "declines",
        "due",
        "in_line",
        "job",
        "limit",
        "pins",
        "placed",
        "planned",
        "recheck_at",
        "shape",
        "timed",
        "turn",
    )

    def __init__(self, job: Job, shape: Shape) -> None:
        self.job = job
        self.shape = shape
        self.turn: Turn = (-job.spec.priority, job.order)
        self.in_line = self.closed = self.timed = False
        self.planned = self.active = 0
        self.limit = job.spec.max_running if job.spec.pools is None else _most_at_once(job.spec)
        self.pins: dict[str, int] | None = {} if job.spec.on_every_node else None
        self.recheck_at = 0.0
        self.due: dict[int, None] = {}
        self.placed: dict[NodeState, int] = {}
        self.by_pool: dict[str, int] = {}
        self.declines: dict[NodeState, Declined] = {}

    def __lt__(self, other: "QueuedJob") -> bool:
        """Turns tie only when a job is retried while its closed queued job is still in the heap."""
        return self.closed

    @property
    def request(self) -> PlacementRequest:
        return self.shape.request

    @property
    def unplanned(self) -> int:
        """Its unstarted tasks that are free to start and in no auction."""
        job = self.job
        if self.closed or job.awaits or self.pins is not None:
            return 0
        # The second way is quicker, but a verified task is in `again` also while it runs.
        unstarted = ranges.size(job.unstarted) if job.spec.verify else job.counts["queued"] - len(job.again)
        return unstarted - self.planned if unstarted > self.planned else 0

    @property
    def wanted(self) -> int:
        """How many tasks would go to auction now, if there were room."""
        waiting = self.unplanned + len(self.due)
        return waiting if self.limit is None else max(min(waiting, self.limit - self.active), 0)

    def make_due(self, index: int) -> None:
        """A task whose node is away waits outside the queue, so that it is in no other job's way."""
        if self.pins is None or self.job.tasks[index].node in self.pins:
            self.due[index] = None

    def count_placed(self, node: NodeState, change: int) -> None:
        self.active += change
        _add(self.placed, node, change)
        _add(self.by_pool, node.info.pool, change)

    def change_pool(self, node: NodeState, pool: str) -> None:
        """Call before a node's info names another pool."""
        _add(self.by_pool, node.info.pool, -self.placed[node])
        _add(self.by_pool, pool, self.placed[node])

    def wants(self, node: NodeState) -> bool:
        """Whether a task of it may go to this node, as far as its binding tells."""
        return self.pins is None or self.pins.get(node.name) in self.due

    def barred(self, now: float) -> list[NodeState]:
        return [node for node, declined in self.declines.items() if declined.until > now]


class Queue:
    """`order` has the waiting shapes by their first job. `fresh` ones need a look at every node."""

    def __init__(self) -> None:
        self.queued_jobs: dict[str, QueuedJob] = {}
        self.order: list[tuple[Turn, Shape]] = []
        self.fresh: dict[Shape, None] = {}
        # New jobs that are not in line yet.
        self.arriving: list[QueuedJob] = []
        # Shapes with hungry nodes.
        self.prefetching: dict[Shape, None] = {}
        # No unfinished job needs less, so a node with less free helps none.
        self.least_cpu_milli = 0
        # Tickets with `pins`, each with the market's membership that they were last bound for.
        self.on_every_node: dict[QueuedJob, int] = {}
        self._shapes: dict[_ShapeKey, Shape] = {}

    def open(self, job: Job, request: PlacementRequest) -> QueuedJob:
        cpu_milli = request.need.cpu_milli
        self.least_cpu_milli = min(self.least_cpu_milli, cpu_milli) if self.queued_jobs else cpu_milli
        # A task that waits for one node must not stand at the head of jobs that could go to any.
        key = (request, longest_run_s(job.spec), job.owner, job.id if job.spec.on_every_node else "")
        shape = self._shapes.get(key) or self._shapes.setdefault(key, Shape(key))
        shape.jobs += 1
        queued = self.queued_jobs[job.id] = QueuedJob(job, shape)
        if queued.pins is not None:
            self.on_every_node[queued] = -1
        return queued

    def close(self, queued: QueuedJob) -> None:
        del self.queued_jobs[queued.job.id]
        queued.closed = True
        queued.due.clear()
        self.on_every_node.pop(queued, None)
        shape = queued.shape
        shape.jobs -= 1
        self.relist(shape)
        if not shape.jobs:
            del self._shapes[shape.key]

    def rebind(self) -> None:
        """Have the jobs for every node look at the nodes again."""
        self.on_every_node = dict.fromkeys(self.on_every_node, -1)

    def wake(self, queued: QueuedJob) -> None:
        """Call when the job may have more to place, or more nodes to ask."""
        if queued.wanted:
            self.put_back(queued)
            if not queued.shape.blocked:
                self.fresh[queued.shape] = None

    def let_in(self) -> None:
        for queued in self.arriving:
            self.wake(queued)
        self.arriving.clear()

    def put_back(self, queued: QueuedJob) -> None:
        if not queued.in_line:
            queued.in_line = True
            heapq.heappush(queued.shape.queued_jobs, (queued.turn, queued))
            self.relist(queued.shape)

    def relist(self, shape: Shape) -> None:
        """Bring the shape's place in `order` up to date."""
        head = shape.head()
        turn = head.turn if head else None
        if turn != shape.listed_at:
            if shape.listed_at is not None:
                del self.order[bisect_left(self.order, (shape.listed_at,))]
            if turn is not None:
                insort(self.order, (turn, shape), key=lambda entry: entry[0])
            shape.listed_at = turn
        if turn is None:
            shape.blocked = False
            self.fresh.pop(shape, None)

    def ahead_of(self, queued: QueuedJob, counts: Callable[[PlacementRequest], bool]) -> Iterator[QueuedJob]:
        """Of the shapes that count, in no order. It looks at no part of a heap behind the queued job."""
        for turn, shape in self.order:
            if turn >= queued.turn:
                break
            branches = [0] if counts(shape.request) else []
            while branches:
                at = branches.pop()
                if at < len(shape.queued_jobs) and (other := shape.queued_jobs[at][1]).turn < queued.turn:
                    branches += (2 * at + 1, 2 * at + 2)
                    if other.wanted:
                        yield other

"""What the parts of the requester's state machine share: the state, the time, and the step's output."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from requester.clock import Now
from requester.config.settings import Config
from requester.nodes.market import Market, PlacementRequest
from requester.nodes.node_state import NodeState
from requester.provider_calls import ProviderCall
from requester.queue.waiting import Queue, QueuedJob
from requester.ranking.chain import demand_of
from requester.state.durable import State
from requester.state.entities import Job, Node
from requester.state.ranges import Ranges
from requester.state.records import Cancelled, GivenUp, Record, Retried
from shared.job import JobSpec
from shared.messages import Ask, Down, DownItem, Leader, NewMix
from shared.views import BidEvent

if TYPE_CHECKING:
    from requester.auction.auctions import Auction
    from requester.autoscale.scaler import Autoscaler
    from requester.health.suspensions import Health

_TIMERS_PER_STEP = 128


@dataclass(slots=True)
class Note:
    """A line for the daemon's log."""

    level: Literal["info", "warning"]
    event: str
    fields: dict[str, object]


@dataclass(slots=True)
class Output:
    """The commands of one step. Only asks may be carried out before `records` are committed.

    `downs` pair a node's subject id with its message, and `replies` a call's token with its answer.
    `on_stored` are to be called once the records are stored.
    `waits`, `auction_times` (both in seconds) and the causes of `declines` are for metrics.
    """

    records: list[Record] = field(default_factory=list)
    downs: list[tuple[str, Down]] = field(default_factory=list)
    replies: list[tuple[object, object]] = field(default_factory=list)
    bids: list[BidEvent] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    changed_jobs: set[str] = field(default_factory=set)
    forgotten_jobs: list[str] = field(default_factory=list)
    on_stored: list[Callable[[], None]] = field(default_factory=list)
    provider_calls: list[ProviderCall] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    auction_times: list[float] = field(default_factory=list)
    declines: list[str] = field(default_factory=list)

    def take_asks(self) -> list[tuple[str, Down]]:
        """Remove the messages that only ask. A bid binds nobody, so they need not wait for the journal."""
        asks, others = [], []
        for node, down in self.downs:
            if all(isinstance(item, Ask | NewMix) for item in down.items):
                asks.append((node, replace(down, settled=0)))
            else:
                others.append((node, down))
        self.downs = others
        return asks


class SchedulerState:
    """`nodes` are keyed by node name. Auctions and mixes are numbered from `first_number`.

    `reserved` has the nodes that are kept for a starved job, and `untimed` the jobs whose queue timeout
    has to be set going. `auctions` are those that still await an answer, by number.
    """

    autoscaler: "Autoscaler"
    health: "Health"

    def __init__(self, state: State, config: Config, leader: Leader, market: Market, now: Now) -> None:
        self.leader = leader
        # Each epoch has numbers of its own, since an answer to an earlier leader may still come.
        self.first_number = leader.epoch % 2**16 << 40
        self.state = state
        self.config = config
        self.market = market
        self.queue = Queue()
        self.nodes: dict[str, NodeState] = {}
        self.reserved: dict[NodeState, QueuedJob] = {}
        self.untimed: list[QueuedJob] = []
        self.auctions: dict[int, Auction] = {}
        self.output = Output()
        self.mail: dict[NodeState, list[DownItem]] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = count()
        self.set_time(now)

    def set_time(self, now: Now) -> None:
        self.now = now
        self.date = datetime.fromtimestamp(now.wall, UTC)

    def record(self, record: Record) -> None:
        self.state.record(record)
        self.output.records.append(record)

    def send(self, node: NodeState, item: DownItem) -> None:
        self.mail.setdefault(node, []).append(item)

    def note(self, level: Literal["info", "warning"], event: str, **fields: object) -> None:
        self.output.notes.append(Note(level, event, fields))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now.mono + seconds, next(self._timer_numbers), action))

    def run_timers(self) -> None:
        """A backlog's queue timeouts may all come together, and must not keep the leader from its journal."""
        left = _TIMERS_PER_STEP
        while left and self._timers and self._timers[0][0] <= self.now.mono:
            heapq.heappop(self._timers)[2]()
            left -= 1

    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else float("inf")

    def stored(self, node: NodeState) -> Node:
        return self.state.nodes[node.name]

    def request(self, spec: JobSpec) -> PlacementRequest:
        return self.market.request(demand_of(spec, self.config.min_version), spec.placement)

    def refresh_offer(self, node: NodeState) -> None:
        """Call after anything that decides whether the node may be asked."""
        stored = self.stored(node)
        if node.connected and not (
            node.resting or stored.draining or stored.stopped or stored.lost_at is not None
        ):
            self.market.offer(node)
        else:
            self.market.withdraw(node)

    def open_job(self, job: Job) -> QueuedJob:
        """An unfinished job's queued job. A new one is not in line until the queue wakes it."""
        if not (queued := self.queue.queued_jobs.get(job.id)):
            queued = self.queue.open(job, self.request(job.spec))
            queued.due.update(dict.fromkeys(sorted(job.again)))
        if job.spec.queue_timeout_s and not queued.timed:
            self.untimed.append(queued)
        return queued

    def job_changed(self, job: Job) -> None:
        """Call after a record about the job, to keep its place in the queue in step."""
        self.output.changed_jobs.add(job.id)
        if job.ended_at is None:
            self.queue.wake(self.open_job(job))
        elif queued := self.queue.queued_jobs.get(job.id):
            self.queue.close(queued)
            for dependant in self.state.dependants.get(job.id, {}).values():
                self.job_changed(dependant)

    def drop_tasks(self, record: Cancelled | GivenUp) -> None:
        """Record that tasks wait no longer."""
        self.record(record)
        queued = self.queue.queued_jobs[record.job]
        queued.due = {index: None for index in queued.due if index in queued.job.again}
        self.job_changed(queued.job)

    def revive_tasks(self, job: Job, tasks: Ranges, token: str) -> None:
        """Queue the failed and cancelled ones among these again."""
        waited = set(job.again)
        self.record(Retried(job.id, tasks, token, self.now.wall))
        self.job_changed(job)
        queued = self.queue.queued_jobs[job.id]
        queued.due.update(dict.fromkeys(sorted(job.again - waited)))
        queued.declines.clear()
        if queued.pins is not None:
            self.queue.on_every_node[queued] = -1
        self.queue.wake(queued)

    def release_reservation(self, node: NodeState) -> None:
        del self.reserved[node]
        self.market.moved(node, gained=True)

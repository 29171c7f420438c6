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
from requester.nodes.market import Market, Terms
from requester.nodes.node_state import Peer
from requester.provider_calls import ProviderCall
from requester.queue.waiting import Queue, Ticket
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


class Books:
    """`peers` are keyed by node name. Auctions and mixes are numbered from `first_number`.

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
        self.peers: dict[str, Peer] = {}
        self.reserved: dict[Peer, Ticket] = {}
        self.untimed: list[Ticket] = []
        self.auctions: dict[int, Auction] = {}
        self.output = Output()
        self.mail: dict[Peer, list[DownItem]] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = count()
        self.set_time(now)

    def set_time(self, now: Now) -> None:
        self.now = now
        self.date = datetime.fromtimestamp(now.wall, UTC)

    def record(self, record: Record) -> None:
        self.state.record(record)
        self.output.records.append(record)

    def send(self, peer: Peer, item: DownItem) -> None:
        self.mail.setdefault(peer, []).append(item)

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

    def node(self, peer: Peer) -> Node:
        return self.state.nodes[peer.name]

    def terms(self, spec: JobSpec) -> Terms:
        return self.market.terms(demand_of(spec, self.config.min_version), spec.placement)

    def refresh_offer(self, peer: Peer) -> None:
        """Call after anything that decides whether the node may be asked."""
        node = self.node(peer)
        if peer.connected and not (peer.resting or node.draining or node.stopped or node.lost_at is not None):
            self.market.offer(peer)
        else:
            self.market.withdraw(peer)

    def open_ticket(self, job: Job) -> Ticket:
        """An unfinished job's ticket. A new one is not in line until the queue wakes it."""
        if not (ticket := self.queue.tickets.get(job.id)):
            ticket = self.queue.open(job, self.terms(job.spec))
            ticket.due.update(dict.fromkeys(sorted(job.again)))
        if job.spec.queue_timeout_s and not ticket.timed:
            self.untimed.append(ticket)
        return ticket

    def job_changed(self, job: Job) -> None:
        """Call after a record about the job, to keep its place in the queue in step."""
        self.output.changed_jobs.add(job.id)
        if job.ended_at is None:
            self.queue.wake(self.open_ticket(job))
        elif ticket := self.queue.tickets.get(job.id):
            self.queue.close(ticket)
            for dependant in self.state.dependants.get(job.id, {}).values():
                self.job_changed(dependant)

    def drop_tasks(self, record: Cancelled | GivenUp) -> None:
        """Record that tasks wait no longer."""
        self.record(record)
        ticket = self.queue.tickets[record.job]
        ticket.due = {index: None for index in ticket.due if index in ticket.job.again}
        self.job_changed(ticket.job)

    def revive_tasks(self, job: Job, tasks: Ranges, token: str) -> None:
        """Queue the failed and cancelled ones among these again."""
        waited = set(job.again)
        self.record(Retried(job.id, tasks, token, self.now.wall))
        self.job_changed(job)
        ticket = self.queue.tickets[job.id]
        ticket.due.update(dict.fromkeys(sorted(job.again - waited)))
        ticket.declines.clear()
        if ticket.pins is not None:
            self.queue.on_every_node[ticket] = -1
        self.queue.wake(ticket)

    def release_reservation(self, peer: Peer) -> None:
        del self.reserved[peer]
        self.market.moved(peer, gained=True)

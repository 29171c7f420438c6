"""What the parts of the state machine share: the durable state, its indexes, and the step's output."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from bidwire_requester.clock import Clock, Now
from bidwire_requester.config.settings import Config
from bidwire_requester.health.suspensions import Suspensions
from bidwire_requester.nodes.node_index import NodeIndex, PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.output import Note, Output
from bidwire_requester.queue.shares import Shares
from bidwire_requester.queue.waiting import Queue, QueuedJob
from bidwire_requester.ranking.chain import demand_of
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job, Node
from bidwire_requester.state.lookup import Lookup
from bidwire_requester.state.records import Record
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.messages import DownItem, Leader


class SchedulerState:
    """Its variables are called `cluster`. Only `record` changes `state`, and the rest follows from that."""

    # Set by the `Reindexer`. It also gets the attempt, if the record took one out of `state.live`.
    on_record: Callable[[Record, Attempt | None], None]

    def __init__(self, state: State, config: Config, leader: Leader, node_index: NodeIndex, now: Now) -> None:
        self.state, self.config, self.leader = state, config, leader
        # Of auctions and mixes. Each epoch has its own, since an answer to an earlier leader may still come.
        self.first_number = leader.epoch % 2**16 << 40
        self.clock = Clock(now)
        self.node_index = node_index
        self.queue = Queue(self.clock, Shares(config, node_index, self.clock), self._for_owner)
        node_index.on_more_trusted = self.queue.renew_requests
        self.lookup = Lookup(state)
        self.suspensions = Suspensions(state, node_index, self.clock)
        # By name, and by the id in their subjects.
        self.nodes: dict[str, NodeState] = {}
        self.nodes_by_subject: dict[str, NodeState] = {}
        # The nodes that are kept for a starved job: one, or all for a task across nodes.
        self.reserved: dict[NodeState, QueuedJob] = {}
        # The running attempts that may be preempted: by owner, node and seq.
        self.preemptible: dict[str, dict[NodeState, dict[int, Attempt]]] = {}
        # For each of those owners, a priority that none of those attempts is below.
        self.lowest_priority: dict[str, int] = {}
        # The seqs of the attempts that are being preempted.
        self.leaving: dict[NodeState, dict[int, None]] = {}
        # The seqs of those that are on a reserved node only until its job can start.
        self.fillers: dict[NodeState, set[int]] = {}
        # The nodes of members that are to stop for what this step did on another node.
        self.to_stop: dict[NodeState, None] = {}
        # The tasks in open auctions, by the key of their claim on the node.
        self.planned: dict[int, tuple[NodeState, Job]] = {}
        # A heap of jobs' `not_before` and ids, and the latest wall time at which one may have been set.
        self.start_times: list[tuple[float, str]] = []
        self.start_times_as_of = math.inf
        self.output = Output()
        # What this step has to say to each node. It goes out as one message.
        self.mail: dict[NodeState, list[DownItem]] = {}

    def record(self, record: Record) -> None:
        self.output.records.append(record)
        self.on_record(record, self.state.record(record))

    def send(self, node: NodeState, item: DownItem) -> None:
        self.mail.setdefault(node, []).append(item)

    def note(self, level: Literal["info", "warning"], event: str, **fields: object) -> None:
        self.output.notes.append(Note(level, event, fields))

    def stored(self, node: NodeState) -> Node:
        return self.state.nodes[node.name]

    def secret_values(self, owner: str, names: Sequence[str], carried: Mapping[str, bytes]) -> dict[str, str]:
        """Those `carried` by a job come first. It leaves out one that was removed, or that does not open."""
        if not names:
            return {}
        stored, key = self.state.secrets.get(owner, {}), self.config.secrets_key
        found = {name: stored[name].encrypted for name in names if name in stored} | dict(carried)
        values = {name: key.decrypt(owner, name, found[name]) for name in names if name in found}
        return {name: value for name, value in values.items() if value}

    def request(self, spec: JobSpec) -> PlacementRequest:
        return self.node_index.request(demand_of(spec, self.config.min_version), spec.placement)

    def request_of(self, job: Job) -> PlacementRequest:
        return self._for_owner(self.request(job.spec), job.owner)

    def _for_owner(self, request: PlacementRequest, owner: str) -> PlacementRequest:
        return self.node_index.for_untrusted(request, owner) if self.config.distrusts(owner) else request

    def set_connected(self, node: NodeState, connected: bool) -> None:
        node.connected = connected
        self.refresh_offer(node)

    def refresh_offer(self, node: NodeState) -> None:
        stored = self.stored(node)
        is_out = node.resting or stored.draining or stored.stopped or stored.lost_at is not None
        if node.connected and not is_out:
            self.node_index.offer(node)
        else:
            self.node_index.withdraw(node)

    def has_left(self, node: NodeState, seq: int) -> None:
        self.leaving.get(node, {}).pop(seq, None)
        if not self.leaving.get(node):
            self.leaving.pop(node, None)

    def saved_at(self, job: Job, attempt: Attempt) -> float:
        """From when on the attempt's work would be lost. The simulator, which saves nothing, replaces it."""
        return job.tasks[attempt.index].saved_at(attempt, self.clock.wall)

    def release_reservation(self, node: NodeState) -> None:
        """With the other nodes that are kept for the same task, which are of no use without it."""
        if holder := self.reserved.get(node):
            for kept in self.reserved_for(holder):
                self.unreserve(kept)

    def reserved_for(self, queued: QueuedJob) -> list[NodeState]:
        return [node for node, holder in self.reserved.items() if holder is queued]

    def unreserve(self, node: NodeState) -> None:
        del self.reserved[node]
        self.fillers.pop(node, None)
        self.node_index.moved(node, gained=True)

"""The requester's decisions as one state machine: events and the time go in, and commands come out."""

import random
from collections.abc import Iterable
from typing import NamedTuple

from bidwire_requester.api.admin import Admin
from bidwire_requester.api.caller import Caller
from bidwire_requester.api.commands import Command, handlers
from bidwire_requester.api.explain import Explainer
from bidwire_requester.api.job_changes import JobChanges
from bidwire_requester.api.submission import Submission
from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.attempts.failures import Failures
from bidwire_requester.auction.auctions import Auctions
from bidwire_requester.autoscale.scaler import Autoscaler
from bidwire_requester.clock import Now
from bidwire_requester.config.settings import Config
from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.output import Output
from bidwire_requester.provider_calls import ProviderEvent
from bidwire_requester.queue.timeouts import QueueTimeouts
from bidwire_requester.registry import Registry
from bidwire_requester.reindex import Reindexer
from bidwire_requester.reserving import follow_openings, review_reservations
from bidwire_requester.retention.jobs import JobRetention
from bidwire_requester.scheduler import Scheduler
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.start_times import start_due_jobs
from bidwire_requester.state import records
from bidwire_requester.state.durable import State
from bidwire_shared.errors import BidwireError
from bidwire_shared.protocol.messages import Down, Leader, Up
from bidwire_shared.protocol.subjects import subject_id


class FromNode(NamedTuple):
    """`sender` is the id in the message's subject."""

    sender: str
    up: Up


class Call(NamedTuple):
    """A client's command. Its answer, or a `BidwireError`, comes out under the same `token`."""

    token: object
    client: str
    command: Command
    admin: bool = False


class StoreChanged(NamedTuple):
    """What became of a job's files or logs. It is answered with None, under the same `token`."""

    token: object
    record: records.StoreRecord


class Echo:
    """The requester heard a message that it sent to itself, as it does every `registry.echo_s`."""


Event = FromNode | Call | StoreChanged | Echo | ProviderEvent


class Requester:
    """Leads from a replayed `state`. The simulator brings its own `node_index`."""

    def __init__(
        self,
        state: State,
        config: Config,
        leader: Leader,
        rng: random.Random,
        now: Now,
        node_index: NodeIndex | None = None,
    ) -> None:
        self.cluster = cluster = SchedulerState(state, config, leader, node_index or NodeIndex(rng), now)
        Reindexer(cluster)
        self._rng = rng
        self._delivery, failures = Delivery(cluster), Failures(cluster)
        self.auctions = Auctions(cluster)
        self._scheduler = Scheduler(cluster, self.auctions, self._delivery)
        self.registry = Registry(cluster, self._scheduler, self._delivery, failures)
        self.autoscaler = Autoscaler(cluster, self._delivery, self.registry)
        self.explainer = Explainer(cluster, self.autoscaler, self._scheduler.preemptions)
        self._timeouts = QueueTimeouts(cluster.queue, cluster.clock, self.explainer.reason, cluster.record)
        self._retention = JobRetention(cluster)
        jobs = JobChanges(cluster, self._delivery, self._retention, self.explainer)
        admin = Admin(cluster, self._delivery, failures, jobs, self.registry.retire)
        self._handlers = handlers(cluster, Submission(cluster, self.explainer, self._retention), jobs, admin)

    def step(self, events: Iterable[Event], now: Now) -> Output:
        cluster = self.cluster
        cluster.clock.set(now)
        echoed = provided = False
        for event in events:
            if isinstance(event, FromNode):
                self.registry.receive(event.sender, event.up)
            elif isinstance(event, Call):
                self._call(event)
            elif isinstance(event, StoreChanged):
                cluster.record(event.record)
                cluster.output.replies.append((event.token, None))
            elif isinstance(event, ProviderEvent):
                self.autoscaler.receive(event)
                provided = True
            else:
                self.registry.echo()
                self._retention.review()
                start_due_jobs(cluster, self._rng)
                self.registry.forget_lost_nodes()
                echoed = True
        self._scheduler.expire_auctions()
        cluster.clock.run_timers()
        if echoed:
            cluster.queue.order.time_passed()
            review_reservations(cluster, self.registry.echo_s)
        if cluster.reserved:
            follow_openings(cluster)
        self._scheduler.run()
        if echoed or provided:
            # The autoscaler should see only what found no room, and what it changes may need placing.
            self.autoscaler.tick()
            self._scheduler.run()
        if echoed:
            self._scheduler.preemptions.review(self.autoscaler.may_grow_for)
        self._timeouts.set_timers()
        return self._take_output()

    def _take_output(self) -> Output:
        cluster = self.cluster
        while cluster.to_stop:
            self._delivery.send_pending(cluster.to_stop.popitem()[0])
        output, cluster.output = cluster.output, Output()
        for node, items in cluster.mail.items():
            stored = cluster.stored(node)
            down = Down(cluster.leader, stored.id, stored.incarnation, self._delivery.settled(node), items)
            output.downs.append((node.subject, down))
        cluster.mail.clear()
        return output

    def wake_at(self) -> float:
        """When to step next if no event comes first, in monotonic time."""
        if self._scheduler.has_work:
            return self.cluster.clock.mono
        return min(self.cluster.clock.next_timer(), self.auctions.next_deadline())

    def ran(self, sender: str, job_id: str, index: int, number: int, rank: int = 0) -> bool:
        """Whether that attempt was this node's, so that the node may add to its output."""
        job = self.cluster.state.jobs.get(job_id)
        attempt = job.part(index, number, rank) if job else None
        return attempt is not None and subject_id(attempt.node) == sender

    def _call(self, call: Call) -> None:
        try:
            answer = self._handlers[type(call.command)](Caller(call.client, call.admin), call.command)
        except BidwireError as error:
            answer = error
        self.cluster.output.replies.append((call.token, answer))

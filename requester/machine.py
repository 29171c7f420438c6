"""The requester's decisions as one state machine: events and the time go in, and commands come out."""

import random
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from requester.api.commands import Command, Commands
from requester.attempts.reports import Attempts
from requester.auction.auctions import Auctions
from requester.autoscale.scaler import Autoscaler
from requester.clock import Now
from requester.config.settings import Config
from requester.kinds import every_node
from requester.nodes.market import Market
from requester.planning import reservations
from requester.provider_calls import ProviderEvent
from requester.queue.timeouts import QueueTimeouts
from requester.registry import Registry
from requester.retention.jobs import JobRetention
from requester.scheduler import Scheduler
from requester.scheduler_state import Output, SchedulerState
from requester.state import records
from requester.state.durable import State
from requester.state.lookup import Lookup
from shared.errors import BidwireError
from shared.messages import Down, Leader, Up
from shared.pricing.mix import WINDOW
from shared.subjects import subject_id

# A lost node holds nothing of anyone's, so this much goes for age even by default.
_LOST_NODES_KEPT_S = 30 * 86400.0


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
    """What became of a job's files or logs. `on_stored` is called once the journal has it."""

    record: records.StoreRecord
    on_stored: Callable[[], None]


class Echo:
    """The requester heard a message that it sent to itself, as it does every `registry.echo_s`."""


Event = FromNode | Call | StoreChanged | Echo | ProviderEvent


class Requester:
    """Leads from a replayed `state`. `policy` and `fixed_order` are the market's."""

    def __init__(
        self,
        state: State,
        config: Config,
        leader: Leader,
        rng: random.Random,
        now: Now,
        policy: str = "auto",
        fixed_order: bool = False,
    ) -> None:
        self.cluster = cluster = SchedulerState(state, config, leader, Market(rng, policy, fixed_order), now)
        self.lookup = Lookup(cluster)
        self._attempts = Attempts(cluster)
        self.auctions = Auctions(cluster, self._attempts)
        self._scheduler = Scheduler(cluster, self.auctions)
        self._retention = JobRetention(cluster, self.lookup)
        self._commands = Commands(cluster, self.lookup, self._attempts, self._scheduler, self._retention)
        for job in state.jobs.values():
            if job.ended_at is None:
                cluster.job_changed(job)
        for job in reversed(list(islice(reversed(state.jobs.values()), WINDOW))):
            self._scheduler.observe(job.spec)
        self.registry = Registry(cluster, self._attempts, self.auctions)
        self._timeouts = QueueTimeouts(cluster)
        cluster.autoscaler = Autoscaler(cluster, self._attempts, self.registry)

    def step(self, events: Iterable[Event], now: Now) -> Output:
        cluster = self.cluster
        cluster.set_time(now)
        echoed = provided = False
        for event in events:
            if isinstance(event, FromNode):
                self.registry.receive(event.sender, event.up)
            elif isinstance(event, Call):
                self._call(event)
            elif isinstance(event, StoreChanged):
                cluster.record(event.record)
                cluster.output.changed_jobs.add(event.record.job)
                cluster.output.on_stored.append(event.on_stored)
            elif isinstance(event, ProviderEvent):
                cluster.autoscaler.receive(event)
                provided = True
            else:
                self.registry.echo()
                self._retention.review()
                self.registry.forget_lost_before(
                    now.wall - min(cluster.config.keep_jobs_s, _LOST_NODES_KEPT_S)
                )
                echoed = True
        self.auctions.expire()
        cluster.run_timers()
        if echoed:
            reservations.review(cluster, self.registry.echo_s)
        self._schedule()
        if echoed or provided:
            # The autoscaler should see only what found no room, and what it changes may need placing.
            cluster.autoscaler.tick()
            self._schedule()
        output, cluster.output = cluster.output, Output()
        for node, items in cluster.mail.items():
            if stored := cluster.state.nodes.get(node.name):
                down = Down(
                    cluster.leader, stored.id, stored.incarnation, self._attempts.settled(node), items
                )
                output.downs.append((node.subject, down))
        cluster.mail.clear()
        return output

    def _schedule(self) -> None:
        if self.cluster.queue.on_every_node:
            every_node.bind_all(self.cluster)
        self._scheduler.run()
        if self.cluster.untimed:
            self._timeouts.set_timers()

    def wake_at(self) -> float:
        """When to step next if no event comes first, in monotonic time."""
        if self._scheduler.has_work:
            return self.cluster.now.mono
        return min(self.cluster.next_timer(), self.auctions.next_deadline())

    def ran(self, sender: str, job_id: str, index: int, number: int) -> bool:
        """Whether that attempt was this node's, so that the node may add to its output."""
        job = self.cluster.state.jobs.get(job_id)
        attempt = job.tasks[index].attempt(number) if job and index in job.tasks else None
        return attempt is not None and subject_id(attempt.node) == sender

    def _call(self, call: Call) -> None:
        try:
            answer = self._commands.run(call.client, call.admin, call.command)
        except BidwireError as error:
            answer = error
        self.cluster.output.replies.append((call.token, answer))

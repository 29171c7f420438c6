"""The simulated cluster: the requester's state machine, with nodes that answer at once."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from bidwire.simulator.policies import PLACEMENTS, RIVALS
from bidwire.simulator.policies.fgd import typical_demand
from bidwire.simulator.policies.node_index import RivalPricer, SimulatedNodeIndex
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire.simulator.waits import WaitLog
from bidwire_node.bidding.offers import answer
from bidwire_node.check_result import CheckResult
from bidwire_requester.api.commands import Command
from bidwire_requester.clock import Now
from bidwire_requester.config.settings import Config, User
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.state import ranges
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job
from bidwire_requester.state_machine import Call, Echo, Event, FromNode, Requester
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.resources import Shares, usable_devices
from bidwire_shared.pricing.mix import mix_of
from bidwire_shared.pricing.quote import free_gpu
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import (
    Ask,
    Award,
    Bid,
    Ended,
    Heartbeat,
    Leader,
    Started,
    Stop,
    Up,
    UpItem,
)

# The requester's clock has a date, and dates end with the year 9999.
_MAX_YEARS = 7000
# What a preempted task needs to start again, besides the work since its last checkpoint.
_RESTART_S = 60.0
_PLAIN = JobSpec(("true",), kill_grace_s=0)


class Timing(NamedTuple):
    """The rules of a timed run. With `timeouts`, each job's duration is known beforehand as its timeout.

    Unless it is `fair`, all jobs have one owner. With `checkpoint_every_s`, every job is preemptible.
    """

    reserve_after_s: float = Config().reserve_after_s
    timeouts: bool = False
    fair: bool = True
    checkpoint_every_s: float | None = None
    min_runtime_s: float = Config().min_runtime_s
    users: Mapping[str, User] = MappingProxyType({})


class Place(NamedTuple):
    """Across nodes, it is one member's, and has the `others`."""

    node: str
    shares: Shares
    others: "tuple[Place, ...]" = ()
    volume_ids: tuple[str, ...] = ()

    @property
    def gpu_milli(self) -> int:
        return sum(milli for member in (self, *self.others) for _, milli in member.shares)


class _Running(NamedTuple):
    """Its work goes on from `working_from`, when it had `left_s` of it left.

    Across nodes, each member has one. Rank 0 counts for the job.
    """

    number: int
    working_from: float
    left_s: float
    gpu_milli: int
    rank: int
    saves_every_s: float


class _Review(NamedTuple):
    """One that is due to an attempt's age has its node and seq, and lapses when that ends."""

    at: float
    attempt: tuple[str, int] = ("", 0)


class Cluster:
    """Jobs are known by their place in `jobs`. Without `timing`, the clock stands still and none waits.

    `allocated_s` and `reserved_s` sum, over time, the GPU that jobs hold and that idles on reserved nodes.
    `lost_s` is the part of the former that preemptions wasted.
    """

    def __init__(
        self,
        nodes: Sequence[TraceNode],
        jobs: Sequence[TraceJob],
        policy: str,
        seed: int,
        timing: Timing | None,
        bidders: int | None,
    ) -> None:
        self._jobs, self._policy, self._timing = jobs, policy, timing
        self._rng, self._now = random.Random(seed), 0.0
        # The index keeps a node's random rank until its room changes, which packs better than chance does.
        self.node_index = node_index = SimulatedNodeIndex(
            self._rng, policy, 1 if policy == "random" else bidders
        )
        # These nodes send no heartbeats. They bid as estimated, so no runner-up could win.
        config = Config(
            lost_after_s=math.inf,
            over_ask=1,
            keep_jobs=0,
            reserve_after_s=(timing or Timing()).reserve_after_s,
            min_runtime_s=(timing or Timing()).min_runtime_s,
            users=dict(timing.users) if timing and timing.fair else {},
        )
        self._requester = Requester(
            State(), config, Leader("simulated", 1), self._rng, self._time(), node_index
        )
        self._state = self._requester.cluster
        self.places: dict[int, Place] = {}
        self.wait_log = WaitLog()
        self.demand = self.allocated = 0
        self.allocated_s = self.reserved_s = self.lost_s = 0.0
        self.preemptions = 0
        # The GPU that each owner's running and waiting jobs ask for.
        self.demand_of: Counter[str] = Counter()
        self._state.saved_at = self._saved_at  # type: ignore[method-assign, assignment]
        # By node and seq; and the work that was left of each job when it was last preempted.
        self._running: dict[tuple[str, int], _Running] = {}
        self._left_s: dict[int, float] = {}
        # Heaps: each running job's end, number, node and seq; and when a review may find something new.
        self._ends: list[tuple[float, int, str, int]] = []
        self._reviews: list[_Review] = []
        # A heap of when tasks leave the queue, with their job's id and their index.
        self._leaves: list[tuple[float, str, int]] = []
        # The id here of each job with `terms`, and by that id the jobs that wait for it.
        self._ids: dict[str, str] = {}
        self._dependants: dict[str, list[QueuedJob]] = {}
        self._ending: dict[str, None] = {}
        self._may_preempt = bool(timing and timing.checkpoint_every_s) or any(
            job.terms.spec.preemptible for job in jobs if job.terms
        )
        self._siblings: defaultdict[str, dict[NodeState, int]] = defaultdict(dict)

        # A trace's names may be any text, so nodes join under ids. Each set of allowed nodes is a label.
        self._nodes = {f"n{n}": node for n, node in enumerate(self._rng.sample(nodes, len(nodes)))}
        self._applied = dict.fromkeys(self._nodes, 0)
        sets = dict.fromkeys(job.nodes for job in jobs if job.nodes is not None and len(job.nodes) != 1)
        self._selectors = {names: f"set{number}" for number, names in enumerate(sets)}
        joins = []
        for name, node in self._nodes.items():
            labels = {self._selectors[names]: "yes" for names in sets if node.name in names} | {"name": name}
            self._selectors[frozenset({node.name})] = f"name={name}"
            info = node.info(name, labels)
            joins.append(self._from(name, [Heartbeat(1, [], info=info)]))
        self._settle(joins)
        if policy in RIVALS:
            node_index.pricer = RivalPricer(
                mix_of(typical_demand(job.need for job in jobs), node_index.supply), policy
            )

    def submit(self, first: int, count: int) -> bool:
        """Submit so many equal tasks as one job. False if a timed run turns it away, as it fits no node."""
        job, timing, job_id = self._jobs[first], self._timing, str(first)
        spec, tasks = self._spec(first, count), self._jobs[first : first + count]
        self.wait_log.submitted(first, count, spec.max_running, None if spec.after_any else self._now)
        self._settle(self._submission(api.NewJob(job_id, spec), job))
        queued = self._state.queue.jobs.get(job_id)
        may_run = bool(queued and not queued.nodes_lacking(self.node_index.suitable(queued.request)))
        if queued and queued.job.unstarted and not (timing and may_run):
            for index in ranges.first(queued.job.unstarted, count):
                leaves_s = tasks[index].leaves_s
                self.wait_log.left(first, index, math.inf if leaves_s is None else leaves_s)
            self._settle([_call(api.Cancel(job_id, tuple(queued.job.unstarted)))])
        if timing and not may_run:
            return False
        self.demand += count * job.gpu_demand
        self.demand_of[job.owner] += count * job.gpu_demand
        if queued and job.terms:
            self._ids[job.terms.id] = job_id
            for other in spec.after_any:
                self._dependants.setdefault(other, []).append(queued)
            for index, task in enumerate(tasks):
                if task.leaves_s is not None:
                    heapq.heappush(self._leaves, (max(task.leaves_s, self._now), job_id, index))
        self._review_soon(queued)
        return True

    def _spec(self, first: int, count: int) -> JobSpec:
        job, timing = self._jobs[first], self._timing
        runs_s = [task.runs_s for task in self._jobs[first : first + count] if task.runs_s is not None]
        spec = job.terms.spec if job.terms else _PLAIN
        after = (self._ids.get(other, "") for other in (job.terms.after if job.terms else ()))
        return replace(
            spec,
            type="service" if timing and not runs_s else "batch",
            count=count,
            resources=job.need,
            select="" if job.nodes is None else self._selectors[job.nodes],
            placement=PLACEMENTS.get(self._policy, spec.placement),
            timeout_s=max(*runs_s, 1e-6) if timing and timing.timeouts and runs_s else spec.timeout_s,
            preemptible=bool(spec.preemptible or (timing and timing.checkpoint_every_s)),
            nodes=job.node_count,
            after_any=tuple(other for other in after if other in self._state.queue.jobs),
        )

    def _submission(self, new: api.NewJob, job: TraceJob) -> Iterator[Event]:
        owner = job.owner if self._timing and self._timing.fair else ""
        yield _call(api.Submit([new]), owner, admin=not job.terms or job.terms.is_urgent)
        # Unlike a real job's, a group's tasks may differ. So they are several jobs, which share one count.
        if job.group and (queued := self._state.queue.jobs.get(new.id)):
            queued.placed = self._siblings[job.group]

    def run_until(self, time: float) -> None:
        """Jump from one event to the next. Between them, a cluster's periodic reviews would find nothing."""
        ends, heaps = self._ends, (self._ends, self._reviews, self._leaves)
        while (now := min([self._requester.wake_at(), *(heap[0][0] for heap in heaps if heap)])) <= time:
            if now == math.inf:
                return
            self._advance(now)
            events = list(self._withdrawals()) if self._leaves else []
            while ends and ends[0][0] == now:
                _, number, node, seq = heapq.heappop(ends)
                if not (running := self._running.pop((node, seq), None)):
                    continue  # It was preempted.
                if not running.rank:
                    self._finish(job_id := self._state.state.live[node][seq].job, number)
                    self.wait_log.ended(int(job_id), now)
                self.allocated -= running.gpu_milli
                # With no start time, no task counts as so short that work is sent ahead or gathered.
                events.append(self._from(node, [Ended(seq, self._time().wall, exit_code=0)]))
            if events:
                self._review_soon()
            elif self._is_review_due():
                events.append(Echo())
            if events or self._requester.wake_at() <= now:
                self._settle(events)
                self._release_dependants()
        self._advance(time)

    def _withdrawals(self) -> Iterator[Event]:
        leaving: defaultdict[str, list[int]] = defaultdict(list)
        while self._leaves and self._leaves[0][0] == self._now:
            _, job_id, index = heapq.heappop(self._leaves)
            if (number := int(job_id) + index) not in self.places:
                leaving[job_id].append(index)
                self.wait_log.left(int(job_id), index, self._now)
                self._finish(job_id, number)
        return (_call(api.Cancel(job_id, tuple(ranges.of(indices)))) for job_id, indices in leaving.items())

    def _finish(self, job_id: str, number: int) -> None:
        """A task has ended or left. With its job's last, those that waited for that job may be ready."""
        task = self._jobs[number]
        self.demand -= task.gpu_demand
        self.demand_of[task.owner] -= task.gpu_demand
        if job_id in self._dependants:
            self._ending[job_id] = None

    def _release_dependants(self) -> None:
        for job_id in self._ending:
            for queued in () if job_id in self._state.queue.jobs else self._dependants.pop(job_id, ()):
                if not queued.job.is_deferred:
                    self.wait_log.ready(int(queued.job.id), self._now)
                    self._review_soon(queued)
        self._ending.clear()

    def _is_review_due(self) -> bool:
        is_due = False
        while self._reviews and self._reviews[0].at == self._now:
            attempt = heapq.heappop(self._reviews).attempt
            is_due |= not attempt[0] or attempt in self._running
        return is_due and bool(self._state.queue.order or self._state.reserved)

    def _review_soon(self, changed: QueuedJob | None = None) -> None:
        """After a change: now, when a search that was put off is due, and when this job would be starved."""
        timing, order = self._timing, self._state.queue.order
        if timing and (timing.reserve_after_s < math.inf or self._may_preempt) and order:
            times = {
                self._now,
                *(shape.search_moves_at for shape in order if shape.search_moves_at > self._now),
            }
            if changed and changed.shape.listed_under:
                times.add(self._now + timing.reserve_after_s)
            for at in times:
                heapq.heappush(self._reviews, _Review(at))

    def _advance(self, now: float) -> None:
        if now > _MAX_YEARS * 365 * 86400:
            raise InputError(f"the jobs would run for over {_MAX_YEARS:,} years: give their times in seconds")
        self.allocated_s += self.allocated * (now - self._now)
        self.reserved_s += sum(free_gpu(node.room) for node in self._state.reserved) * (now - self._now)
        self._now = now

    def _time(self) -> Now:
        # A wall time of 0 would read as none.
        return Now(self._now, self._now + 1)

    def _settle(self, events: Iterable[Event]) -> None:
        """Pass messages to and fro until neither side has any more to say."""
        while True:
            downs, events = self._requester.step(events, self._time()).downs, []
            for node, down in downs:
                items: list[UpItem] = []
                for item in down.items:
                    if isinstance(item, Ask):
                        items.append(self._bid(node, item))
                    elif isinstance(item, Award):
                        items += self._start(node, item)
                    elif isinstance(item, Stop):
                        items += self._stop(node, item)
                events += [self._from(node, items)] if items else []
            if not events and self._requester.wake_at() > self._now:
                return

    def _from(self, node: str, items: list[UpItem]) -> FromNode:
        return FromNode(node, Up(node, 1, self._applied[node], items))

    def _bid(self, node: str, ask: Ask) -> UpItem:
        info = self._state.nodes[node].info
        bid = answer(ask, CheckResult(), info, ask.room, self.node_index.pricer, can_follow=0)
        if self._policy == "random" and isinstance(bid, Bid):
            need = ask.spec.resources
            shares = self._rng.sample(usable_devices(info.hardware, ask.room, need), need.gpu_count)
            return replace(bid, offers=[replace(bid.offers[0], shares=tuple(sorted(shares)))])
        return bid

    def _start(self, node: str, award: Award) -> Iterator[Started]:
        for seq, grant in enumerate(award.grants, award.first_seq):
            job = self._jobs[number := int(award.job) + grant.index]
            self._applied[node] = seq
            gpu_milli = sum(milli for _, milli in grant.shares)
            self.allocated += gpu_milli
            if not grant.rank:
                parts = self._state.state.jobs[award.job].tasks[grant.index].attempts[-1].parts
                first, *others = (
                    Place(self._nodes[part.node].name, part.shares, (), part.volume_ids) for part in parts
                )
                self.places[number] = first._replace(others=tuple(others))
                self.wait_log.started(int(award.job), grant.index, self._now)
            if self._timing:
                working_from = self._now + _RESTART_S * (number in self._left_s)
                left_s = self._left_s.get(number, math.inf if job.runs_s is None else job.runs_s)
                if job.leaves_s is not None:
                    left_s = min(left_s, max(job.leaves_s - working_from, 0))
                every_s = self._timing.checkpoint_every_s or (job.terms and job.terms.saves_every_s)
                self._running[node, seq] = _Running(
                    number, working_from, left_s, gpu_milli, grant.rank, every_s or math.inf
                )
                if left_s < math.inf:
                    heapq.heappush(self._ends, (working_from + left_s, number, node, seq))
                if self._state.state.jobs[award.job].spec.preemptible:
                    of_age = self._now + self._timing.min_runtime_s + 1e-3
                    heapq.heappush(self._reviews, _Review(of_age, (node, seq)))
            yield Started(seq, self._time().wall)
        self._review_soon(self._state.queue.jobs[award.job])

    def _saved_s(self, running: _Running) -> float:
        """How much of this attempt's work its last checkpoint has."""
        worked_s = max(self._now - running.working_from, 0)
        return worked_s - worked_s % running.saves_every_s

    def _saved_at(self, _: Job, attempt: Attempt) -> float:
        running = self._running.get((attempt.node, attempt.seq))
        return self._time().wall - (
            self._now - running.working_from - self._saved_s(running) if running else 0
        )

    def _stop(self, node: str, stop: Stop) -> Iterator[Ended]:
        for seq in stop.seqs:
            if running := self._running.pop((node, seq), None):
                saved_s, gpu_milli = self._saved_s(running), running.gpu_milli
                self._left_s[running.number] = running.left_s - saved_s
                self.allocated -= gpu_milli
                self.preemptions += not running.rank
                # A stop within a restart cuts short what the last preemption was charged for it.
                self.lost_s += gpu_milli * (self._now - running.working_from - saved_s + _RESTART_S)
                yield Ended(seq, self._time().wall, "stopped")
        self._review_soon()


def _call(command: Command, owner: str = "", admin: bool = True) -> Call:
    return Call(None, owner or "trace", command, admin)

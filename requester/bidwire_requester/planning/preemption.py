"""Plans room for one task of a waiting job, at the cost of tasks that have agreed to be stopped.

A task yields to its own owner's job of a higher priority; to another owner who afterwards holds no more
than its owner does; to an urgent job; and to the job whose reserved node it fills.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.gang_options import combinations
from bidwire_requester.planning.plan import Lot, plan_job
from bidwire_requester.planning.victims import Option, Victim, candidates, option, room_once_left, stops_of
from bidwire_requester.queue.shares import Owner, Use
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt
from bidwire_shared.model.resources import Room
from bidwire_shared.pricing.quote import free_gpu

# A search stops at so many nodes that would do, or after looking at so many.
_ENOUGH_NODES, _MOST_NODES = 16, 256


class Move(NamedTuple):
    """The place for a stopped attempt's next one. `room` is that node's, as its bid is to assume it."""

    attempt: Attempt
    lot: Lot
    room: Room


class Displacement(NamedTuple):
    """The `lot` fits in its nodes' `rooms`, once the `stops` and those already leaving have gone.

    A stop is on another node if it is a fellow member of one on these.
    """

    lot: Lot
    rooms: dict[NodeState, Room]
    stops: list[Attempt]
    moves: list[Move]


def plan_preemption(cluster: SchedulerState, queued: QueuedJob) -> tuple[Displacement | None, int]:
    """With how many nodes and attempts it looked at."""
    job, count = queued.job, queued.job.spec.nodes
    has_lower = cluster.lowest_priority.get(job.owner, job.spec.priority) < job.spec.priority
    if not (has_lower or cluster.preemptible.keys() - {job.owner} or cluster.leaving or cluster.fillers):
        return None, 0
    rule = _Rule(cluster, queued, has_lower)
    options = filter(None, map(rule.option, rule.nodes(_MOST_NODES + count)))
    if count == 1:
        choices = [[each] for each in sorted(islice(options, _ENOUGH_NODES), key=lambda each: each.cost)]
    else:
        choices = combinations(cluster, queued, options, rule.allows)
    planned = (displacement(cluster, queued, chosen) for chosen in choices)
    return next(filter(None, planned), None), rule.looked_at


def displacement(cluster: SchedulerState, queued: QueuedJob, chosen: list[Option]) -> Displacement | None:
    """With an option for each of a task's nodes. None if the job would not be given those even so."""
    nodes, live = [each.node for each in chosen], cluster.state.live
    stops = stops_of(cluster, (victim.attempt for each in chosen for victim in each.victims))
    leaving = [live[n.name][seq] for n in nodes for seq in cluster.leaving.get(n, ()) if seq in live[n.name]]
    plan = plan_job(cluster, queued, nodes, 1, stops + leaving, most=1)
    # What stops for one member may make room for another, whose own victims are then spared.
    while len(nodes) > 1 and plan.lots:
        needed = stops_of(cluster, (attempt for attempt in plan.stops if attempt not in leaving))
        if len(needed) == len(stops):
            break
        stops, plan = needed, plan_job(cluster, queued, nodes, 1, needed + leaving, most=1)
    if not plan.lots or not (stops or leaving):
        return None
    rooms = {node: room_once_left(cluster, node) for node in nodes}
    for attempt in stops:
        if (node := cluster.nodes[attempt.node]) in rooms and attempt.seq in node.claims:
            rooms[node] = rooms[node].give(*node.claims[attempt.seq])
    return Displacement(plan.lots[0], rooms, stops, [])


def may_use(cluster: SchedulerState, queued: QueuedJob, node: NodeState) -> bool:
    node_index = cluster.node_index
    return node in node_index.offered and node_index.rank(queued.request, node) >= 0 and queued.wants(node)


def _distinct(nodes: Iterable[NodeState]) -> Iterator[NodeState]:
    seen = set()
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield node


class _Rule:
    """Who must yield to one job. `has_lower` is whether its owner may run tasks of a lower priority."""

    def __init__(self, cluster: SchedulerState, queued: QueuedJob, has_lower: bool) -> None:
        self._cluster, self._queued, self._shares = cluster, queued, cluster.queue.shares
        self._owner, self._of_gpus = queued.shape.owner, queued.request.need.gpu_count > 0
        self._after = self._owner.held.plus(queued.shape.use, queued.job.spec.nodes)
        self._reserved = {node: None for node, its in cluster.reserved.items() if its.shape is queued.shape}
        self.looked_at = 0
        self._fair_alone: dict[Shape, bool] = {}
        least = -1.0 if queued.job.urgent else self._shares.share(self._owner, self._after, self._of_gpus)
        holding = {owner: self._holding(owner) for owner in map(self._shares.owner, cluster.preemptible)}
        others = (owner for owner in holding if owner is not self._owner and holding[owner] > least)
        # Those who might have to yield, the one who holds most first, and the GPU that each can spare.
        self._owners = {
            owner: self._spare(owner) for owner in sorted(others, key=lambda each: -holding[each])
        }
        if has_lower:
            self._owners[self._owner] = math.inf

    def _spare(self, owner: Owner) -> float:
        kept = self._after.gpu_milli * owner.weight / self._owner.weight
        return math.inf if self._queued.job.urgent else math.ceil(owner.held.gpu_milli - kept)

    def _holding(self, owner: Owner) -> float:
        return self._shares.share(owner, owner.held, self._of_gpus)

    def nodes(self, most: int) -> Iterator[NodeState]:
        """Those where it might find room, out of the first so many that have a task which might yield."""
        cluster = self._cluster
        filled = (node for node in self._reserved if node in cluster.fillers)
        theirs = (cluster.preemptible.get(owner.name, ()) for owner in self._owners)
        nodes = _distinct(chain(list(cluster.leaving), filled, chain.from_iterable(theirs)))
        for node in islice((node for node in nodes if may_use(cluster, self._queued, node)), most):
            self.looked_at += 1
            if self._may_free_enough(node):
                yield node

    def _may_free_enough(self, node: NodeState) -> bool:
        """A quick test that rules most nodes out, by the amount of GPU alone."""
        cluster, jobs = self._cluster, self._cluster.queue.jobs
        lacking: float = self._queued.request.need.gpu_milli - free_gpu(node.room)
        if lacking <= 0 or node in cluster.leaving or node in self._reserved:
            return True
        for owner, spare in self._owners.items():
            if there := cluster.preemptible[owner.name].get(node):
                held, most = 0, spare
                for attempt in there.values():
                    charged = jobs[attempt.job].shape.use.gpu_milli
                    for _, milli in attempt.shares:
                        held += milli
                        # It may hold more than it is charged for, as on a device that cannot be shared.
                        if milli > charged:
                            most += milli - charged
                lacking -= held if held < most else most
        return lacking <= 0

    def option(self, node: NodeState) -> Option | None:
        cluster = self._cluster
        live = cluster.state.live[node.name]
        self.looked_at += len(live)
        cheapest = candidates(cluster, node, filter(self._may_yield, live.values()), self._queued.job.urgent)
        found = option(cluster, self._queued, node, cheapest)
        if not found or self.allows(found.victims):
            return found
        # If the cheapest are too many of one owner's, the largest holder's may still do.
        largest = sorted(cheapest, key=lambda victim: -self._holding(self._job(victim.attempt).shape.owner))
        found = option(cluster, self._queued, node, largest) if largest != cheapest else None
        return found if found and self.allows(found.victims) else None

    def allows(self, victims: list[Victim]) -> bool:
        """Each is of another task."""
        return self._is_fair([victim.attempt for victim in victims])

    def _job(self, attempt: Attempt) -> QueuedJob:
        return self._cluster.queue.jobs[attempt.job]

    def _fills_for_it(self, attempt: Attempt) -> bool:
        cluster = self._cluster
        if not (self._reserved and cluster.fillers):
            return False
        parts = ((cluster.nodes[p.node], p.seq) for p in self._job(attempt).job.running_with(attempt))
        return any(node in self._reserved and seq in cluster.fillers.get(node, ()) for node, seq in parts)

    def _may_yield(self, attempt: Attempt) -> bool:
        other, job = self._job(attempt), self._queued.job
        if not other.shape.key.is_preemptible:
            return False
        if self._fills_for_it(attempt):
            return True
        if other.shape.owner is self._owner or other.job.urgent:
            is_above = job.urgent or not other.job.urgent
            return is_above and other.job.spec.priority < job.spec.priority
        return other.shape.owner in self._owners and self._is_fair_alone(other.shape, attempt)

    def _is_fair_alone(self, shape: Shape, attempt: Attempt) -> bool:
        if shape not in self._fair_alone:
            self._fair_alone[shape] = self._is_fair([attempt])
        return self._fair_alone[shape]

    def _is_fair(self, stops: list[Attempt]) -> bool:
        """By each share that either side's work goes by, so that the other cannot take the room back."""
        left: dict[Owner, Use] = {}
        measures = {self._of_gpus}
        for attempt in stops:
            shape = self._job(attempt).shape
            if shape.owner is not self._owner and not (
                self._queued.job.urgent or self._fills_for_it(attempt)
            ):
                left[shape.owner] = left.get(shape.owner, shape.owner.held).plus(shape.use, -shape.key.nodes)
                measures.add(shape.use.gpu_milli > 0)
        share, own = self._shares.share, self._owner
        return all(
            share(own, self._after, of_gpus) <= share(owner, use, of_gpus)
            and share(own, own.held, of_gpus) < share(owner, owner.held, of_gpus)
            for owner, use in left.items()
            for of_gpus in measures
        )

"""Which attempts on a node would have to stop for a task to fit there, and what that would cost."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.model.resources import WHOLE_GPU, Resources, Room, fits
from bidwire_shared.pricing.quote import free_gpu

# Costs are in seconds of one GPU. A stopped task also has to start again, and so many CPUs count as a GPU.
_RESTART_S = 60.0
_CPUS_PER_GPU = 8
# A GPU that a placement strands stays idle for about this long.
_STRANDED_S = 600.0


class Victim(NamedTuple):
    """For a member of an attempt across nodes, the `cost` is that of them all."""

    cost: float
    attempt: Attempt

    @property
    def task(self) -> tuple[str, int]:
        return self.attempt.job, self.attempt.index


class Option(NamedTuple):
    """A way to have a task on this node, which would then have this `room` for it."""

    cost: float
    node: NodeState
    victims: list[Victim]
    room: Room


def option(
    cluster: SchedulerState, queued: QueuedJob, node: NodeState, victims: list[Victim]
) -> Option | None:
    """The least of the `victims` that make room, taken in their order."""
    node_index, request = cluster.node_index, queued.request
    room, held = room_once_left(cluster, node), sum([m for each in victims for _, m in each.attempt.shares])
    if free_gpu(room) + held < request.need.gpu_milli or not (
        found := fewest(node, room, request.need, victims)
    ):
        return None
    needed, room = found
    if not (needed or node in cluster.leaving) or not (quote := node_index.quote(request, node, room, 0)):
        return None
    cost = sum(victim.cost for victim in needed) + fragmentation_cost(quote.price, request.need)
    return Option(cost, node, needed, room)


def stops_of(cluster: SchedulerState, attempts: Iterable[Attempt]) -> list[Attempt]:
    """All that nodes would have to stop with these, each once: a member takes the others along."""
    jobs = cluster.state.jobs
    parts = (part for attempt in attempts for part in jobs[attempt.job].running_with(attempt))
    return list({(part.node, part.seq): part for part in parts}.values())


def min_runtime_s(cluster: SchedulerState, job: Job, attempt: Attempt) -> float:
    """Until the task saves, it doubles each time that so much work was lost. So any task ends some time."""
    wait_s = cluster.config.min_runtime_s
    earlier = job.tasks[attempt.index].attempts[:-1]
    if earlier and cluster.saved_at(job, attempt) <= (attempt.started_at or math.inf):
        for each in reversed([*takewhile(lambda each: not each.advanced, reversed(earlier))]):
            wait_s *= 2 if each.lost_s >= wait_s else 1
    return wait_s


def candidates(
    cluster: SchedulerState, node: NodeState, attempts: Iterable[Attempt], is_urgent: bool = False
) -> list[Victim]:
    """Those that are old enough to be stopped, the cheapest first."""
    now, leaving, found = cluster.clock.wall, cluster.leaving.get(node, ()), []
    fillers = cluster.fillers.get(node, ())
    for attempt in attempts:
        job = cluster.state.jobs[attempt.job]
        newest = now - (cluster.config.min_runtime_s if is_urgent else min_runtime_s(cluster, job, attempt))
        is_due = attempt.seq in fillers or (attempt.started_at is not None and attempt.started_at <= newest)
        if is_due and not attempt.stop and attempt.seq in node.claims and attempt.seq not in leaving:
            gpus = sum([milli for _, milli in attempt.shares]) or job.spec.resources.cpu_milli / _CPUS_PER_GPU
            times = sum([earlier.state == "preempted" for earlier in job.tasks[attempt.index].attempts])
            lost_s = max(now - cluster.saved_at(job, attempt), 0) + _RESTART_S
            found.append(Victim(lost_s * gpus * job.spec.nodes / WHOLE_GPU * (1 + times), attempt))
    return sorted(found, key=lambda victim: (victim.cost, victim.attempt.seq))


def fragmentation_cost(price: float, need: Resources) -> float:
    """The price of a GPU task is the GPU that it strands, in thousandths."""
    return price / WHOLE_GPU * _STRANDED_S if need.gpu_count else 0.0


def room_once_left(cluster: SchedulerState, node: NodeState) -> Room:
    """When the attempts that are being preempted have gone."""
    room = node.room
    for seq in cluster.leaving.get(node, ()):
        room = room.give(*node.claims[seq]) if seq in node.claims else room
    return room


def fewest(
    node: NodeState, room: Room, need: Resources, victims: Iterable[Victim]
) -> tuple[list[Victim], Room] | None:
    """Take them in their order until the task fits, then spare each that is not needed, the last first."""
    has_room = partial(fits, node.info.hardware, need=need)
    taken, needed = [], []
    for victim in victims:
        if has_room(room):
            break
        room = room.give(*node.claims[victim.attempt.seq])
        taken.append(victim)
    if not has_room(room):
        return None
    for victim in reversed(taken):
        if has_room(without := room.take(*node.claims[victim.attempt.seq])):
            room = without
        else:
            needed.append(victim)
    return needed, room

"""Plans room for one task of a waiting job out of room that is free but scattered, by moving others."""

import heapq

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.forecast import outgrows
from bidwire_requester.planning.obstacles import Obstacles
from bidwire_requester.planning.plan import Lot
from bidwire_requester.planning.preemption import Displacement, Move, Option, displacement, may_use, option
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.planning.victims import candidates, fragmentation_cost
from bidwire_requester.planning.what_if import WhatIf
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt
from bidwire_shared.model.resources import Resources
from bidwire_shared.pricing.quote import free_gpu

# Only so many of the emptiest nodes are looked at, and so many ways to clear one are worked out.
_NODES, _TRIES = 32, 6


def plan_moves(cluster: SchedulerState, queued: QueuedJob, most: int) -> Displacement | None:
    """The cheapest way that moves no more than `most` tasks, each of which has a place at once."""
    need = queued.request.need
    if not _is_enough_free(cluster, need):
        return None
    holding = dict.fromkeys(node for nodes in cluster.preemptible.values() for node in nodes)
    nodes = (node for node in holding if node not in cluster.leaving and may_use(cluster, queued, node))
    emptiest = heapq.nlargest(_NODES, nodes, lambda n: (free_gpu(n.room) * need.gpu_count, n.room.cpu_milli))
    found = (option(cluster, queued, n, candidates(cluster, n, _movable(cluster, n, need))) for n in emptiest)
    options = sorted((each for each in found if each and len(each.victims) <= most), key=lambda o: o.cost)
    worked_out = filter(None, (_with_places(cluster, queued, each) for each in options[:_TRIES]))
    return min(worked_out, key=lambda pair: pair[0], default=(0.0, None))[1]


def _is_enough_free(cluster: SchedulerState, need: Resources) -> bool:
    cpu_milli = gpu_milli = 0
    for group in cluster.node_index.groups.values():
        cpu_milli += max(group.room.cpu_milli, 0) * len(group.offered)
        gpu_milli += free_gpu(group.room) * len(group.offered)
    return cpu_milli >= need.cpu_milli and gpu_milli >= max(need.gpu_milli, need.gpu_count)


def _movable(cluster: SchedulerState, node: NodeState, need: Resources) -> list[Attempt]:
    """A task that needs as much as the waiting one has no place that the waiting one lacks, as a rule."""
    specs = ((each, cluster.state.jobs[each.job].spec) for each in cluster.state.live[node.name].values())
    return [
        attempt
        for attempt, spec in specs
        if spec.is_preemptible and spec.pools is None and (need.gpu_models or outgrows(need, spec.resources))
    ]


def _with_places(
    cluster: SchedulerState, queued: QueuedJob, chosen: Option
) -> tuple[float, Displacement] | None:
    node, what_if, cost = chosen.node, WhatIf(), chosen.cost
    if not (quote := cluster.node_index.quote(queued.request, node, chosen.room, 0)):
        return None
    what_if.rooms[node] = chosen.room.take(queued.request.need, quote.shares)
    # A place on a reserved node would only be taken away again.
    reserved = dict.fromkeys(other for other in cluster.reserved if other is not node)
    moves = []
    for attempt in sorted((v.attempt for v in chosen.victims), key=lambda a: -sum(m for _, m in a.shares)):
        moved = cluster.queue.jobs[attempt.job]
        obstacles = Obstacles(cluster, moved)
        barred, request = obstacles.barred | reserved, moved.request
        closed = {other: test for other, test in obstacles.closed.items() if other not in cluster.reserved}
        if not (place := Shortlist(cluster.node_index, request, None, {}, barred, closed, what_if).take()):
            return None
        room = what_if.room(place.entry.node).give(request.need, place.quote.shares)
        moves.append(Move(attempt, Lot(attempt.index, [place], [], request.lead), room))
        cost += fragmentation_cost(place.price, request.need)
    found = displacement(cluster, queued, chosen)
    # The job's own tasks there may change its choice of devices, on which the moves count.
    is_as_assumed = found and found.lot.placements[0].quote.shares == quote.shares
    return (cost, found._replace(moves=moves)) if found and is_as_assumed else None

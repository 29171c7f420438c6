"""Plans room for one task of a waiting job out of room that is free but scattered, by moving others."""

import heapq
from functools import cache
from itertools import takewhile

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.gang_options import combinations
from bidwire_requester.planning.obstacles import Obstacles
from bidwire_requester.planning.plan import Lot
from bidwire_requester.planning.preemption import Displacement, Move, displacement, may_use
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.planning.victims import Option, Victim, candidates, fragmentation_cost, option
from bidwire_requester.planning.what_if import WhatIf
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import WHOLE_GPU, Resources
from bidwire_shared.pricing.quote import free_gpu

# Only so many of the emptiest nodes are looked at, and so many ways to clear one are worked out.
_NODES, _TRIES = 32, 6


class MovePlanner:
    """It keeps what it has found out about the nodes, so make a new one after any change."""

    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        groups = cluster.node_index.groups.values()
        self._free_cpu_milli = sum(max(group.room.cpu_milli, 0) * len(group.offered) for group in groups)
        self._free_gpu_milli = sum(free_gpu(group.room) * len(group.offered) for group in groups)
        # Each with the most that is free on one of its devices, the most first.
        rooms = ((max([0, *group.room.gpu_milli]), group.room) for group in groups)
        self._rooms = sorted(rooms, key=lambda pair: -pair[0])
        self._has_place = cache(self._has_place_now)
        self._movable = cache(self._movable_now)

    def is_enough_free(self, need: Resources, nodes: int) -> bool:
        has_gpu = self._free_gpu_milli >= max(need.gpu_milli, need.gpu_count) * nodes
        return has_gpu and self._free_cpu_milli >= need.cpu_milli * nodes

    def plan(self, queued: QueuedJob, most: int) -> Displacement | None:
        """The cheapest way that moves no more than `most` tasks, each of which has a place at once."""
        cluster, gpus = self._cluster, queued.request.need.gpu_count
        holding = dict.fromkeys(node for nodes in cluster.preemptible.values() for node in nodes)
        nodes = (node for node in holding if node not in cluster.leaving and may_use(cluster, queued, node))
        emptiest = heapq.nlargest(
            _NODES, nodes, lambda node: (free_gpu(node.room) * gpus, node.room.cpu_milli)
        )
        found = (option(cluster, queued, n, victims) for n in emptiest if (victims := self._movable(n)))
        options = sorted((each for each in found if each and len(each.victims) <= most), key=lambda o: o.cost)
        choices = [[each] for each in options]
        if queued.job.spec.nodes > 1:
            choices = combinations(cluster, queued, options, lambda victims: len(victims) <= most)[:1]
        worked_out = filter(None, (_with_places(cluster, queued, chosen) for chosen in choices[:_TRIES]))
        return min(worked_out, key=lambda pair: pair[0], default=(0.0, None))[1]

    def _has_place_now(self, need: Resources) -> bool:
        """A quick test that rules most out. It does not know which nodes and devices suit the task."""
        share = min(need.gpu_milli, WHOLE_GPU)
        return any(room.covers(need) for _, room in takewhile(lambda pair: pair[0] >= share, self._rooms))

    def _movable_now(self, node: NodeState) -> list[Victim]:
        cluster = self._cluster
        jobs = (
            (attempt, cluster.queue.jobs[attempt.job]) for attempt in cluster.state.live[node.name].values()
        )
        movable = (
            attempt
            for attempt, its in jobs
            if its.shape.key.is_preemptible
            and its.job.spec.pools is None
            and its.job.spec.nodes == 1
            and its.at_once <= (its.limit or its.at_once)
            and self._has_place(its.request.need)
        )
        return candidates(cluster, node, movable)


def _with_places(
    cluster: SchedulerState, queued: QueuedJob, chosen: list[Option]
) -> tuple[float, Displacement] | None:
    what_if, cost, devices = WhatIf(), sum(each.cost for each in chosen), {}
    for _, node, _, room in chosen:
        if not (quote := cluster.node_index.quote(queued.request, node, room, 0)):
            return None
        what_if.rooms[node] = room.take(queued.request.need, quote.shares, quote.picks)
        devices[node] = quote.shares, quote.picks
    # A place on a reserved node would only be taken away again.
    reserved = dict.fromkeys(other for other in cluster.reserved if other not in devices)
    moves = []
    victims = (victim.attempt for each in chosen for victim in each.victims)
    for attempt in sorted(victims, key=lambda a: -sum(m for _, m in a.shares)):
        moved = cluster.queue.jobs[attempt.job]
        obstacles = Obstacles(cluster, moved)
        barred, request = obstacles.barred | reserved, moved.request
        closed = {other: test for other, test in obstacles.closed.items() if other not in cluster.reserved}
        if not (place := Shortlist(cluster.node_index, request, None, {}, barred, closed, what_if).take()):
            return None
        room = what_if.room(place.entry.node).give(request.need, place.quote.shares, place.quote.picks)
        moves.append(Move(attempt, Lot(attempt.index, [place], [], request.lead), room))
        cost += fragmentation_cost(place.price, request.need)
    found = displacement(cluster, queued, chosen)
    # The job's own tasks there may change its choice of devices, on which the moves count.
    given = found and {it.entry.node: (it.quote.shares, it.quote.picks) for it in found.lot.placements}
    if not (found and given == devices and len(found.stops) == len(moves)):
        return None
    return cost, found._replace(moves=moves)

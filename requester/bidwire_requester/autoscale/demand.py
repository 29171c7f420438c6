"""How many new nodes the queued tasks want of each pool. The cost follows the shapes, and not the backlog."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from bidwire_requester.autoscale.future_node import FutureNode
from bidwire_requester.autoscale.packing import Packing, how_many
from bidwire_requester.nodes.node_index import PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.pool_split import PoolTerms, split
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import fits

# So many jobs of one shape that want nothing are passed over, at most, in the search for those that do.
_MAX_PASSED = 2000
_MAX_VOTES = 2000


@dataclass(eq=False, slots=True)
class Supply:
    """A pool has `incoming` nodes on their way, and may have `most`.

    The tasks that a `troubled` pool is asked to take are offered to the next pool too.
    """

    name: str
    future_node: FutureNode
    incoming: int
    most: int
    troubled: bool


class _Lot(NamedTuple):
    """What sets some waiting tasks apart from others of their shape."""

    takers: tuple[Supply, ...]
    replicas: int


class Wanted(NamedTuple):
    """The `new` nodes of each pool. The `kept` ones have room, but for a task that also needs others."""

    new: dict[str, int]
    kept: set[NodeState]


def wanted_nodes(cluster: SchedulerState, supplies: Sequence[Supply]) -> Wanted:
    """Each task counts in one pool: the best ranked, then that with the fewest GPUs, then the first."""
    packings = {each: Packing(each.future_node.hardware, each.future_node.room) for each in supplies}
    unfilled = sorted(supplies, key=lambda each: len(each.future_node.hardware.gpus))
    kept = set(cluster.reserved)
    for shape in cluster.queue.order:
        request = shape.request
        # A fresh shape may yet find room on the nodes that are there.
        if shape in cluster.queue.fresh or not shape.allowed:
            continue
        suited = [each for each in unfilled if each.future_node.takes_shape(request)]
        suited.sort(key=lambda each: -each.future_node.rank(request))
        for lot, waiting in _lots(shape, suited).items() if suited else ():
            tasks = int(min(waiting, shape.allowed))
            if shape.key.nodes > 1:
                kept.update(_pack_gangs(cluster, shape, tasks, lot.takers, packings))
                continue
            apart = min(_nodes_lacking(cluster, request, lot.replicas), tasks)
            overflowing = _pack(request, tasks, apart, lot.takers, packings)
            unfilled = [each for each in unfilled if each not in overflowing]
        if not unfilled:
            break
    return Wanted({supply.name: packing.nodes for supply, packing in packings.items()}, kept)


def nodes_in(cluster: SchedulerState, shape: Shape, pool: str) -> tuple[int, list[NodeState]]:
    """How many of a pool's nodes on offer suit the shape, and those that have room for it now."""
    node_index, need, reserved = cluster.node_index, shape.request.need, cluster.reserved
    present = [
        n for n in node_index.suitable(shape.request) if n.info.pool == pool and n in node_index.offered
    ]
    open_to_it = (node for node in present if node not in reserved or reserved[node].shape is shape)
    return len(present), [node for node in open_to_it if fits(node.info.hardware, node.room, need)]


def _pack_gangs(
    cluster: SchedulerState,
    shape: Shape,
    tasks: int,
    takers: Sequence[Supply],
    packings: dict[Supply, Packing],
) -> Iterator[NodeState]:
    """Whole tasks across nodes, each in one pool. Yields the nodes that are there, and that they count on.

    If no pool can add all that a task lacks, one grows just enough for it to start once other tasks end.
    """
    count, request = shape.key.nodes, shape.request
    found = {supply: nodes_in(cluster, shape, supply.name) for supply in takers}
    is_served = False
    for supply, (_, free) in found.items():
        packing, lacking = packings[supply], count - len(free)
        if tasks and lacking <= (spare := supply.most - packing.nodes):
            there = sum(min(how_many(node.info.hardware, node.room, request.need), tasks) for node in free)
            here = min(tasks, (spare * supply.future_node.holds(request) + there) // count)
            packing.grow_to(packing.nodes + lacking)
            packing.add(request.need, max(here * count - there, 0), supply.most)
            if not supply.troubled:
                tasks, is_served = tasks - here, True
                yield from free
    for supply, (present, free) in () if is_served else found.items():
        packing = packings[supply]
        if not supply.troubled and packing.nodes + count - present <= supply.most:
            packing.grow_to(packing.nodes + count - present)
            yield from free
            return


def _lots(shape: Shape, suited: list[Supply]) -> Counter[_Lot]:
    """The shape's tasks that could start now, counted only until they would fill the pools."""
    room = sum(each.most * each.future_node.holds(shape.request) for each in suited)
    lots: Counter[_Lot] = Counter()
    passed = 0
    wary, plain = any(each.future_node.has_refused for each in suited), 0
    for _, queued in shape.line:
        spec, before, is_bound = queued.job.spec, room, queued.kind.is_bound
        nodes = queued.kind.nodes_needed(spec)
        # Most jobs are alike in all that matters here, and there may be as many as the pools could hold.
        if not (spec.pools or nodes > 1 or is_bound or queued.declines or wary):
            wanted = queued.wanted
            plain, room = plain + wanted, room - wanted
        elif queued.wanted and not is_bound:
            takers = tuple(each for each in suited if each.future_node.takes_job(queued))
            for its_takers, tasks in _parts(queued, takers) if takers else ():
                lots[_Lot(its_takers, nodes if nodes > 1 else 0)] += tasks
                room -= tasks
        passed += room == before
        if room < 0 or passed > _MAX_PASSED:
            break
    return Counter({_Lot(tuple(suited), 0): plain}) + lots


def _attempts_wanted(queued: QueuedJob) -> int:
    job, kind = queued.job, queued.kind
    if (each := kind.nodes_needed(job.spec)) == 1 or job.spec.nodes > 1:
        return queued.wanted
    owed = (kind.attempts_owed(job, job.tasks[index]) for index in islice(queued.due, _MAX_VOTES))
    attempts = queued.unplanned * each + sum(owed)
    return attempts if queued.limit is None else min(attempts, queued.limit - queued.active)


def _parts(queued: QueuedJob, takers: tuple[Supply, ...]) -> Iterator[tuple[tuple[Supply, ...], int]]:
    """A job that names its pools is split over them as the scheduler would, if they had grown."""
    wanted, shares = _attempts_wanted(queued), queued.job.spec.pools
    if not shares or queued.job.spec.nodes > 1:
        yield takers, wanted
        return
    current = Counter(queued.by_pool)

    def parts(growing: list[Supply]) -> dict[str, int]:
        room = {each.name: each.most * each.future_node.holds(queued.request) for each in growing}
        pools = {}
        for name, share in shares.items():
            capacity = current[name] + room.get(name, 0)
            weight = capacity if share.weight is None else share.weight
            pools[name] = PoolTerms(weight, share.min, share.max, current[name], capacity)
        return split(queued.job.id, queued.active + wanted, pools)

    among_all = parts(list(takers))
    among_sound = parts([each for each in takers if not each.troubled])
    for each in takers:
        part = (among_all if each.troubled else among_sound).get(each.name, 0)
        if part > current[each.name]:
            yield (each,), part - current[each.name]


def _nodes_lacking(cluster: SchedulerState, request: PlacementRequest, replicas: int) -> int:
    """A task's replicas need a node each, however much room one node has."""
    on_offer = (node for node in cluster.node_index.suitable(request) if node in cluster.node_index.offered)
    return replicas - len(list(islice(on_offer, replicas)))


def _pack(
    request: PlacementRequest,
    tasks: int,
    apart: int,
    takers: Sequence[Supply],
    packings: dict[Supply, Packing],
) -> list[Supply]:
    """Onto at least `apart` nodes, and first onto those on their way. Returns the pools that overflow."""
    for supply in takers:
        if not supply.troubled:
            packing = packings[supply]
            packing.grow_to(min(apart, supply.incoming))
            tasks = packing.add(request.need, tasks, supply.incoming)
            apart -= packing.nodes
    overflowing = []
    for supply in takers:
        packing = packings[supply]
        before = packing.nodes
        packing.grow_to(min(apart if supply.troubled else before + apart, supply.most))
        if left := packing.add(request.need, tasks, supply.most):
            overflowing.append(supply)
        if not supply.troubled:
            tasks, apart = left, apart - (packing.nodes - before)
    return overflowing

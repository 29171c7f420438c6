"""The pools as they stand: their capacity, their weights, and each one's part of a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from requester.nodes.market import PlacementRequest
from requester.nodes.node_state import NodeState
from requester.planning.pool_split import PoolTerms, capacity_weights
from requester.queue.waiting import QueuedJob
from requester.scheduler_state import SchedulerState
from shared.job import PoolShare
from shared.resources import WHOLE_GPU, Room, whole_room
from shared.views import Amounts, PoolView

_ANY_SHARE = PoolShare()


def _amount(room: Room, gpu: bool) -> int:
    return sum(milli for milli in room.gpu_milli if milli > 0) if gpu else max(room.cpu_milli, 0)


def full_pools(queued: QueuedJob) -> list[str]:
    """Those that have as many of the job's tasks as it allows them."""
    limited = {name: its.max for name, its in (queued.job.spec.pools or {}).items() if its.max is not None}
    return [name for name, most in limited.items() if queued.by_pool.get(name, 0) >= most]


def request_in(cluster: SchedulerState, request: PlacementRequest, pool: str) -> PlacementRequest:
    return cluster.market.request(replace(request.demand, pools=(pool,)), request.placement)


def pool_terms(
    cluster: SchedulerState, queued: QueuedJob, current: Mapping[str, int]
) -> dict[str, PoolTerms]:
    """What the split needs of each pool that has a task of the job, or a node on offer that suits it."""
    market, request, shares = cluster.market, queued.request, queued.job.spec.pools or {}
    need = request.need
    gpu = bool(need.gpu_count)
    # The job's own tasks count as free, or its weights would drift as it grows and shrinks.
    each = (need.gpu_milli or WHOLE_GPU) if gpu else need.cpu_milli
    free = Counter({pool: tasks * each for pool, tasks in current.items()})
    capacity = Counter(dict.fromkeys(current, 0))
    for group in market.groups.values():
        if request.by_name:
            nodes = sum(market.rank(request, entry.node) >= 0 for entry in group.offered)
        else:
            nodes = len(group.offered) if group.node_class.rank(request) >= 0 else 0
        if nodes:
            pool, hardware = group.node_class.info.pool, group.node_class.info.hardware
            capacity[pool] += nodes * (len(hardware.gpus) * WHOLE_GPU if gpu else hardware.cpu_milli)
            free[pool] += nodes * _amount(group.room, gpu)
    weights = capacity_weights(capacity, free)
    found = {}
    for pool in sorted(capacity):
        # A node that moves to a pool which the job does not name takes its tasks along, and gets no more.
        share = shares.get(pool) or (PoolShare(0, max=current[pool]) if shares else _ANY_SHARE)
        weight = weights[pool] if share.weight is None else share.weight
        found[pool] = PoolTerms(weight, share.min, share.max, current.get(pool, 0))
    return found


def known_pools(cluster: SchedulerState) -> set[str]:
    return {node.info.pool for node in cluster.nodes.values()} | cluster.config.pools.keys()


def amounts(*rooms: Room) -> Amounts:
    return Amounts(
        sum(_amount(room, gpu=False) for room in rooms),
        sum(max(room.memory_bytes, 0) for room in rooms),
        sum(max(room.disk_bytes, 0) for room in rooms),
        sum(_amount(room, gpu=True) for room in rooms),
    )


def pool_views(cluster: SchedulerState) -> list[PoolView]:
    """Lost nodes are left out. Only nodes on offer have anything free, or count towards a weight."""
    members: defaultdict[str, list[NodeState]] = defaultdict(list)
    for node in cluster.nodes.values():
        if cluster.stored(node).lost_at is None:
            members[node.info.pool].append(node)
    names = sorted(known_pools(cluster))
    offered = {name: [node for node in members[name] if node in cluster.market.offered] for name in names}
    size = {name: amounts(*(whole_room(node.info.hardware) for node in offered[name])) for name in names}
    free = {name: amounts(*(node.unused_room() for node in offered[name])) for name in names}

    def weights(field: str) -> dict[str, int]:
        capacity = {name: amount for name in names if (amount := getattr(size[name], field))}
        return capacity_weights(capacity, {name: getattr(free[name], field) for name in capacity})

    by_cpu, by_gpu = weights("cpu_milli"), weights("gpu_milli")
    return [
        PoolView(
            name=name,
            nodes=len(members[name]),
            total=amounts(*(whole_room(node.info.hardware) for node in members[name])),
            free=free[name],
            weight=by_cpu.get(name, 0),
            gpu_weight=by_gpu.get(name, 0),
            autoscale=cluster.autoscaler.view(name),
        )
        for name in names
    ]

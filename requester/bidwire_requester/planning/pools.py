"""The pools as they stand: their capacity, their weights, and each one's part of a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from bidwire_requester.nodes.node_index import PlacementRequest
from bidwire_requester.planning.pool_split import PoolTerms, capacity_weights, split
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Job
from bidwire_shared.model.job import PoolShare
from bidwire_shared.model.resources import WHOLE_GPU, Room

_ANY_SHARE = PoolShare()


def free_amount(room: Room, gpu: bool) -> int:
    return sum(milli for milli in room.gpu_milli if milli > 0) if gpu else max(room.cpu_milli, 0)


def full_pools(queued: QueuedJob) -> list[str]:
    """Those that have as many of the job's tasks as it allows them."""
    limited = {name: its.max for name, its in (queued.job.spec.pools or {}).items() if its.max is not None}
    return [name for name, most in limited.items() if queued.by_pool.get(name, 0) >= most]


def request_in(cluster: SchedulerState, request: PlacementRequest, pool: str) -> PlacementRequest:
    return cluster.node_index.request(replace(request.demand, pools=(pool,)), request.placement)


def pool_terms(
    cluster: SchedulerState, queued: QueuedJob, current: Mapping[str, int]
) -> dict[str, PoolTerms]:
    """What the split needs of each pool that has a task of the job, or a node on offer that suits it."""
    node_index, request, shares = cluster.node_index, queued.request, queued.job.spec.pools or {}
    need = request.need
    gpu = bool(need.gpu_count)
    # The job's own tasks count as free, or its weights would drift as it grows and shrinks.
    each = (need.gpu_milli or WHOLE_GPU) if gpu else need.cpu_milli
    free = Counter({pool: tasks * each for pool, tasks in current.items()})
    capacity = Counter(dict.fromkeys(current, 0))
    for group in node_index.groups.values():
        if request.by_name:
            nodes = sum(node_index.rank(request, entry.node) >= 0 for entry in group.offered)
        else:
            nodes = len(group.offered) if group.node_class.rank(request) >= 0 else 0
        if nodes:
            pool, hardware = group.node_class.info.pool, group.node_class.info.hardware
            capacity[pool] += nodes * (len(hardware.gpus) * WHOLE_GPU if gpu else hardware.cpu_milli)
            free[pool] += nodes * free_amount(group.room, gpu)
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


def surplus(cluster: SchedulerState, job: Job, running: dict[int, str], tasks: int) -> list[int]:
    """Which of the `running` tasks go as a job shrinks: by its split over pools, the highest index first."""
    pooled = job.spec.pools is not None
    by_pool: defaultdict[str, list[int]] = defaultdict(list)
    for index in sorted(running):
        by_pool[cluster.nodes[running[index]].info.pool if pooled else ""].append(index)
    current = {pool: len(indices) for pool, indices in by_pool.items()}
    pools = pool_terms(cluster, cluster.queue.jobs[job.id], current) if pooled else {"": PoolTerms(1)}
    # Nothing starts on the way down, so no pool can hold more than it has.
    held = {pool: pools[pool]._replace(current=n, capacity=n, max=None) for pool, n in current.items()}
    kept = split(job.id, len(running) - tasks, held)
    return [index for pool, indices in by_pool.items() for index in indices[kept[pool] :]]

"""Which of a service's tasks go when it is scaled down, and which come back when it is scaled up."""

from collections import defaultdict

from requester.planning.pool_split import PoolTerms, split
from requester.planning.pools import pool_terms
from requester.scheduler_state import SchedulerState
from requester.state import ranges
from requester.state.entities import Job
from requester.state.ranges import Ranges


def _staying(job: Job) -> dict[int, str]:
    """The node of each running task that is not being cancelled."""
    attempts = (attempt for task in job.tasks.values() for attempt in task.running())
    return {attempt.index: attempt.node for attempt in attempts if attempt.stop != "cancel"}


def size_of(job: Job) -> int:
    return job.counts["queued"] + len(_staying(job))


def vacancies(job: Job) -> Ranges:
    """The indices of its tasks that have ended."""
    ended = ranges.of(index for index, task in job.tasks.items() if task.state in ("failed", "cancelled"))
    return ranges.merged(ended + job.dropped + job.expired)


def surplus(cluster: SchedulerState, job: Job, tasks: int) -> Ranges:
    """Waiting tasks go first. Running ones go by the split over pools, the highest index first."""
    chosen = ranges.tail(ranges.merged(job.unstarted + ranges.of(job.again)), tasks)
    if not (more := tasks - ranges.size(chosen)):
        return chosen
    staying, pooled = _staying(job), job.spec.pools is not None
    by_pool: defaultdict[str, list[int]] = defaultdict(list)
    for index in sorted(staying):
        by_pool[cluster.nodes[staying[index]].info.pool if pooled else ""].append(index)
    current = {pool: len(indices) for pool, indices in by_pool.items()}
    pools = pool_terms(cluster, cluster.queue.queued_jobs[job.id], current) if pooled else {"": PoolTerms(1)}
    # Nothing starts on the way down, so no pool can hold more than it has.
    held = {pool: pools[pool]._replace(current=n, capacity=n, max=None) for pool, n in current.items()}
    kept = split(job.id, len(staying) - more, held)
    return ranges.merged(chosen + ranges.of(i for pool, its in by_pool.items() for i in its[kept[pool] :]))

"""Why a task across nodes waits, or could never start."""

from collections import Counter

from bidwire_requester.planning.obstacles import HAS_ROOM, Obstacles
from bidwire_requester.planning.reservations import willing_nodes
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.units import describe_need


def too_few_nodes(queued: QueuedJob, by_pool: dict[str, int], scaling: bool) -> str | None:
    """`by_pool` has how many nodes could ever take a member. With `scaling`, that counts on launches."""
    count, (pool, most) = queued.job.spec.nodes, max(by_pool.items(), key=lambda item: item[1])
    if most >= count:
        return None
    fix = "Lower --nodes, or add nodes" + " or raise the pool's max" * scaling
    if len(by_pool) == 1:
        return f"a task needs {count} nodes at once, and only {most} could ever take it. {fix}"
    return (
        f"a task needs {count} nodes of one pool, and no pool has more than {most} that could ever take it,"
        f" as {pool} has. {fix}"
    )


def awaited_nodes(cluster: SchedulerState, queued: QueuedJob, place: str) -> str:
    obstacles, count = Obstacles(cluster, queued), queued.job.spec.nodes
    by_pool: Counter[str] = Counter()
    for node in willing_nodes(cluster, queued):
        by_pool[node.info.pool] += obstacles.describe(node) == HAS_ROOM
    pool, free = max(by_pool.items(), key=lambda item: item[1], default=("", 0))
    where = "" if len(by_pool) < 2 else f" in pool {pool}" if free else " in any one pool"
    return (
        f"{min(free, count)} of {count} nodes {'is' if free == 1 else 'are'} free{where}."
        f" It needs {describe_need(queued.request.need)} on each, and waits for all at once{place}"
    )


def why_stopping(queued: QueuedJob) -> str | None:
    """Which member has ended an attempt whose others are still being stopped."""
    for task in queued.job.tasks.values():
        if task.state == "running" and any(member.stop == "peer" for member in task.running()):
            first = (m for m in task.attempts[-1].members if m.state != "running" and not m.stop)
            if member := min(first, key=lambda each: each.state == "succeeded", default=None):
                what = member.error or f"exit code {member.exit_code}"
                return f"stopping the other members, since rank {member.rank} on {member.node} ended: {what}"
    return None

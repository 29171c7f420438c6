"""What a task's earlier attempts and a job's declines mean for each node."""

import math
from collections import Counter

from msgspec.structs import replace

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.ranking.previous_executions import EXCLUDING_FAILURES
from bidwire_requester.ranking.ranker import History
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Task
from bidwire_shared.pricing.holdings import checkpoint_key, environment_key


def next_task(queued: QueuedJob) -> int | None:
    """The task whose history decides what happens next. None stands for those that have not run yet."""
    job = queued.job
    if job.unstarted:
        return None
    return next(iter(queued.due or job.again or job.tasks), None)


def histories(cluster: SchedulerState, queued: QueuedJob, index: int | None) -> dict[NodeState, History]:
    """For each node that has one, with the task `index`, or with any task that has not run yet."""
    refused = {
        node: declined.reason for node, declined in queued.declines.items() if declined.until == math.inf
    }
    task = None if index is None else queued.job.tasks.get(index)
    if not task:
        return {node: History(refused=reason) for node, reason in refused.items()}
    failures, running = _failures(cluster, queued, task), {attempt.node for attempt in task.running()}
    of_its_kind = queued.kind.history(task)
    names = sorted({*failures, *running, *of_its_kind})
    return {
        node: replace(
            of_its_kind.get(node.name, History()),
            failures=failures[node.name],
            running=node.name in running,
            refused=refused.get(node),
        )
        for node in [*refused, *(cluster.nodes[name] for name in names if name in cluster.nodes)]
    }


def wanted_keys(cluster: SchedulerState, queued: QueuedJob, index: int | None) -> tuple[str, ...]:
    """What some node holds that the task `index` could use, or any task that has not run yet."""
    job, spec = queued.job, queued.job.spec
    if not (spec.requirements or spec.checkpoint):
        return ()
    keys = [environment_key(job.owner, spec)] if spec.requirements else []
    if spec.checkpoint and index is not None and (task := job.tasks.get(index)):
        ran = [attempt.number for attempt in task.attempts if attempt.started_at is not None]
        keys += [checkpoint_key(job.id, index, number) for number in ran[-1:]]
    return tuple(key for key in keys if key in cluster.node_index.holders)


def _failures(cluster: SchedulerState, queued: QueuedJob, task: Task) -> Counter[str]:
    """Failed runs by node. They never leave a task with nowhere to go.

    A timeout after a new checkpoint only ends one stretch of the work, which is best resumed in place.
    """
    failed = [
        part.node
        for attempt in task.after(task.forgiven)
        if attempt.state == "failed" and not attempt.ran_out_of_time
        for part in attempt.parts
        if part.state == "failed" and part.stop != "peer"
    ]
    pools = queued.job.spec.pools or {}
    if not queued.kind.avoids_failed_nodes or any(share.max for share in pools.values()):
        # Such a task may have no other node to turn to, though others suit it.
        return Counter(set(failed))
    unwilling = {node for node, declined in queued.declines.items() if not declined.busy}
    unwilling.update(cluster.suspensions.barred(queued), cluster.suspensions.closed_to(queued))
    failures: Counter[str] = Counter()
    for name in failed:
        failures[name] += 1
        if failures[name] >= EXCLUDING_FAILURES and queued.nodes_lacking(
            node
            for node in cluster.node_index.suitable(queued.request)
            if failures[node.name] < EXCLUDING_FAILURES
            and not (node in unwilling or cluster.stored(node).draining)
        ):
            failures.clear()
    return failures

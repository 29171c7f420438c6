"""What a task's earlier attempts and a job's declines mean for each node."""

import math
from collections import Counter

from requester.nodes.node_state import NodeState
from requester.queue.waiting import QueuedJob
from requester.ranking.chain import History
from requester.ranking.previous_executions import EXCLUDING_FAILURES
from requester.scheduler_state import SchedulerState
from requester.state.entities import Job, Task


def next_task(queued: QueuedJob) -> int | None:
    """The task whose history decides what happens next. None stands for those that have not run yet."""
    job = queued.job
    if job.unstarted:
        return None
    return next(iter(queued.due or job.again or job.tasks), None)


def _voters(task: Task) -> set[str]:
    replicas = task.after(task.vote.since) if task.vote else ()
    return {replica.node for replica in replicas if replica.state in ("running", "succeeded", "failed")}


def _outvoted(task: Task) -> set[str]:
    return {attempt.node for attempt in task.after(task.forgiven) if attempt.rejected}


def may_run(job: Job, index: int, node: str) -> bool:
    """Whether the task's binding and its replicas, which may change during an auction, allow this node."""
    task = job.tasks.get(index)
    if not task:
        return False
    return task.node in ("", node) and not (task.vote and node in _voters(task) | _outvoted(task))


def histories(cluster: SchedulerState, queued: QueuedJob, index: int | None) -> dict[NodeState, History]:
    """For each node that has one, with the task `index`, or with any task that has not run yet."""
    refused = {
        node: declined.reason for node, declined in queued.declines.items() if declined.until == math.inf
    }
    task = None if index is None else queued.job.tasks.get(index)
    if not task:
        return {node: History(refused=reason) for node, reason in refused.items()}
    failures, running = _failures(cluster, queued, task), {attempt.node for attempt in task.running()}
    voters, outvoted = _voters(task), _outvoted(task)
    names = sorted({*failures, *running, *voters, *outvoted})
    return {
        node: History(
            failures[node.name],
            node.name in running,
            refused.get(node),
            node.name in outvoted,
            node.name in voters,
        )
        for node in [*refused, *(cluster.nodes[name] for name in names if name in cluster.nodes)]
    }


def _failures(cluster: SchedulerState, queued: QueuedJob, task: Task) -> Counter[str]:
    """Failed runs by node. They never leave a task with nowhere to go."""
    failed = [attempt.node for attempt in task.after(task.forgiven) if attempt.state == "failed"]
    spec = queued.job.spec
    if task.vote or task.node or spec.keeps_running or any(its.max for its in (spec.pools or {}).values()):
        # Such a task may have no other node to turn to, though others suit it: a service's may stay full.
        return Counter(set(failed))
    unwilling = {node for node, declined in queued.declines.items() if not declined.busy}
    failures: Counter[str] = Counter()
    for name in failed:
        failures[name] += 1
        if failures[name] >= EXCLUDING_FAILURES and all(
            failures[node.name] >= EXCLUDING_FAILURES or node in unwilling or cluster.stored(node).draining
            for node in cluster.market.suitable(queued.request)
        ):
            failures.clear()
    return failures

"""Binds the tasks of `ops` and `daemon` jobs to nodes, one to each, as nodes come and go."""

from requester.queue.waiting import QueuedJob
from requester.scheduler_state import SchedulerState
from requester.state import ranges, records
from requester.state.entities import Job


def bind_all(cluster: SchedulerState) -> None:
    membership = cluster.market.membership
    for queued, seen in list(cluster.queue.on_every_node.items()):
        if seen != membership and not queued.job.awaits:
            cluster.queue.on_every_node[queued] = membership
            _bind(cluster, queued)


def _bind(cluster: SchedulerState, queued: QueuedJob) -> None:
    job = queued.job
    suitable = [node.name for node in cluster.market.suitable(queued.request)]
    undrained = {name for name in suitable if not cluster.state.nodes[name].draining}
    if job.spec.type == "daemon":
        _follow_nodes(cluster, job, suitable)
    else:
        if job.unstarted:
            _pin(cluster, job, list(undrained), [])
        lost = [index for index in job.again if _is_lost(cluster, job.tasks[index].node)]
        if lost:
            cluster.drop_tasks(
                records.GivenUp(job.id, ranges.of(lost), "its node was lost", cluster.now.wall)
            )
    if queued.closed:
        return
    before, queued.pins = queued.pins or {}, {t.node: i for i, t in job.tasks.items() if t.node in undrained}
    queued.due = {index: None for index in queued.due if job.tasks[index].node in undrained}
    queued.due.update(
        (i, None) for name, i in queued.pins.items() if before.get(name) != i and i in job.again
    )
    cluster.job_changed(job)


def _is_lost(cluster: SchedulerState, name: str) -> bool:
    return name not in cluster.state.nodes or cluster.state.nodes[name].lost_at is not None


def _follow_nodes(cluster: SchedulerState, job: Job, suitable: list[str]) -> None:
    """A new node takes over the task of one that has gone, so that the job grows only with the cluster."""
    kept = job.counts["queued"] or any(a.stop != "cancel" for t in job.tasks.values() for a in t.running())
    if not kept:
        return
    here, served = set(suitable), {task.node for task in job.tasks.values()}
    orphans = [i for i, task in job.tasks.items() if task.node not in here and task.state != "running"]
    _pin(cluster, job, [name for name in suitable if name not in served], orphans)
    forgotten = sorted(index for index in job.again if job.tasks[index].node not in cluster.state.nodes)
    if len(forgotten) == job.counts["queued"] + job.counts["running"]:
        forgotten = forgotten[1:]  # The job would end with its last task, and miss the nodes to come.
    if forgotten:
        cluster.drop_tasks(records.Cancelled(job.id, ranges.of(forgotten), cluster.now.wall))


def _pin(cluster: SchedulerState, job: Job, names: list[str], spare: list[int]) -> None:
    if not names:
        return
    spare = spare[: len(names)]
    if ended := [index for index in spare if index not in job.again]:
        cluster.revive_tasks(job, ranges.of(ended), job.retry_token)
    if (missing := len(names) - len(spare) - ranges.size(job.unstarted)) > 0:
        cluster.record(records.Extended(job.id, missing, cluster.now.wall))
    indices = spare + ranges.first(job.unstarted, len(names) - len(spare))
    cluster.record(records.Pinned(job.id, dict(zip(indices, sorted(names), strict=True)), cluster.now.wall))

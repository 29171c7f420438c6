"""The cluster's nodes and past jobs, for `simulate --history` and `plan --history`."""

from collections.abc import Iterator

from bidwire_requester.api.caller import Caller
from bidwire_requester.ranking.chain import demand_of, uses_node_files
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import ranges
from bidwire_requester.state.entities import Attempt, Job, Task
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_TASKS, JobSpec
from bidwire_shared.protocol.history_views import ClusterHistory, PastJob, PastOwner, PastTasks

# A field reaches the answer only if it is named here, so no command, value or path does.
_SCHEDULING_FIELDS = (
    *("name", "type", "nodes", "resources", "select", "pools", "placement", "priority", "max_running"),
    *("timeout_s", "kill_grace_s"),
)
_AT_ONCE = 500


def cluster_history(
    cluster: SchedulerState, caller: Caller, span_s: float, now: float
) -> Iterator[ClusterHistory | None]:
    """It gives the answer last. Wherever it gives None before, other work may have a turn."""
    # A client does not see others' priorities, selectors and dependencies, and without them waits are wrong.
    caller.must_be_admin("replay the history, which has every owner's jobs")
    state, config, since = cluster.state, cluster.config, now - span_s
    kept, last_order = list(state.jobs.values()), state.last_order
    jobs, total, work = [], 0, 0
    for job in kept:
        has_been_ready = bool(job.tasks) or not (job.is_deferred or job.spec.cron)
        if has_been_ready and (job.ended_at or now) >= since:
            tasks = []
            for task in _past_tasks(job, now):
                if (task.ended_at or now) >= since:
                    tasks.append(task)
                    total += task.count
                if (work := work + 1) % _AT_ONCE == 0:
                    yield None
            if total > MAX_TASKS:
                raise InputError(
                    f"that time has more tasks than the limit of {MAX_TASKS:,}: give a shorter one"
                )
            jobs += [_past_job(cluster, job, tasks)] if tasks else []
    recent = [job for job in kept if job.submitted_at >= since]
    first_order = recent[0].order if recent else last_order + 1
    order_before = max((job.order for job in kept if job.order < first_order), default=0)
    yield ClusterHistory(
        since,
        now,
        [node.info for _, node in sorted(state.nodes.items()) if node.lost_at is None],
        sorted(name for name, node in state.nodes.items() if node.lost_at is not None),
        jobs,
        {name: PastOwner(user.weight, user.gpu_milli) for name, user in config.users.items()},
        config.reserve_after_s,
        config.min_runtime_s,
        forgotten=last_order + 1 - first_order - len(recent),
        maybe_forgotten=first_order - order_before - 1,
        kept_from=recent[0].submitted_at if recent else now,
        has_earlier=first_order > 1,
    )


def _past_job(cluster: SchedulerState, job: Job, tasks: list[PastTasks]) -> PastJob:
    spec, demand = job.spec, demand_of(job.spec, cluster.config.min_version)
    shown = JobSpec(
        **{name: getattr(spec, name) for name in _SCHEDULING_FIELDS},
        count=min(job.count, MAX_TASKS),
        min_version=demand.min_version,
        after=(*job.after, *job.after_any, *spec.producers),
        preemptible=spec.is_preemptible,
        checkpoint="yes" if spec.checkpoint else "",
        checkpoint_every_s=spec.checkpoint_every_s,
    )
    is_confined = cluster.config.distrusts(job.owner) and uses_node_files(demand)
    due_at = max(job.submitted_at, spec.start_at or 0)
    # A retry, an update or a scale may have moved either time past a start. Nodes' clocks may be behind.
    first_start = min((task.started_at for task in tasks if task.started_at), default=job.ready_at)
    due_at = due_at if due_at <= first_start else job.submitted_at
    ready_at = job.ready_at if due_at <= job.ready_at <= first_start else due_at
    return PastJob(
        job.id, job.owner, shown, demand.features, is_confined, job.urgent, due_at, ready_at, tasks
    )


def _past_tasks(job: Job, now: float) -> Iterator[PastTasks]:
    """In order of index, and then those that were never awarded."""
    for _, task in sorted(job.tasks.items()):
        attempts = [attempt for attempt in task.attempts if attempt.started_at]
        if not attempts and task.state in ("queued", "running"):
            yield PastTasks(None, None, node=task.node)
        # A verified task's replicas each hold a node's room at once, and so count as tasks.
        for runs in [[attempt] for attempt in attempts] if job.spec.verify else filter(None, [attempts]):
            yield _past_task(task, runs, now)
    expired_at = min(job.ready_at + (job.spec.queue_timeout_s or 0), now)
    never_awarded = [(job.expired, expired_at), (job.unstarted, None)]
    # Only the job's end tells when tasks were cancelled. A service's may have been scaled away long before.
    if job.ended_at and job.scaled_to is None:
        never_awarded.append((job.dropped, job.ended_at))
    for indices, ended_at in never_awarded:
        if indices and not job.spec.on_every_node:
            yield PastTasks(None, ended_at, count=ranges.size(indices))


def _past_task(task: Task, attempts: list[Attempt], now: float) -> PastTasks:
    ran_s = sum(max((each.ended_at or now) - (each.started_at or now) - each.lost_s, 0) for each in attempts)
    ended_at = None if task.state in ("queued", "running") else attempts[-1].ended_at
    return PastTasks(attempts[0].started_at, ended_at, ran_s, task.node)

"""Changes a submitted job in place, or says why that change cannot apply."""

from collections.abc import Collection

from bidwire_requester.api.caller import Caller
from bidwire_requester.attempts.delivery import Delivery, takes_new_timeouts
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.start_times import next_start
from bidwire_requester.state import records
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import check_job
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.units import format_duration, plural


def update_job(
    cluster: SchedulerState, delivery: Delivery, caller: Caller, job: Job, update: JobUpdate
) -> None:
    """It also moves the next firing of a schedule that has ended, for a `retry`, to the future."""
    changed, spec, now = update.differences(job.spec), update.applied_to(job.spec), cluster.clock.wall
    is_rescheduled = bool(changed.keys() & {"start_at", "cron"} or (spec.cron and job.ended_at is not None))
    if not changed and not is_rescheduled:
        return
    running = [attempt for task in job.tasks.values() for attempt in task.running()]
    if why := _obstacle(cluster, job, spec, changed, running):
        raise InputError(f"job {job.id} {why}", "cannot_update")
    check_job(spec)
    not_before = next_start(cluster, job, spec) if is_rescheduled else job.not_before
    urgent = caller.makes_urgent(spec) if "priority" in changed else job.urgent
    cluster.record(records.Updated(job.id, JobUpdate(**changed), not_before, now, urgent))
    if changed:
        caller.audit(cluster, "update", job, ", ".join(name.removesuffix("_s") for name in changed))
    for name in dict.fromkeys(attempt.node for attempt in running):
        delivery.send_timeouts(cluster.nodes[name])


def _obstacle(
    cluster: SchedulerState, job: Job, spec: JobSpec, changed: Collection[str], running: list[Attempt]
) -> str | None:
    anew = "`bidwire cancel` it, and then give the change to `bidwire retry`"
    tasks = plural(job.counts["running"], "task")
    if "resources" in changed and running:
        return f"has {tasks} running with the old resources: {anew}"
    if spec.is_preemptible != job.spec.is_preemptible and running:
        were = "preemptible" if job.spec.is_preemptible else "not preemptible"
        return f"has {tasks} running, placed as {were}: {anew}"
    if "select" in changed and running and not (job.counts["queued"] or job.again):
        return f"has no task that waits, and running ones do not move: {anew}"
    if "start_at" in changed and job.tasks:
        return "has started already, so it cannot get another start time: use `bidwire rerun --at`"
    if "cron" in changed and not (spec.cron and job.spec.cron):
        return "cannot become a schedule, or stop being one: use `bidwire rerun`"
    for attempt in running if "timeout_s" in changed else ():
        ran_s = cluster.clock.wall - (attempt.started_at or cluster.clock.wall)
        if spec.timeout_s and ran_s >= spec.timeout_s:
            ran = format_duration(round(ran_s))
            return f"has run for {ran} already, and a timeout counts from the start: give a longer one"
        node = cluster.nodes[attempt.node]
        # An upgrade of the node would not help, since a keeper stays for as long as its tasks do.
        if node.info.fixed_timeouts or not takes_new_timeouts(node):
            return f"was started on {node.name} by a Bidwire that is too old to change a timeout: {anew}"
    return None

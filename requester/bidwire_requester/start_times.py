"""Releases the jobs whose start time has come, and makes the jobs of schedules.

A firing that cannot happen on time happens as soon as it can, and those that were missed meanwhile are
left out. One record makes the job and moves the schedule on, so no restart or failover can repeat it.
Nor can a clock that is set back, unless that is by so much that its date must have been wrong.
"""

import heapq
import random
from datetime import datetime
from functools import partial

from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_requester.state.entities import Job
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.wire import MAX_SECONDS

_AT_ONCE = 2000
_LOOK_AGAIN_S = 0.5
_MAX_NAME_START = 230
_WRONG_DATE_S = 86400.0


def first_start(spec: JobSpec, now: float) -> float | None:
    """For a job's `not_before`."""
    if spec.cron:
        from bidwire_shared.model.cron import next_firing

        return min(next_firing(spec.cron, max(now, (spec.start_at or 0) - 0.001)), MAX_SECONDS)
    return spec.start_at if spec.start_at and spec.start_at > now else None


def next_start(cluster: SchedulerState, job: Job, spec: JobSpec) -> float | None:
    """For a job that gets this `spec`, or a schedule that is taken up again."""
    now, last = cluster.clock.wall, cluster.state.jobs.get(job.last_made)
    is_set_back = last and now < last.submitted_at <= now + _WRONG_DATE_S
    return first_start(spec, last.submitted_at if last and is_set_back else now)


def start_due_jobs(cluster: SchedulerState, rng: random.Random) -> None:
    """It goes by the wall clock, which may jump, and so is called at intervals and has no timer."""
    waiting, now = cluster.start_times, cluster.clock.wall
    if cluster.start_times_as_of > now + _WRONG_DATE_S:
        cluster.start_times_as_of = now + _WRONG_DATE_S
        _follow_corrected_date(cluster)
    for _ in range(_AT_ONCE):
        if not waiting or waiting[0][0] > now:
            return
        not_before, job_id = heapq.heappop(waiting)
        queued = cluster.queue.jobs.get(job_id)
        if not queued or (job := queued.job).not_before != not_before:
            continue
        if not job.spec.cron:
            cluster.record(records.BecameDue(job.id, now))
        elif job.awaits or job.last_made in cluster.queue.jobs:
            cluster.clock.after(_LOOK_AGAIN_S, partial(heapq.heappush, waiting, (not_before, job_id)))
        else:
            _fire(cluster, job, not_before, rng)


def _follow_corrected_date(cluster: SchedulerState) -> None:
    """Or a clock that was once years ahead would stop each schedule for that long."""
    now = cluster.clock.wall
    for job in [queued.job for queued in cluster.queue.jobs.values() if queued.job.spec.cron]:
        due_at, later = job.not_before or 0, now + _WRONG_DATE_S
        if due_at > later and due_at > (first_start(job.spec, later) or 0):
            cluster.record(records.Updated(job.id, JobUpdate(), next_start(cluster, job, job.spec), now))


def _fire(cluster: SchedulerState, schedule: Job, due_at: float, rng: random.Random) -> None:
    from bidwire_shared.model.cron import zone_of

    spec, state, now = schedule.spec, cluster.state, cluster.clock.wall
    job_id = schedule.id
    while job_id in state.jobs or job_id in state.forgotten:
        job_id = f"{rng.getrandbits(64):016x}"
    # A name of its own, so that the schedule's name goes on meaning the schedule.
    when = datetime.fromtimestamp(due_at, zone_of(spec.cron))
    name = f"{spec.name[:_MAX_NAME_START] or schedule.id}-{when:%Y%m%d-%H%M}"
    cluster.record(records.Fired(schedule.id, job_id, name, now, first_start(spec, now) or MAX_SECONDS))

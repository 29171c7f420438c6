"""Why a job may not start yet: the jobs that it runs after, its start time, or that it is a schedule."""

from datetime import UTC, datetime

from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Job
from bidwire_shared.model.units import format_duration


def why_deferred(cluster: SchedulerState, job: Job) -> str:
    if job.awaits or job.not_before is None:
        return _dependencies(cluster, job)
    left = format_duration(max(round(job.not_before - cluster.clock.wall), 0))
    if not job.spec.cron:
        return f"it starts in {left}, at {datetime.fromtimestamp(job.not_before, UTC):%Y-%m-%d %H:%M:%S} UTC"
    from bidwire_shared.model.cron import zone_of

    last = cluster.state.jobs.get(job.last_made)
    if last and last.ended_at is None and job.not_before <= cluster.clock.wall:
        return f"a schedule: its next job is due, and is made once {_named(last)} has ended"
    when = datetime.fromtimestamp(job.not_before, zone_of(job.spec.cron))
    before = f". The last was {_named(last)}: {last.state}" if last else ""
    return f"a schedule: it makes its next job in {left}, at {when:%Y-%m-%d %H:%M %Z}{before}"


def _named(job: Job) -> str:
    return f"job {job.id} ({job.spec.name})" if job.spec.name else f"job {job.id}"


def _dependencies(cluster: SchedulerState, job: Job) -> str:
    if gone := next((job_id for job_id in job.awaits if job_id not in cluster.state.jobs), None):
        return f"it runs after job {gone}, which did not succeed and is past retention: submit both again"
    others = [cluster.state.jobs[job_id] for job_id in job.awaits]
    first = next((other for other in others if other.ended_at is not None), others[0])
    if first.ended_at is not None:
        fate = "failed" if first.state == "failed" else "was cancelled"
        return f"it runs after {_named(first)}, which {fate}: `bidwire retry {first.id}` releases it"
    more = f", and for {len(others) - 1:,} more" if others[1:] else ""
    goal = "end" if first.id in job.after_any else "succeed"
    return f"waiting for {_named(first)} to {goal}, which is {first.state}{more}"

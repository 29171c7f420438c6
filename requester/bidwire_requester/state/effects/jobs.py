"""What the records about a whole job do."""

from msgspec.structs import replace

from bidwire_requester.state import ranges, records
from bidwire_requester.state.contents import Contents, Effects
from bidwire_requester.state.entities import (
    Forgotten,
    Job,
    Task,
    Vote,
)
from bidwire_shared.model.job import TASK_STATES

_MAX_FORGOTTEN = 100_000


def _submitted(state: Contents, record: records.Submitted) -> None:
    state.last_order += 1
    counts = dict.fromkeys(TASK_STATES, 0)
    counts["queued"] = count = record.spec.count
    job = Job(record.job, record.owner, record.spec, state.last_order, record.at, counts, [(0, count)])
    job.ready_at, job.not_before, job.urgent = record.at, record.not_before, record.urgent
    if record.after or record.after_any or record.spec.inputs:
        job.after, job.after_any = record.after, record.after_any
        # A schedule may outlast a job that is no longer shared with its owner.
        after = *record.after, *(other for other in record.spec.producers if other in state.jobs)
        job.awaits = {other: None for other in after if state.jobs[other].state != "succeeded"}
        job.awaits |= {other: None for other in record.after_any if state.jobs[other].ended_at is None}
        state.await_dependencies(job)
    state.jobs[job.id] = job
    state.unfinished[job.owner] += 1


def _became_due(state: Contents, record: records.BecameDue) -> None:
    job = state.jobs[record.job]
    job.not_before, job.ready_at = None, record.at
    state.touch(job)


def _fired(state: Contents, record: records.Fired) -> None:
    schedule = state.jobs[record.schedule]
    spec = replace(schedule.spec, name=record.name, cron="", start_at=None)
    _submitted(state, records.Submitted(record.job, schedule.owner, spec, record.at, urgent=schedule.urgent))
    state.jobs[record.job].shared = schedule.shared
    schedule.not_before, schedule.last_made = record.next_at, record.job
    state.touch(schedule)


def _updated(state: Contents, record: records.Updated) -> None:
    job = state.jobs[record.job]
    old, job.spec = job.spec, record.update.applied_to(job.spec)
    # Also with none running, since a lost attempt may yet be adopted.
    job.has_new_timeout |= job.spec.timeout_s != old.timeout_s and bool(job.tasks)
    job.urgent = record.urgent
    if job.not_before != record.not_before:
        job.not_before, job.ready_at = record.not_before, record.at
    # A lost attempt that turns up again has the old resources, and so cannot be adopted.
    for node in state.nodes.values() if job.spec.resources != old.resources else ():
        node.missing = {seq: task for seq, task in node.missing.items() if task[0] != job.id}
    job.revision += 1


def _cancelled(state: Contents, record: records.Cancelled) -> None:
    job = state.jobs[record.job]
    job.cancelled_by = record.by
    dropped, job.unstarted = ranges.split(job.unstarted, record.tasks)
    job.dropped = ranges.merged(job.dropped + dropped)
    job.recount("queued", "cancelled", ranges.size(dropped))
    for index, task in job.started_among(record.tasks):
        if task.state == "queued":
            job.move(index, task, "cancelled")
        for attempt in task.running():
            attempt.stop = job.whole(attempt).stop = "cancel"
            attempt.limit_grace(record.grace_s)
        if task.vote:
            job.set_vote(index, task, replace(task.vote, owed=0))
    state.touch(job, record.at)


def _retried(state: Contents, record: records.Retried) -> None:
    job = state.jobs[record.job]
    revived, job.dropped = ranges.split(job.dropped, record.tasks)
    renewed, job.expired = ranges.split(job.expired, record.tasks)
    job.unstarted = ranges.merged(job.unstarted + revived + renewed)
    job.recount("cancelled", "queued", ranges.size(revived))
    job.recount("failed", "queued", ranges.size(renewed))
    for index, task in job.started_among(record.tasks):
        if task.state in ("failed", "cancelled"):
            task.forgiven, task.queued_at, task.given_up = task.last_number, record.at, ""
            job.move(index, task, "queued")
            if job.spec.verify:
                task.vote = Vote(job.spec.verify.replicas, task.forgiven)
    if revived or renewed or not job.unstarted:
        job.ready_at = record.at
    job.retry_token = record.token
    state.touch(job)


def _given_up(state: Contents, record: records.GivenUp) -> None:
    job = state.jobs[record.job]
    expired, job.unstarted = ranges.split(job.unstarted, record.tasks)
    if expired:
        job.expired, job.expiry = ranges.merged(job.expired + expired), record.reason
        job.recount("queued", "failed", ranges.size(expired))
        job.last_failed = expired[0][0]
    for index, task in job.started_among(record.tasks):
        if task.state == "queued":
            job.move(index, task, "failed")
            task.given_up, job.last_failed = record.reason, index
    state.touch(job, record.at)


def _extended(state: Contents, record: records.Extended) -> None:
    job = state.jobs[record.job]
    job.unstarted = ranges.merged([*job.unstarted, (job.count, job.count + record.tasks)])
    job.counts["queued"] += record.tasks
    job.ready_at = record.at
    state.touch(job)


def _scaled(state: Contents, record: records.Scaled) -> None:
    state.jobs[record.job].scaled_to = record.count


def _pinned(state: Contents, record: records.Pinned) -> None:
    job = state.jobs[record.job]
    job.take_unstarted([index for index in record.nodes if index not in job.tasks])
    for index, node in record.nodes.items():
        task = job.tasks.setdefault(index, Task("queued", []))
        task.node, task.queued_at, task.forgiven = node, record.at, task.last_number
        job.again.add(index)
    state.touch(job)


def _shared(state: Contents, record: records.Shared) -> None:
    state.jobs[record.job].shared = record.shared
    state.jobs[record.job].revision += 1


def _jobs_forgotten(state: Contents, record: records.JobsForgotten) -> None:
    for job_id in record.jobs:
        job = state.ended.pop(job_id)
        state.ended_tasks -= len(job.tasks)
        del state.jobs[job_id]
        state.dependants.pop(job_id, None)
        state.readers.pop(job_id, None)
        for other in (*job.after, *job.after_any, *job.spec.producers):
            state.dependants.get(other, {}).pop(job_id, None)
            state.readers.get(other, {}).pop(job_id, None)
        if record.reason:
            state.forgotten[job_id] = Forgotten(job.owner, job.spec.name, record.reason)
    while len(state.forgotten) > _MAX_FORGOTTEN:
        state.forgotten.popitem(last=False)


def _notified(state: Contents, record: records.Notified) -> None:
    state.notices.pop(record.notice, None)
    if (job := state.jobs.get(record.job)) and job.notice == record.notice:
        job.notice_error = record.error
        job.revision += 1


def _restored(state: Contents, record: records.Restored) -> None:
    for job in state.jobs.values():
        used = max((task.last_number for task in job.tasks.values()), default=0)
        job.numbered_after = max(used, job.numbered_after) + record.skip


EFFECTS: Effects = {
    records.Submitted: _submitted,
    records.BecameDue: _became_due,
    records.Fired: _fired,
    records.Updated: _updated,
    records.Cancelled: _cancelled,
    records.Retried: _retried,
    records.GivenUp: _given_up,
    records.Extended: _extended,
    records.Scaled: _scaled,
    records.Pinned: _pinned,
    records.Shared: _shared,
    records.JobsForgotten: _jobs_forgotten,
    records.Notified: _notified,
    records.Restored: _restored,
}

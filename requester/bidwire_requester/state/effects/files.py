"""What the records about a job's results, checkpoints and logs do."""

from bidwire_requester.state import records
from bidwire_requester.state.contents import Contents, Effects
from bidwire_requester.state.entities import (
    Checkpoint,
)
from bidwire_requester.state.job_inputs import accepted_attempt
from bidwire_shared.protocol.transfer import Result, location


def _published(state: Contents, record: records.ResultPublished) -> None:
    job = state.jobs.get(record.job)
    if job and (attempt := job.part(record.index, record.number, record.rank)) and not attempt.result:
        result = Result(job.id, record.index, record.number, rank=record.rank)
        attempt.result = location(job.spec.publish, result)
        job.unfetched += job.is_unfetched(attempt)
        job.revision += 1


def _fetched_or_removed(state: Contents, record: records.ResultsFetched | records.ResultsRemoved) -> None:
    if not (job := state.jobs.get(record.job)):
        return
    # A job that reads them may have come between the decision to remove them and this record.
    is_needed = isinstance(record, records.ResultsRemoved) and state.unfinished_reader(job) is not None
    for attempt in filter(None, (job.part(*which) for which in (*record.attempts, *record.members))):
        if is_needed and job.whole(attempt) is accepted_attempt(job, attempt.index):
            continue
        job.unfetched -= job.is_unfetched(attempt)
        if isinstance(record, records.ResultsFetched):
            attempt.fetched = True
        else:
            attempt.result_removed = record.reason
    for index, save in record.checkpoints:
        if (task := job.tasks.get(index)) and task.checkpoint and task.checkpoint.save == save:
            if isinstance(record, records.ResultsFetched):
                task.checkpoint.fetched = True
            # A `retry` may have come between the decision and this record.
            elif task.state not in ("queued", "running"):
                task.checkpoint.removed = record.reason
    job.revision += 1


def _checkpoint_saved(state: Contents, record: records.CheckpointSaved) -> None:
    job = state.jobs.get(record.job)
    if job and (task := job.tasks.get(record.index)) and task.may_save(record.number, record.save):
        task.checkpoint = Checkpoint(record.number, record.save, record.at, record.size_bytes)
        task.attempts[-1].advanced |= record.advanced
        task.not_saved = ""
        job.revision += 1


def _checkpoint_not_saved(state: Contents, record: records.CheckpointNotSaved) -> None:
    job = state.jobs.get(record.job)
    if job and (task := job.tasks.get(record.index)) and task.last_number == record.number:
        task.not_saved = record.reason
        job.revision += 1


def _logs_removed(state: Contents, record: records.LogsRemoved) -> None:
    if job := state.jobs.get(record.job):
        job.logs_removed = record.reason
        job.revision += 1


EFFECTS: Effects = {
    records.ResultPublished: _published,
    records.ResultsFetched: _fetched_or_removed,
    records.ResultsRemoved: _fetched_or_removed,
    records.CheckpointSaved: _checkpoint_saved,
    records.CheckpointNotSaved: _checkpoint_not_saved,
    records.LogsRemoved: _logs_removed,
}

"""Tells a node which results an input `job:JOB/PATH` stands for, and lets it read only those."""

from collections.abc import Iterable

from bidwire_requester.state import job_inputs
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.protocol.transfer import Accepted, ListAccepted, Result

_PAGE = 5000


def is_input(state: State, running: Iterable[Attempt], result: Result) -> bool:
    """Whether it is an accepted result that one of these attempts names."""
    producer = state.jobs.get(result.job)
    accepted = producer and job_inputs.accepted_attempt(producer, result.index)
    if not producer or not accepted or accepted.number != result.number or result.save:
        return False
    readers = state.readers.get(producer.id, {})
    for attempt in running:
        for item in reader.spec.inputs if (reader := readers.get(attempt.job)) else ():
            if reader and job_inputs.may_read(reader, item, producer):
                path = job_inputs.filled(reader.spec, attempt.index, item.job_path)
                if job_inputs.select(producer.spec, path).task in (None, result.index):
                    return True
    return False


def list_accepted(state: State, request: ListAccepted) -> Accepted:
    """For a node that runs `request.reader`. Raises `ClusterError`."""
    producer = _producer(state, state.jobs[request.reader], request.job)
    index, path = job_inputs.select(producer.spec, request.path)
    indices = range(request.start, producer.count) if index is None else range(index, index + 1)
    numbers, ranks, page = [], {}, _PAGE // producer.spec.nodes
    for each in indices[:page]:
        if not (attempt := job_inputs.accepted_attempt(producer, each)) or not attempt.parts[0].result:
            raise ClusterError(f"job {producer.id} has no result of a task {each}", "not_found")
        try:
            job_inputs.check_kept(producer, attempt)
        except InputError as error:
            raise ClusterError(error.message, error.code) from None
        numbers.append(attempt.number)
        if attempt.members:
            ranks[each] = [member.rank for member in attempt.members if member.result]
    return Accepted(indices.start, numbers, path, index is None, len(indices) > page, ranks)


def _producer(state: State, reader: Job, job_id: str) -> Job:
    if job_id not in reader.spec.producers:
        raise ClusterError(f"job {reader.id} has no such input", "forbidden")
    if not (producer := state.jobs.get(job_id)):
        why = f": {gone.reason}" if (gone := state.forgotten.get(job_id)) else ""
        raise ClusterError(f"job {job_id} is gone, with its results{why}", "expired")
    if not any(job_inputs.may_read(reader, item, producer) for item in reader.spec.inputs):
        message = f"job {job_id} is no longer shared: ask {producer.owner} to run `bidwire share {job_id}`"
        raise ClusterError(message, "forbidden")
    return producer

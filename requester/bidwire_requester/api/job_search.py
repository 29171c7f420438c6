"""Finds jobs by words in their names, owners and commands."""

from itertools import dropwhile, islice

from msgspec.structs import asdict

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.views import listed_job
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Job
from bidwire_shared.model.units import describe_need
from bidwire_shared.protocol import api
from bidwire_shared.protocol.dashboard_views import JobRow, JobRows
from bidwire_shared.protocol.subjects import subject_id

_SEARCHED_WORDS = 32


def find_jobs(state: State, caller: Caller, request: api.FindJobs) -> JobRows:
    """A command that the caller may not read matches nothing, or a search would give it away."""
    words, owner = request.text.lower().split(), request.owner and subject_id(request.owner)
    jobs = iter(reversed(state.jobs.values()))
    if (before := request.before) is not None:
        jobs = dropwhile(lambda job: job.order >= before, jobs)
    if request.since:
        jobs = (job for job in jobs if job.submitted_at >= request.since)
    if owner:
        jobs = (job for job in jobs if job.owner == owner)
    if request.state == "queued":
        jobs = (job for job in jobs if job.counts["queued"])
    elif request.state:
        jobs = (job for job in jobs if job.counts[request.state] and job.state == request.state)

    def matches(job: Job) -> bool:
        text = f"{job.spec.name} {job.owner}"
        if job.readable_by(*caller):
            text += " " + " ".join(job.spec.command[:_SEARCHED_WORDS])
        text = text.lower()
        return all(word in text or job.id.startswith(word) for word in words)

    page = list(islice(filter(matches, jobs) if words else jobs, request.limit + 1))
    rows = [_row(job, caller) for job in page[: request.limit]]
    return JobRows(rows, page[-2].order if len(page) > request.limit else None)


def _row(job: Job, caller: Caller) -> JobRow:
    spec = job.spec
    needs = describe_need(spec.resources)
    return JobRow(
        **asdict(listed_job(job, caller)),
        needs=f"{spec.nodes} nodes, each {needs}" if spec.nodes > 1 else needs,
    )

"""Finding, showing, submitting and changing jobs."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta

from bidwire.client.arguments import checked_client, epoch_seconds
from bidwire.jobfile.changes import UPDATABLE
from bidwire.jobfile.fields import FIELDS, Field, Section, Settings
from bidwire.jobfile.job import job_document, job_from_settings, read_keywords
from bidwire.web.routing import Routes
from bidwire.web.site import Site
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import STDIN
from bidwire_shared.model.job import Index, JobSpec, Rank, TaskState
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import Explanation
from bidwire_shared.protocol.dashboard_views import JobRows
from bidwire_shared.protocol.views import Change, JobStatus, Series, View
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import Amount, Name

routes = Routes()
# The keys of a job file. As in Python, `cpu` and the like may stand outside `resources`.
Fields = dict[str, Any]


class FormField(View):
    """A field of a job. `choices` is empty where it takes any text."""

    key: str
    flag: str
    metavar: str
    help: str
    choices: list[str | bool]
    repeatable: bool
    updatable: bool


class Submitted(View):
    """`id` is None after a `dry_run`. `job` is in job-file form."""

    id: str | None
    job: Fields
    warnings: list[str]


@routes.get("/fields")
async def job_fields(site: Site) -> list[FormField]:
    """The fields that a job can have, with their flags and help."""
    return [
        FormField(
            key,
            "--" + (field.flag or key).replace("_", "-"),
            field.metavar,
            field.help,
            [True, False] if field.shape == {"type": "boolean"} else field.shape.get("enum", []),
            field.repeatable,
            name in UPDATABLE,
        )
        for name, each in FIELDS.items()
        for key, field in (each.fields.items() if isinstance(each, Section) else [(name, each)])
        if isinstance(field, Field)
    ]


@routes.get("/jobs")
async def find_jobs(
    site: Site,
    q: Name = "",
    state: TaskState | None = None,
    owner: Name | None = None,
    since: datetime | None = None,
    before: Amount | None = None,
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50,
) -> JobRows:
    """Jobs, newest first.

    Each word of `q` must be in the name, the owner or the command, or start the id. The `state` queued
    also finds the running jobs of which some task waits.
    """
    after = epoch_seconds("`since`", since) or 0
    return await site.client.find_jobs(api.FindJobs(q, state, checked_client(owner), after, before, limit))


@routes.post("/jobs")
async def submit(site: Site, job: Fields, dry_run: bool = False) -> Submitted:
    """Queue a job that is given in job-file form. `dry_run` only checks it."""
    warnings: list[str] = []
    spec = await in_thread(_new_job, job, warnings.append)
    return await _submitted(site, spec, warnings, dry_run)


@routes.get("/jobs/{job}")
async def status(
    site: Site, job: str, tasks: str | None = None, limit: Annotated[int, Meta(ge=0, le=10_000)] = 100
) -> JobStatus:
    """As `bidwire status`, with the first `limit` of the `tasks`, such as 3,10-20."""
    return await site.client.status(job, tasks=tasks, limit=limit)


@routes.get("/jobs/{job}/document")
async def document(site: Site, job: str) -> Fields:
    """The job in job-file form."""
    return job_document(await site.client.spec(job))


@routes.get("/jobs/{job}/series")
async def series(
    site: Site, job: str, task: Index = 0, attempt: Amount | None = None, rank: Rank = 0
) -> Series:
    """An attempt's measured use and metrics over time."""
    return await site.client.series(job, task, attempt=attempt, rank=rank)


@routes.get("/jobs/{job}/why")
async def why(site: Site, job: str, node: Name | None = None) -> Explanation:
    """As `bidwire why`."""
    return await site.client.why(job, node=node)


@routes.post("/jobs/{job}/cancel")
async def cancel(site: Site, job: str, tasks: str | None = None, force: bool = False) -> Change:
    """Stop a job, or some of its tasks."""
    return await site.client.cancel(job, tasks=tasks, force=force)


@routes.post("/jobs/{job}/retry")
async def retry(site: Site, job: str, tasks: str | None = None, changes: Fields | None = None) -> Change:
    """Queue the failed and cancelled tasks again, after the `changes`."""
    return await site.client.retry(job, tasks=tasks, **_known(changes or {}))


@routes.post("/jobs/{job}/update")
async def update(site: Site, job: str, changes: Fields) -> Submitted:
    """Change a job that has not ended."""
    updated = await site.client.update(job, **_known(changes))
    return Submitted(updated.id, await document(site, updated.id), list(filter(None, [updated.never_fits])))


@routes.post("/jobs/{job}/rerun")
async def rerun(
    site: Site, job: str, tasks: str | None = None, changes: Fields | None = None, dry_run: bool = False
) -> Submitted:
    """Submit a job again, with its stored uploads and the `changes`."""
    warnings: list[str] = []
    settings = await in_thread(_settings, changes or {})
    spec = await site.client._spec_to_rerun(job, settings, tasks, warnings.append, send=not dry_run)
    return await _submitted(site, spec, warnings, dry_run)


def _settings(fields: Fields) -> Settings:
    if fields.get("each_line") == STDIN:
        raise InputError("each_line: the dashboard has no standard input: name a file")
    return read_keywords(fields)


def _known(changes: Fields) -> Fields:
    """A key such as `tasks` must be refused as a field, before it can be taken for an argument."""
    _settings(changes)
    return changes


def _new_job(fields: Fields, warn: Callable[[str], None]) -> JobSpec:
    settings = _settings(fields)
    if not {"command", "image", "module"} & settings.keys():
        raise InputError("command: there is no command to run: give one, or an image or a module")
    return job_from_settings(settings, warn)


async def _submitted(site: Site, spec: JobSpec, warnings: list[str], dry_run: bool) -> Submitted:
    if dry_run:
        return Submitted(None, job_document(spec), warnings)
    job = await site.client.submit(spec)
    return Submitted(job.id, job_document(spec), [*warnings, *filter(None, (job.no_room, job.never_fits))])

"""The client for asyncio programs."""

import os
import warnings
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from msgspec.structs import replace

from bidwire.client.arguments import (
    JobSource,
    Tasks,
    batches,
    checked_client,
    checked_name,
    epoch_seconds,
    job_spec,
    several,
    task_index,
    task_ranges,
    whole_number,
)
from bidwire.client.channel import Channel
from bidwire.client.cluster_calls import ClusterCalls
from bidwire.client.git_state import with_git
from bidwire.client.log_reader import Attempt, LogPiece, LogReader, read_stdout
from bidwire.client.waiting import HOLD_S, OnProgress, status_pages, wait_for
from bidwire.home.discovery import require_cluster
from bidwire.jobfile.changes import UPDATABLE, job_update, read_changes
from bidwire.jobfile.fields import Settings
from bidwire.jobfile.job import read_keywords
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.model.job import ENDED_STATES, MAX_TASKS, TASK_STATES, JobSpec, TaskState
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import (
    BidEvent,
    BidPage,
    Change,
    Explanation,
    JobPage,
    JobStatus,
    JobSummary,
    Receipt,
    TaskView,
)
from bidwire_shared.transport.address import Address
from bidwire_shared.wire import MAX_AMOUNT

PATIENCE_S = 4.0
BID_HISTORY = 200
RESULTS = "results"
CODE = "code"

AnyClient = TypeVar("AnyClient")
Folder = str | os.PathLike[str]


class Cluster(Protocol):
    """One that the program runs itself, such as a `TemporaryCluster`."""

    @property
    def address(self) -> Address: ...


@dataclass(frozen=True)
class Handle(Generic[AnyClient]):
    """A job's handle. `never_fits` says why no known node or pool could ever take it, if so.

    `no_room` says why its results would have to wait on their nodes, if the cluster's store is full.
    """

    client: AnyClient = field(repr=False, compare=False)
    id: str
    never_fits: str | None = field(default=None, compare=False)
    no_room: str | None = field(default=None, compare=False)


class AsyncJob(Handle["AsyncClient"]):
    """The client's calls, with the job filled in."""

    async def status(self, *, tasks: Tasks = None, limit: int | None = None) -> JobStatus:
        return await self.client.status(self, tasks=tasks, limit=limit)

    async def wait(self, timeout: float | None = None, *, tasks: Tasks = None) -> JobStatus:
        return await self.client.wait(self, timeout, tasks=tasks)

    def watch(self, *, tasks: Tasks = None, limit: int | None = None) -> AsyncGenerator[JobStatus, None]:
        return self.client.watch(self, tasks=tasks, limit=limit)

    def logs(
        self,
        *,
        task: int | None = None,
        attempt: Attempt = None,
        follow: bool = False,
        tail: int | None = None,
    ) -> AsyncGenerator[LogPiece, None]:
        return self.client.logs(self, task=task, attempt=attempt, follow=follow, tail=tail)

    async def stdout(self, task: int = 0) -> bytes:
        return await self.client.stdout(self, task)

    async def get(
        self,
        folder: Folder = RESULTS,
        *,
        tasks: Tasks = None,
        attempt: int | None = None,
        force: bool = False,
    ) -> list[Path]:
        return await self.client.get(self, folder, tasks=tasks, attempt=attempt, force=force)

    async def cancel(self, *, tasks: Tasks = None, force: bool = False) -> Change:
        return await self.client.cancel(self, tasks=tasks, force=force)

    async def share(self, *, undo: bool = False) -> JobSummary:
        return await self.client.share(self, undo=undo)

    async def rm(self) -> None:
        await self.client.rm(self)

    async def retry(self, /, *, tasks: Tasks = None, **fields: Any) -> Change:
        return await self.client.retry(self, tasks=tasks, **fields)

    async def update(self, /, **fields: Any) -> None:
        await self.client.update(self, **fields)

    async def rerun(
        self, command: str | Sequence[str] | None = None, /, *, tasks: Tasks = None, **fields: Any
    ) -> "AsyncJob":
        return await self.client.rerun(self, command, tasks=tasks, **fields)

    async def get_code(self, folder: Folder = CODE, *, force: bool = False) -> Path:
        return await self.client.get_code(self, folder, force=force)

    async def scale(self, count: int) -> Change:
        return await self.client.scale(self, count)

    async def why(self, *, node: str | None = None) -> Explanation:
        return await self.client.why(self, node=node)


JobRef = str | Handle[Any] | JobSummary


class AsyncClient(ClusterCalls):
    """Talks to one cluster, found as the CLI finds it.

    A job is named by its handle, summary, id or name, or a unique prefix of its id. A call raises
    `ClusterError` once the cluster has been absent for `patience_s`, or silent for twice that. Calls
    that wait or follow outlast any outage once the cluster has answered, and tell `on_outage` of each.
    Uploads and `get` tell `on_transfer` how much is done, of how much, and the same in words.
    """

    def __init__(
        self,
        url: str | Address | Cluster | None = None,
        *,
        credentials: str | None = None,
        prefix: str | None = None,
        patience_s: float = PATIENCE_S,
        on_outage: Callable[[str], None] = lambda _: None,
        on_transfer: Callable[[int, int, str], None] = lambda *_: None,
    ) -> None:
        if isinstance(url, str | None):
            url = require_cluster(url, credentials, prefix)
        address = url if isinstance(url, Address) else url.address
        self._channel = Channel(address, patience_s, on_outage)
        self._on_transfer = on_transfer

    @property
    def identity(self) -> str:
        """The `owner` of the jobs that this client submits."""
        return self._channel.client_id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def submit(self, job: JobSource | None = None, /, **fields: Any) -> AsyncJob:
        """Queue a job, and return once the cluster has stored it. `fields` are those of a job file."""
        return (await self._submit([job_spec(job, fields)]))[0]

    async def submit_many(self, jobs: Iterable[JobSource]) -> list[AsyncJob]:
        """Queue jobs in order, in as few requests as possible. All are checked before the first is sent."""
        return await self._submit([job_spec(job, {}) for job in several(jobs, "submit")])

    async def upload(self, job: JobSource | None = None, /, **fields: Any) -> JobSpec:
        """Store the job's uploads now, and give a job that `submit` takes without reading them again."""
        return (await self._upload([job_spec(job, fields)]))[0]

    async def _upload(self, specs: list[JobSpec]) -> list[JobSpec]:
        if all(all(spec.upload_hashes) for spec in specs):
            return await with_git(specs, specs)
        from bidwire.client.requirements_upload import upload_requirements
        from bidwire.client.uploads import upload

        sent = await upload_requirements(self._channel, specs, self._on_transfer)
        return await with_git(specs, await upload(self._channel, sent, self._on_transfer))

    async def _submit(self, specs: list[JobSpec]) -> list[AsyncJob]:
        jobs = [api.NewJob(os.urandom(8).hex(), spec) for spec in await self._upload(specs)]
        handles: list[AsyncJob] = []
        for batch in [jobs] if len(jobs) == 1 else batches(jobs):
            try:
                receipts = await self._channel.ask(api.Submit(batch), list[Receipt])
            except BidwireError as error:
                message = error.message
                if error.code == "no_answer":
                    message += f"; see `bidwire status {batch[0].id}` before you submit again"
                if handles:
                    message += f" (the first {len(handles):,} jobs are queued)"
                raise type(error)(message, error.code) from None
            handles += (
                AsyncJob(self, receipt.id, receipt.never_fits, receipt.no_room) for receipt in receipts
            )
        return handles

    async def job(self, job: JobRef) -> AsyncJob:
        """The handle of an existing job. It stays with that job when a newer one takes the name."""
        if isinstance(job, Handle):
            return AsyncJob(self, job.id, job.never_fits, job.no_room)
        summaries = await self._channel.ask(api.Wait([_ref(job)]), list[JobSummary])
        return AsyncJob(self, summaries[0].id)

    async def jobs(
        self,
        *,
        limit: int | None = None,
        states: Iterable[TaskState] = (),
        name: str | None = None,
        owner: str | None = None,
        since: datetime | None = None,
    ) -> list[JobSummary]:
        """Newest first. `name` may have wildcards, as in a shell."""
        name = None if name is None else checked_name("job", name)
        filters = name, checked_client(owner), epoch_seconds("`since`", since) or 0
        wanted = MAX_AMOUNT if limit is None else whole_number("`limit`", limit, 1, MAX_AMOUNT)
        states = tuple(states)
        if not set(states) <= set(TASK_STATES):
            raise InputError(f"`states` must be a list drawn from {', '.join(TASK_STATES)}")
        found: list[JobSummary] = []
        before = None
        while True:
            request = api.ListJobs(min(wanted - len(found), 1000), before, states, *filters)
            page = await self._channel.ask(request, JobPage)
            found += page.jobs
            before = page.next
            if before is None or len(found) >= wanted:
                return found

    async def status(self, job: JobRef, *, tasks: Tasks = None, limit: int | None = None) -> JobStatus:
        """The job with the first `limit` of the chosen tasks. Without either, that is its first 1,000."""
        return await self._status(_ref(job), task_ranges(tasks), limit, patient=False)

    async def _status(self, job: str, ranges: api.TaskRanges, limit: int | None, patient: bool) -> JobStatus:
        if limit is None:
            limit = MAX_TASKS if ranges else api.STATUS_TASKS
        found: list[TaskView] = []
        limit = whole_number("`limit`", limit, 0, MAX_TASKS)
        async for page in status_pages(self._channel, job, ranges, limit, patient):
            found += page.tasks
        return replace(page, tasks=found)

    async def wait(self, job: JobRef, timeout: float | None = None, *, tasks: Tasks = None) -> JobStatus:
        """The status once the job (or the chosen tasks) has ended, failed or not, or `TimeoutError`."""
        ranges = task_ranges(tasks)
        if ranges is None and timeout is None:
            # One request is enough for a job that ends soon.
            request = api.GetStatus(_ref(job), wait_s=HOLD_S)
            status = await self._channel.ask(request, JobStatus, wait_s=HOLD_S, patient=True)
            if status.state in ENDED_STATES:
                return status
            job = status.id
        known = isinstance(job, Handle)
        (summary,) = await wait_for(self._channel, [_ref(job)], known, timeout, ranges, None)
        return await self._status(summary.id, ranges, None, patient=timeout is None)

    async def wait_many(
        self,
        jobs: Iterable[JobRef],
        timeout: float | None = None,
        *,
        tasks: Tasks = None,
        on_progress: OnProgress | None = None,
    ) -> list[JobSummary]:
        """Wait for all, and return their summaries in the same order. These cover only the chosen tasks."""
        jobs = several(jobs, "wait")
        refs, known = [_ref(job) for job in jobs], all(isinstance(job, Handle) for job in jobs)
        return await wait_for(self._channel, refs, known, timeout, task_ranges(tasks), on_progress)

    async def watch(
        self, job: JobRef, *, tasks: Tasks = None, limit: int | None = None
    ) -> AsyncGenerator[JobStatus, None]:
        """The status now, after each change, and each second while nothing runs, until the job ends."""
        ref, ranges = _ref(job), task_ranges(tasks)
        while True:
            status = await self._status(ref, ranges, limit, patient=True)
            yield status
            if status.state in ENDED_STATES:
                return
            # The reason for a wait can change while the job itself does not.
            ref, wait_s = status.id, HOLD_S if status.counts["running"] else 1.0
            request = api.Wait([ref], wait_s, seen=status.revision)
            await self._channel.ask(request, list[JobSummary], wait_s=wait_s, patient=True)

    async def cancel(self, job: JobRef, *, tasks: Tasks = None, force: bool = False) -> Change:
        """Running tasks get their stop signal, and SIGKILL after their `kill_grace`, or now with `force`."""
        return await self._channel.ask(api.Cancel(_ref(job), task_ranges(tasks), bool(force)), Change)

    async def cancel_all(self, *, owner: str | None = None, force: bool = False) -> list[Change]:
        """Cancel all of the caller's unfinished jobs, or of this `owner`."""
        request, changes = api.CancelAll(checked_client(owner), bool(force)), []
        while True:
            changes += (page := await self._channel.ask(request, list[Change]))
            if len(page) < api.MAX_JOBS_PER_REQUEST:
                return changes

    async def share(self, job: JobRef, *, undo: bool = False) -> JobSummary:
        """Let every client read the job's command, logs and files, though not the values in its `env`."""
        return await self._channel.ask(api.Share(_ref(job), not undo), JobSummary)

    async def retry(self, /, job: JobRef, *, tasks: Tasks = None, **fields: Any) -> Change:
        """Queue the failed and cancelled tasks again, after changing the `fields` as `update` does."""
        ref, update = await self._job_update(job, fields)
        return await self._channel.ask(
            api.Retry(ref, os.urandom(8).hex(), task_ranges(tasks), update), Change
        )

    async def update(self, job: JobRef, **fields: Any) -> AsyncJob:
        """Change these job-file fields of a job that has not ended. Its running tasks get a new timeout."""
        if not fields:
            raise InputError(f"there is nothing to change: give one of {', '.join(UPDATABLE)}")
        receipt = await self._channel.ask(api.Update(*await self._job_update(job, fields)), Receipt)
        return AsyncJob(self, receipt.id, receipt.never_fits)

    async def _job_update(self, job: JobRef, fields: dict[str, Any]) -> tuple[str, JobUpdate]:
        if not (settings := read_changes(fields)):
            return _ref(job), JobUpdate()
        status = await self.status(job, limit=0)
        return status.id, job_update(status.spec, settings)

    async def rerun(
        self,
        job: JobRef,
        command: str | Sequence[str] | None = None,
        /,
        *,
        tasks: Tasks = None,
        **fields: Any,
    ) -> AsyncJob:
        """Submit the job again, with its stored uploads and these job-file fields changed.

        `env`, `matrix` and `resources` change by name, and inputs by target. `tasks` picks some of a sweep.
        """
        changes = read_keywords(fields if command is None else {"command": command} | fields)
        return await self.submit(await self._spec_to_rerun(job, changes, tasks, warnings.warn))

    async def _spec_to_rerun(
        self, job: JobRef, changes: Settings, tasks: Tasks, warn: Callable[[str], None], send: bool = True
    ) -> JobSpec:
        from bidwire.client.rerun import spec_to_rerun

        on_transfer = self._on_transfer if send else None
        return await spec_to_rerun(self._channel, _ref(job), changes, task_ranges(tasks), warn, on_transfer)

    async def get_code(self, job: JobRef, folder: Folder = CODE, *, force: bool = False) -> Path:
        """Write the job's uploads to `folder`, as they lay in each task's. Only `force` overwrites."""
        from bidwire.client.stored_code import get_code

        await get_code(self._channel, await self.status(job, limit=0), Path(folder), force)
        return Path(folder)

    async def spec(self, job: JobRef) -> JobSpec:
        """The job as it is stored, with its sweep's values. `submit` takes it."""
        return await self._channel.ask(api.GetSpec(_ref(job)), JobSpec)

    async def scale(self, job: JobRef, count: int) -> Change:
        """Set how many tasks a service keeps running. Those that stay are not disturbed."""
        request = api.Scale(_ref(job), whole_number("a service's count", count, 0, MAX_TASKS))
        return await self._channel.ask(request, Change)

    async def logs(
        self,
        job: JobRef,
        *,
        task: int | None = None,
        attempt: Attempt = None,
        follow: bool = False,
        tail: int | None = None,
    ) -> AsyncGenerator[LogPiece, None]:
        """What has been printed so far, and with `follow` the rest as it comes.

        `attempt` keeps one attempt of each task: a number, or "accepted", which comes when the task ends.
        `tail` starts at the last so many lines of each task's stdout, and of its stderr.
        """
        task = None if task is None else task_index(task)
        if attempt not in (None, "accepted") and not (isinstance(attempt, int) and attempt >= 1):
            raise InputError(f'`attempt` must be a number from 1, "accepted" or None, not {attempt!r}')
        tail = None if tail is None else whole_number("`tail`", tail, 0, MAX_AMOUNT)
        reader = LogReader(self._channel, (await self.job(job)).id, task, attempt, follow)
        async for piece in reader.pieces(tail):
            yield piece

    async def stdout(self, job: JobRef, task: int = 0) -> bytes:
        """The stdout of the task's accepted attempt, else of its latest. `ClusterError` if a part is gone."""
        return await read_stdout(self._channel, await self.status(job, tasks=task))

    async def get(
        self,
        job: JobRef,
        folder: Folder = RESULTS,
        *,
        tasks: Tasks = None,
        attempt: int | None = None,
        force: bool = False,
    ) -> list[Path]:
        """Write each task's outputs to `folder/INDEX/`, and list those. Only `force` overwrites.

        They are those of this `attempt`, else of the accepted one, else the newest that there are.
        """
        from bidwire.client.results import Fetcher

        attempt = None if attempt is None else whole_number("`attempt`", attempt, 1, MAX_AMOUNT)
        pages = status_pages(self._channel, _ref(job), task_ranges(tasks), MAX_TASKS, patient=False)
        return await Fetcher(self._channel, Path(folder), force, self._on_transfer).fetch(pages, attempt)

    async def rm(self, *jobs: JobRef) -> list[JobSummary]:
        """Delete ended jobs for good, with their logs and files. One unknown name deletes nothing."""
        found: dict[str, JobSummary] = {}
        for names in batches([_ref(job) for job in jobs]):
            found |= {job.id: job for job in await self._channel.ask(api.Wait(names), list[JobSummary])}
        for ids in batches(list(found)):
            await self._channel.ask(api.Remove(ids), type(None))
        return list(found.values())

    async def why(self, job: JobRef, *, node: str | None = None) -> Explanation:
        node = None if node is None else checked_name("node", node)
        return await self._channel.ask(api.Why(_ref(job), node), Explanation)

    async def bids(
        self,
        *,
        job: JobRef | None = None,
        node: str | None = None,
        last: int = BID_HISTORY,
        follow: bool = False,
    ) -> AsyncGenerator[BidEvent, None]:
        """The `last` matching events of the bid stream, and with `follow` all later ones."""
        request = api.ReadBids(
            job=None if job is None else (await self.job(job)).id,
            node=None if node is None else checked_name("node", node),
            last=whole_number("`last`", last, 0, 100_000),
        )
        while True:
            page = await self._channel.ask(request, BidPage, wait_s=request.wait_s, patient=follow)
            for event in page.events:
                yield event
            if not follow:
                return
            request = replace(request, cursor=page.cursor, wait_s=HOLD_S)


def _ref(job: JobRef) -> str:
    return job.id if isinstance(job, Handle | JobSummary) else checked_name("job", job)

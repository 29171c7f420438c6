"""The client for asyncio programs."""

import contextlib
import itertools
import os
import warnings
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from msgspec.structs import replace

from bidwire.client.arguments import (
    JobSource,
    Tasks,
    batches,
    checked_client,
    job_spec,
    several,
    task_ranges,
    whole_number,
)
from bidwire.client.buying import BuyingCalls
from bidwire.client.channel import Channel
from bidwire.client.cluster_calls import ClusterCalls
from bidwire.client.forwarding import AsyncForward
from bidwire.client.git_state import with_git
from bidwire.client.job_handle import Handle, JobRef, name_of
from bidwire.client.log_reader import Attempt, LogPiece
from bidwire.client.stream_calls import StreamCalls
from bidwire.client.streams import AsyncStream
from bidwire.client.waiting import status_pages
from bidwire.home.discovery import require_cluster
from bidwire.jobfile.changes import UPDATABLE, job_update, read_changes
from bidwire.jobfile.fields import Settings
from bidwire.jobfile.job import job_from_settings, read_keywords
from bidwire.jobfile.terminals import as_shell
from bidwire.slurm.detect import script_job
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.model.job import MAX_TASKS, JobSpec
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import Explanation
from bidwire_shared.protocol.views import Change, JobStatus, JobSummary, Receipt, Series
from bidwire_shared.transport.address import Address
from bidwire_shared.wire import MAX_AMOUNT

if TYPE_CHECKING:
    from bidwire.slurm.script_job import ScriptJob

PATIENCE_S = 4.0
RESULTS = "results"
CODE = "code"

Folder = str | os.PathLike[str]


def _script_in(job: JobSource | None, fields: dict[str, Any]) -> "ScriptJob | None":
    """A Slurm script is given as a path, or as the first of a command's words."""
    if isinstance(job, dict):
        return _script_in(None, job | fields)
    words = [job] if isinstance(job, os.PathLike) else fields.get("command", job)
    if not (isinstance(words, list | tuple) and words and isinstance(words[0], str | os.PathLike)):
        return None
    return script_job([str(word) for word in words], lambda: read_keywords(fields), warnings.warn)


class Cluster(Protocol):
    """One that the program runs itself, such as a `TemporaryCluster`."""

    @property
    def address(self) -> Address: ...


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
        rank: int | None = None,
    ) -> AsyncGenerator[LogPiece, None]:
        return self.client.logs(self, task=task, attempt=attempt, follow=follow, tail=tail, rank=rank)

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

    async def rm(self, *, force: bool = False) -> None:
        await self.client.rm(self, force=force)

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

    async def series(self, task: int = 0, *, attempt: int | None = None, rank: int = 0) -> Series:
        return await self.client.series(self, task, attempt=attempt, rank=rank)

    async def why(self, *, node: str | None = None) -> Explanation:
        return await self.client.why(self, node=node)

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        task: int | None = None,
        rank: int = 0,
        stdin: bool = False,
        tty: bool = False,
    ) -> AsyncStream:
        return await self.client.exec(self, command, task=task, rank=rank, stdin=stdin, tty=tty)

    async def attach(self) -> AsyncStream:
        return await self.client.attach(self)

    async def connect(self, port: int, *, task: int | None = None, rank: int = 0) -> AsyncStream:
        return await self.client.connect(self, port, task=task, rank=rank)

    async def forward(
        self, remote: int, local: int = 0, *, task: int | None = None, rank: int = 0
    ) -> AsyncForward:
        return await self.client.forward(self, remote, local, task=task, rank=rank)

    async def cp(self, path: str, dest: Folder = ".", *, task: int | None = None, rank: int = 0) -> Path:
        return await self.client.cp(self, path, dest, task=task, rank=rank)


class AsyncClient(StreamCalls, ClusterCalls, BuyingCalls):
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
        self._streams = set()

    @property
    def identity(self) -> str:
        """The `owner` of the jobs that this client submits."""
        return self._channel.client_id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        try:
            while self._streams:
                await self._streams.pop().close()
        finally:
            await self._channel.close()

    async def submit(self, job: JobSource | None = None, /, **fields: Any) -> AsyncJob:
        """Queue a job, and return once the cluster has stored it. `fields` are those of a job file."""
        if script := _script_in(job, fields):
            return await self._submit_script(script)
        return (await self._submit([job_spec(job, fields)]))[0]

    async def shell(self, **fields: Any) -> AsyncJob:
        """Queue a shell as `bidwire shell` does, with these job-file fields. Then `attach` to it."""
        return await self.submit(job_from_settings(as_shell(read_keywords(fields))))

    async def submit_many(self, jobs: Iterable[JobSource]) -> list[AsyncJob]:
        """Queue jobs in order, in as few requests as possible. All are checked before the first is sent."""
        checked = [_script_in(job, {}) or job_spec(job, {}) for job in several(jobs, "submit")]
        handles: list[AsyncJob] = []
        for is_plain, run in itertools.groupby(checked, lambda job: isinstance(job, JobSpec)):
            if is_plain:
                handles += await self._submit([job for job in run if isinstance(job, JobSpec)])
            else:
                handles += [await self._submit_script(job) for job in run if not isinstance(job, JobSpec)]
        return handles

    async def upload(self, job: JobSource | None = None, /, **fields: Any) -> JobSpec:
        """Store the job's uploads now, and give a job that `submit` takes without reading them again."""
        if script := _script_in(job, fields):
            return await self._upload_script(script)
        return (await self._upload([job_spec(job, fields)]))[0]

    async def _upload(self, specs: list[JobSpec]) -> list[JobSpec]:
        if all(all(spec.upload_hashes) for spec in specs):
            return await with_git(specs, specs)
        from bidwire.client.requirements_upload import upload_requirements
        from bidwire.client.uploads import upload

        sent = await upload_requirements(self._channel, specs, self._on_transfer)
        return await with_git(specs, await upload(self._channel, sent, self._on_transfer))

    async def _submit(self, specs: list[JobSpec], chosen_id: str = "") -> list[AsyncJob]:
        jobs = [api.NewJob(chosen_id or os.urandom(8).hex(), spec) for spec in await self._upload(specs)]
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

    async def _upload_script(self, script: "ScriptJob | JobSpec") -> JobSpec:
        """The runtime comes last, so that the job's commit is that of the user's own code."""
        from bidwire.client.slurm_scripts import script_spec
        from bidwire.client.uploads import upload
        from bidwire.slurm.bundle import runtime_input

        [spec] = await self._upload(
            [script if isinstance(script, JobSpec) else await script_spec(self, script)]
        )
        [runtime] = await upload(self._channel, [JobSpec(inputs=(runtime_input(),))], self._on_transfer)
        return replace(spec, inputs=spec.inputs + runtime.inputs)

    async def _submit_script(self, script: "ScriptJob | JobSpec") -> AsyncJob:
        """Two clients that follow the same job choose the same number, and the cluster takes only one."""
        from bidwire.client.slurm_numbers import next_number
        from bidwire.client.slurm_scripts import in_turn, is_singleton
        from bidwire.slurm.runtime.numbers import id_of

        # A singleton waits only for the jobs that it sees, and an array's numbers must be clear of theirs.
        async with in_turn("singleton") if is_singleton(script) else contextlib.nullcontext():
            spec, number = await self._upload_script(script), 0
            async with in_turn("number"):
                while True:
                    number = await next_number(self, spec.count, number)
                    try:
                        return (await self._submit([spec], id_of(number)))[0]
                    except InputError as error:
                        if error.code != "conflict":
                            raise

    async def job(self, job: JobRef) -> AsyncJob:
        """The handle of an existing job. It stays with that job when a newer one takes the name."""
        if isinstance(job, Handle):
            return AsyncJob(self, job.id, job.never_fits, job.no_room)
        return AsyncJob(self, await self._id(job))

    async def cancel(self, job: JobRef, *, tasks: Tasks = None, force: bool = False) -> Change:
        """Running tasks get their stop signal, and SIGKILL after their `kill_grace`, or now with `force`."""
        return await self._channel.ask(api.Cancel(name_of(job), task_ranges(tasks), bool(force)), Change)

    async def cancel_many(
        self, jobs: Iterable[JobRef], *, tasks: Tasks = None, force: bool = False
    ) -> list[Change]:
        """Cancel each of them once, in as few requests as possible. One unknown name cancels nothing."""
        ranges, changes = task_ranges(tasks), []
        for ids in batches(await self._find(several(jobs, "cancel"))):
            changes += await self._channel.ask(api.CancelMany(ids, ranges, bool(force)), list[Change])
        return changes

    async def cancel_all(self, *, owner: str | None = None, force: bool = False) -> list[Change]:
        """Cancel all of the caller's unfinished jobs, or of this `owner`."""
        request, changes = api.CancelAll(checked_client(owner), bool(force)), []
        while True:
            changes += (page := await self._channel.ask(request, list[Change]))
            if len(page) < api.MAX_JOBS_PER_REQUEST:
                return changes

    async def share(self, job: JobRef, *, undo: bool = False) -> JobSummary:
        """Let every client read the job's command, logs and files, though not the values in its `env`."""
        return await self._channel.ask(api.Share(name_of(job), not undo), JobSummary)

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
            return name_of(job), JobUpdate()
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
        return await spec_to_rerun(
            self._channel, name_of(job), changes, task_ranges(tasks), warn, on_transfer
        )

    async def get_code(self, job: JobRef, folder: Folder = CODE, *, force: bool = False) -> Path:
        """Write the job's uploads to `folder`, as they lay in each task's. Only `force` overwrites."""
        from bidwire.client.stored_code import get_code

        await get_code(self._channel, await self.status(job, limit=0), Path(folder), force)
        return Path(folder)

    async def scale(self, job: JobRef, count: int) -> Change:
        """Set how many tasks a service keeps running. Those that stay are not disturbed."""
        request = api.Scale(name_of(job), whole_number("a service's count", count, 0, MAX_TASKS))
        return await self._channel.ask(request, Change)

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
        pages = status_pages(self._channel, name_of(job), task_ranges(tasks), MAX_TASKS, patient=False)
        return await Fetcher(self._channel, Path(folder), force, self._on_transfer).fetch(pages, attempt)

    async def rm(self, *jobs: JobRef, force: bool = False) -> list[JobSummary]:
        """Delete ended jobs for good, with their logs and files. One unknown name deletes nothing.

        It takes `force` to delete a result or a checkpoint that its owner has not fetched.
        """
        found = await self._find(jobs)
        for ids in batches(found):
            await self._channel.ask(api.Remove(ids, bool(force)), type(None))
        return list(found.values())

    async def _find(self, jobs: Iterable[JobRef]) -> dict[str, JobSummary]:
        """By id."""
        found: dict[str, JobSummary] = {}
        for names in batches([name_of(job) for job in jobs]):
            found |= {job.id: job for job in await self._channel.ask(api.Wait(names), list[JobSummary])}
        return found

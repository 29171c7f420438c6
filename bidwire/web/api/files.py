"""A task's outputs and checkpoint: their list, one file, or all as a zip."""

import io
import stat
import time
import zipfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from itertools import islice
from typing import Any

from bidwire.web.api.logs import Number
from bidwire.web.routing import Download, Routes
from bidwire.web.site import Site
from bidwire.web.stored_folders import StoredFolder
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Index, Rank
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.protocol.views import JobStatus, View

routes = Routes()
_MAX_LISTED = 1000


class StoredFile(View):
    path: str
    size_bytes: int


class FileList(View):
    """`files` has the first thousand of `count`."""

    files: list[StoredFile]
    count: int
    size_bytes: int


@routes.get("/jobs/{job}/files")
async def list_files(
    site: Site,
    job: str,
    task: Index = 0,
    attempt: Number | None = None,
    rank: Rank = 0,
    checkpoint: bool = False,
) -> FileList:
    """The outputs of the `attempt`, else of the accepted or the newest one; or the task's `checkpoint`."""
    status = await site.client.status(job, tasks=task)
    async with _folder(site, status, attempt, rank, checkpoint) as folder:
        listed = [StoredFile(*each) for each in islice(folder.sizes.items(), _MAX_LISTED)]
        return FileList(listed, len(folder.sizes), sum(folder.sizes.values()))


@routes.get("/jobs/{job}/files/download")
async def download_files(
    site: Site,
    job: str,
    task: Index = 0,
    attempt: Number | None = None,
    rank: Rank = 0,
    checkpoint: bool = False,
    path: str | None = None,
) -> Download:
    """The file at `path`, or without one all of them as a zip. They do not count as fetched."""
    status = await site.client.status(job, tasks=task)
    async with _folder(site, status, attempt, rank, checkpoint) as folder:
        if path is not None and path not in folder.sizes:
            raise InputError(f"task {task} has no file {quoted(path, 200)}", "not_found")

    async def blocks() -> AsyncIterator[bytes]:
        async with _folder(site, status, attempt, rank, checkpoint) as folder:
            async for block in _zipped(folder) if path is None else folder.read(path):
                yield block

    if path is None:
        return Download(f"{status.name or status.id}-{task}{'-checkpoint' * checkpoint}.zip", blocks())
    return Download(path.rpartition("/")[2], blocks(), folder.sizes[path])


def _folder(
    site: Site, job: JobStatus, number: int | None, rank: int, checkpoint: bool
) -> AbstractAsyncContextManager[StoredFolder]:
    if not job.readable:
        raise InputError(
            f"job {job.id} belongs to {job.owner}: ask them to run `bidwire share {job.id}`", "forbidden"
        )
    (task,), save = job.tasks, job.tasks[0].checkpoint if checkpoint else None
    if checkpoint:
        # A service's attempt may have been forgotten since it saved.
        attempts = [each for each in task.attempts if save and each.number <= save.attempt]
    else:
        wanted = number or task.accepted
        # An unverified result is given only to one who names its attempt.
        newest = not wanted and not job.spec.verify
        attempts = [each for each in task.attempts if each.has_result and (newest or each.number == wanted)]
    if not attempts or rank >= len(attempts[-1].parts):
        what = "checkpoint" if checkpoint else "such outputs"
        raise InputError(f"task {task.index} of job {job.id} has no {what}", "not_found")
    result = Result(
        job.id, task.index, save.attempt if save else attempts[-1].number, save.save if save else 0, rank
    )
    return site.folders.open(job, result, attempts[-1].parts[rank].node)


class _Pipe(io.RawIOBase):
    """Since it cannot seek, `zipfile` writes to it in one pass."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: Any) -> int:
        self._written += data
        return memoryview(data).nbytes

    def take(self) -> bytes:
        taken, self._written = bytes(self._written), bytearray()
        return taken


async def _zipped(folder: StoredFolder) -> AsyncIterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name in folder.sizes:
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.external_attr = (stat.S_IFREG | (0o755 if name in folder.programs else 0o644)) << 16
            with archive.open(entry, "w", force_zip64=True) as member:
                async for block in folder.read(name):
                    member.write(block)
                    yield pipe.take()
    yield pipe.take()

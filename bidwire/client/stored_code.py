"""Fetches what a job uploaded, and checks that the cluster still has it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from bidwire.client.channel import Channel
from bidwire.client.result_folder import is_taken
from bidwire.client.uploads import transfer_link
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.archive import Place
from bidwire_shared.files.folder_transfer import receive_folder
from bidwire_shared.model.file_check import parts_of
from bidwire_shared.model.job import Input
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.transfer import Upload
from bidwire_shared.protocol.views import JobStatus
from bidwire_shared.runtime.threads import in_thread


async def get_code(channel: Channel, job: JobStatus, folder: Path, force: bool) -> None:
    """Write the uploads as they lie in a task's folder. Nothing is in `folder` until all have come."""
    if not job.readable:
        raise InputError(
            f"job {job.id} belongs to {job.owner}: ask them to run `bidwire share {job.id}`", "forbidden"
        )
    if not (uploads := [item for item in job.spec.inputs if item.storage == "upload"]):
        commit = f"; it came from the commit {job.spec.git.commit}" if job.spec.git else ""
        raise InputError(f"job {job.id} has no code stored, since it had no --upload{commit}", "no_uploads")
    if not force and is_taken(folder):
        raise InputError(
            f"{quoted(str(folder), 200)} exists already: overwrite with --force, or choose another folder",
            "exists",
        )
    real = folder.resolve()
    draft = real.parent / f".{real.name}.partial-{os.urandom(4).hex()}"
    try:
        draft.mkdir(parents=True)
        await receive_uploads(channel, job.id, uploads, draft)
        await in_thread(safe_paths.move_tree, real.parent, draft.name, real.name)
    except OSError as error:
        raise ClusterError(f"cannot write the code: {safe_paths.describe(error)}", "system") from None
    finally:
        safe_paths.remove_tree(draft)


async def receive_uploads(channel: Channel, job: str, uploads: Sequence[Input], folder: Path) -> None:
    """Each at its target. One that fills the folder itself comes first, and the others on top."""
    async with contextlib.aclosing(transfer_link(channel)) as link:
        for item in sorted(uploads, key=lambda item: bool(parts_of(item.target))):
            name = file_name = safe_paths.plain_name(item.target)
            if not name or item.target.endswith("/"):
                file_name = safe_paths.joined(name, safe_paths.plain_name(item.source.rpartition("/")[2]))
            with _naming(job, item, ""):
                await receive_folder(link, Upload(job, item.sha256), Place(folder, name, file_name))


async def check_stored(channel: Channel, job: str, uploads: Sequence[Input]) -> None:
    async with contextlib.aclosing(transfer_link(channel)) as link:
        for item in uploads:
            with _naming(
                job, item, f": give it again with {'--upload' if item.target else '--requirements'}"
            ):
                await link.check_stored(Upload(job, item.sha256))


@contextlib.contextmanager
def _naming(job: str, item: Input, fix: str) -> Iterator[None]:
    try:
        yield
    except ClusterError as error:
        if error.code != "expired":
            raise
        what = quoted(item.source.removeprefix("upload:"), 200)
        raise ClusterError(
            f"the cluster no longer has job {job}'s upload of {what}, since an ended job's may go for room"
            f" or by keep_files_for{fix}",
            "expired",
        ) from None

"""Writes the outputs of `run`'s job to the caller's folder, since a temporary cluster's store will go."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from bidwire.cli.display.output import say
from bidwire.cli.display.progress import progress_bar
from bidwire.client.async_client import RESULTS, AsyncClient, AsyncJob
from bidwire.local.temporary.results import save_job
from bidwire_shared.errors import BidwireError
from bidwire_shared.transport.address import Address

# Each look lists all of the job's tasks, so a larger job gets a longer pause.
_TASKS_PER_PAUSE_S = 1000


@contextlib.asynccontextmanager
async def saving_outputs(job: AsyncJob, address: Address) -> AsyncIterator[None]:
    """Each task's are written once it has ended, which makes room in the store, and the rest on leaving."""
    folder = Path(RESULTS, job.id)
    saving = asyncio.create_task(_save_as_tasks_end(job, address, folder))
    try:
        yield
    finally:
        saving.cancel()
        await asyncio.wait([saving])
        with progress_bar:
            try:
                await save_job(job.client, job.id, folder)
            except (BidwireError, OSError) as error:
                say(f"cannot write the outputs here: {error}")
                _say_where(folder)
                folder = Path(tempfile.mkdtemp(prefix=f"bidwire-results-{job.id}-"))
                await save_job(job.client, job.id, folder)
        _say_where(folder)


async def _save_as_tasks_end(job: AsyncJob, address: Address, folder: Path) -> None:
    pause_s = 1 + sum((await job.status(limit=0)).counts.values()) / _TASKS_PER_PAUSE_S
    await asyncio.sleep(pause_s)
    async with AsyncClient(address) as without_bar:
        while True:
            with contextlib.suppress(BidwireError, OSError):  # The last try reports it.
                await save_job(without_bar, job.id, folder, only_ended=True)
            await asyncio.sleep(pause_s)


def _say_where(folder: Path) -> None:
    if any(folder.glob("*")):
        earlier = ", and earlier attempts' in attempt-N/" if any(folder.glob("attempt-*")) else ""
        say(f"the outputs are in {folder}/, with a folder for each task{earlier}")

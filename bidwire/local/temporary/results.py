"""Takes the results out of a temporary cluster's store, which goes with the cluster."""

import logging
import tempfile
from collections import defaultdict
from pathlib import Path

from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import BidwireError
from bidwire_shared.model.job import ENDED_STATES, MAX_TASKS
from bidwire_shared.protocol.api import MAX_RANGES
from bidwire_shared.protocol.views import TaskView
from bidwire_shared.transport.address import Address


async def save_job(client: AsyncClient, job: str, folder: Path, only_ended: bool = False) -> None:
    """Write what was not fetched to `folder/INDEX/`.

    An earlier attempt may have got further than the last, so where a task did not succeed those go to
    `folder/attempt-N/INDEX/`.
    """
    status = await client.status(job, limit=MAX_TASKS)
    wanted: dict[tuple[Path, int | None], list[int]] = defaultdict(list)
    for task in status.tasks:
        if task.state in ENDED_STATES or not only_ended:
            save = task.checkpoint if status.spec.publisher == "cluster" else None
            # It comes with the main result, whichever attempt saved it.
            if with_save := bool(save and not (save.fetched or save.removed)):
                wanted[folder, None].append(task.index)
            for number, is_main in _unfetched(task, verified=status.spec.verify is not None):
                if not (is_main and with_save):
                    wanted[folder if is_main else folder / f"attempt-{number}", number].append(task.index)
    for (where, attempt), tasks in wanted.items():
        for at in range(0, len(tasks), MAX_RANGES):
            await client.get(job, where, tasks=tasks[at : at + MAX_RANGES], attempt=attempt, force=True)


def _unfetched(task: TaskView, verified: bool) -> list[tuple[int, bool]]:
    """Attempts' numbers, and for each whether it is the one that a plain `get` gives."""
    stored = {
        attempt.number: parts
        for attempt in task.attempts
        if (parts := [part for part in attempt.parts if (part.result or "").startswith("cluster:")])
    }
    main = task.accepted if verified or task.accepted in stored else max(stored, default=None)
    return [
        (number, number == main)
        for number, parts in stored.items()
        if not all(part.fetched or part.result_removed for part in parts)
        and (number == main or task.state != "succeeded")
    ]


async def save_all(address: Address) -> None:
    """Write every job's unfetched results to a new folder in TMPDIR, which a warning names."""
    log = logging.getLogger("bidwire")
    folder = Path(tempfile.mkdtemp(prefix="bidwire-results-"))
    try:
        async with AsyncClient(address) as client:
            if any(owner.unfetched_bytes for owner in (await client.storage()).owners):
                for job in await client.jobs():
                    await save_job(client, job.id, folder / job.id)
    except (BidwireError, OSError) as error:
        log.warning("bidwire: cannot save the results that were not fetched: %s", error)
    if any(folder.iterdir()):
        log.warning("bidwire: the results that were not fetched are now in %s", folder)
    else:
        folder.rmdir()

"""Asks how jobs stand: for one job's tasks by the page, and for any number of jobs until they have ended."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from bidwire.client.arguments import batches
from bidwire.client.channel import Channel
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENDED_STATES
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import JobStatus, JobSummary

# How long the requester may hold a request. A dead requester is noticed only after that.
HOLD_S = 5.0
_PROGRESS_S = 0.25
_PAGE = 10_000

OnProgress = Callable[[list[JobSummary]], None]


async def status_pages(
    channel: Channel, job: str, ranges: api.TaskRanges, limit: int, patient: bool
) -> AsyncGenerator[JobStatus, None]:
    while True:
        page = await channel.ask(api.GetStatus(job, ranges, min(limit, _PAGE)), JobStatus, patient=patient)
        yield page
        limit -= len(page.tasks)
        if len(page.tasks) < _PAGE or not limit:
            return
        job, done = page.id, page.tasks[-1].index + 1
        chosen = ranges or ((0, sum(page.counts.values())),)
        if not (ranges := tuple((max(start, done), stop) for start, stop in chosen if stop > done)):
            return


async def wait_for(
    channel: Channel,
    jobs: list[str],
    known: bool,
    timeout: float | None,
    ranges: api.TaskRanges,
    on_progress: OnProgress | None,
) -> list[JobSummary]:
    """`known` says that all `jobs` are ids that the cluster gave, so that none has to be looked up first."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"`timeout` must be a number of seconds, 0 or more, not {timeout!r}")
    started = asyncio.get_running_loop().time()
    refs = list(jobs)
    latest: dict[str, JobSummary] = {}

    def unfinished() -> list[str]:
        return [ref for ref in refs if ref not in latest or latest[ref].state not in ENDED_STATES]

    async def look(wait_s: float) -> None:
        """Renew every unfinished job's summary. A name is asked for once, and its id from then on."""
        for batch in batches(dict.fromkeys(unfinished())):
            request = api.Wait(batch, wait_s, ranges)
            answer = await channel.ask(request, list[JobSummary], wait_s=wait_s, patient=True)
            latest.update(zip(batch, answer, strict=True))
        refs[:] = (latest.setdefault(latest[ref].id, latest[ref]).id for ref in refs)
        if on_progress:
            on_progress([latest[ref] for ref in refs])

    try:
        if timeout is not None or on_progress or not known:
            # Even a timeout of 0 gets one look, and a cluster that never answered is not a timeout.
            async with asyncio.timeout(max(timeout, 2) if channel.attached and timeout is not None else None):
                await look(0)
        async with asyncio.timeout_at(None if timeout is None else started + timeout):
            while unfinished():
                await look(_PROGRESS_S if on_progress else HOLD_S)
    except TimeoutError:
        left = unfinished()
        which = f"job {left[0]} has" if len(left) == 1 else f"{len(left):,} jobs have"
        raise TimeoutError(f"{which} not ended after {timeout:g}s; nothing was cancelled") from None
    return [latest[ref] for ref in refs]

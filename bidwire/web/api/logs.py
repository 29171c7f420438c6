"""A task's output: its end, what follows that, and the whole as a file."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta

from bidwire.client.channel import Channel
from bidwire.client.log_reader import describe_gap
from bidwire.client.log_tail import Stream
from bidwire.web.routing import Download, Routes
from bidwire.web.site import Site
from bidwire_shared.model.job import Index, Rank
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.protocol.views import LogPage
from bidwire_shared.wire import Amount

routes = Routes()
Number = Annotated[int, Meta(ge=1, le=2**31)]
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
# An answer ends with `more` once it has this many times `last_bytes`.
_MOST_BEHIND = 4


@routes.get("/jobs/{job}/logs")
async def logs(
    site: Site,
    job: str,
    task: Index = 0,
    attempt: Number | None = None,
    rank: Rank = 0,
    cursor: Amount | None = None,
    last_bytes: Annotated[int, Meta(ge=1, le=2**24)] = 2**16,
) -> LogPage:
    """About the `last_bytes` of each of an attempt's streams, or else what follows an answer's `cursor`.

    Without an `attempt` it is the task's latest. A chunk's `data` is in base64.
    """
    channel, status = site.client.channel, await site.client.status(job, tasks=task)
    attempts = status.tasks[0].attempts
    number = attempt or (attempts[-1].number if attempts else 1)
    if cursor is None:
        streams = [api.LogStream(task, number, stream, rank) for stream in _STREAMS]
        starts = [await channel.ask(api.SeekLogs(status.id, each, last_bytes), int) for each in streams]
        # Or else the task's whole output is just what is wanted.
        if any(starts) or len(attempts) > 1 or status.spec.nodes > 1:
            until = await channel.ask(api.SeekLogs(status.id), int)
            found = await _ends(channel, status.id, api.LogEnds(task, number, rank, *starts), until)
            return LogPage(found, until, False, False, status.logs_removed)
    # A page may hold little of this task: it ends after so many messages, its neighbours' too.
    chunks, page, room = [], LogPage([], cursor or 0, True, False), _MOST_BEHIND * last_bytes
    while page.more and room > 0:
        page = await channel.ask(api.ReadLogs(status.id, task, page.cursor), LogPage)
        chunks += [chunk for chunk in page.chunks if (chunk.number, chunk.rank) == (number, rank)]
        room -= sum(len(chunk.data) for chunk in page.chunks)
    return LogPage(chunks, page.cursor, page.more, page.ended, page.removed)


async def _ends(channel: Channel, job: str, ends: api.LogEnds, until: int) -> list[LogChunk]:
    chunks, page = [], LogPage([], 0, True, False)
    while page.more:
        page = await channel.ask(api.ReadLogPart(job, ends, page.cursor, until), LogPage)
        chunks += page.chunks
    return chunks


@routes.get("/jobs/{job}/logs/download")
async def download_logs(
    site: Site, job: str, task: Index = 0, attempt: Number | None = None, rank: Rank | None = None
) -> Download:
    """All that a task has printed so far, on both streams."""
    status = await site.client.status(job, tasks=task)
    # So that one who may not read it gets an error, and no empty file.
    await site.client.channel.ask(api.SeekLogs(status.id), int)

    async def blocks() -> AsyncIterator[bytes]:
        async for piece in site.client.logs(status, task=task, attempt=attempt, rank=rank):
            yield (f"\n[bidwire: {describe_gap(piece)}]\n".encode() if piece.gone else b"") + piece.data

    return Download(f"{status.name or status.id}-{task}.log", blocks())

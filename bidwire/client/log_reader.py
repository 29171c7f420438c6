"""Reads a job's stored output, whose chunks may repeat or overlap, and gives each byte once."""

from collections.abc import AsyncGenerator
from typing import Literal

from bidwire.client.channel import Channel
from bidwire.client.waiting import HOLD_S
from shared import api
from shared.errors import ClusterError
from shared.job import ENDED_STATES
from shared.views import JobStatus, LogPage, View

# An attempt's number, or each task's accepted one. None means every attempt.
Attempt = int | Literal["accepted"] | None


class LogPiece(View):
    """A piece of what an attempt printed. `missed` counts the bytes before it that are no longer kept."""

    index: int
    attempt: int
    stream: Literal["stdout", "stderr"]
    data: bytes
    missed: int = 0


async def read_logs(
    channel: Channel, job: str, task: int | None, attempt: Attempt, follow: bool
) -> AsyncGenerator[LogPiece, None]:
    offsets: dict[tuple[int, int, str], int] = {}
    accepted: dict[int, int | None] = {}
    cursor, wait_s = 0, HOLD_S if follow else 0
    while True:
        request = api.ReadLogs(job, task, cursor, wait_s)
        page = await channel.ask(request, LogPage, wait_s=wait_s, patient=follow)
        for chunk in page.chunks:
            # Reading pauses until the task has its verdict, so that no output has to be held here.
            if attempt == "accepted" and chunk.index not in accepted:
                accepted[chunk.index] = await _accepted_attempt(channel, job, chunk.index, follow)
            if attempt is not None and chunk.number != accepted.get(chunk.index, attempt):
                continue
            key = (chunk.index, chunk.number, chunk.stream)
            already = offsets.get(key, 0) - chunk.offset
            if data := chunk.data[max(already, 0) :]:
                offsets[key] = chunk.offset + len(chunk.data)
                yield LogPiece(chunk.index, chunk.number, chunk.stream, data, max(-already, 0))
        if not page.more and (page.ended or not follow):
            return
        cursor = page.cursor


async def read_stdout(channel: Channel, status: JobStatus) -> bytes:
    """That of the status's only task."""
    (view,) = status.tasks
    if view.accepted is None and status.spec.verify:
        raise ClusterError(
            f"task {view.index} of job {status.id} has no verified result (state: {view.state}): "
            "`logs` gives each attempt's output",
            "unverified",
        )
    number = view.accepted or max((attempt.number for attempt in view.attempts), default=1)
    pieces = [
        p async for p in read_logs(channel, status.id, view.index, number, False) if p.stream == "stdout"
    ]
    if any(piece.missed for piece in pieces):
        raise ClusterError(f"part of the output of job {status.id} is gone: `logs` gives the rest", "expired")
    return b"".join(piece.data for piece in pieces)


async def _accepted_attempt(channel: Channel, job: str, index: int, wait: bool) -> int | None:
    request = api.GetStatus(job, ((index, index + 1),), wait_s=HOLD_S if wait else 0)
    while True:
        (task,) = (await channel.ask(request, JobStatus, wait_s=request.wait_s, patient=wait)).tasks
        if task.state in ENDED_STATES or not wait:
            return task.accepted

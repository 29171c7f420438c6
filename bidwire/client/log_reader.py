"""Reads a job's stored output, whose chunks may repeat or overlap: gives each byte once, and each gap."""

from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple

from bidwire.client.channel import Channel
from bidwire.client.log_tail import LogTail, Stream
from bidwire.client.waiting import HOLD_S, status_pages
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import ENDED_STATES, MAX_TASKS
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.protocol.views import JobStatus, LogPage, View

# An attempt's number, or each task's accepted one. None means every attempt.
Attempt = int | Literal["accepted"] | None

_REMOVED_UNRECORDED = "the cluster's retention removed them"
_LOST_ON_NODE = "the node did not keep them (its --max-log, or a fault of its disk)"


class LogPiece(View):
    """A piece of what an attempt printed. If output is gone before it, `gone` says why.

    `missed` then counts those bytes, or is 0 if that is not known. A stream's missing end has no `data`.
    """

    index: int
    attempt: int
    stream: Stream
    data: bytes
    missed: int = 0
    gone: str | None = None
    # Which node of a task across nodes printed it.
    rank: int = 0


class _Place(NamedTuple):
    task: int
    attempt: int
    stream: Stream
    rank: int

    def piece(self, data: bytes, missed: int, gone: str | None) -> LogPiece:
        return LogPiece(self.task, self.attempt, self.stream, data, missed, gone, self.rank)


class LogReader:
    def __init__(
        self,
        channel: Channel,
        job: str,
        task: int | None,
        attempt: Attempt,
        follow: bool,
        rank: int | None = None,
    ) -> None:
        self._channel, self._job, self._task, self._rank = channel, job, task, rank
        self._attempt, self._follow = attempt, follow
        self._tasks: api.TaskRanges = None if task is None else ((task, task + 1),)
        self._offsets: dict[_Place, int] = {}
        self._accepted: dict[int, int | None] = {}
        self._cursor = 0
        self._removed: str | None = None

    async def pieces(
        self, tail: int | None = None, status: JobStatus | None = None
    ) -> AsyncGenerator[LogPiece, None]:
        """A `status` in which the wanted attempts have all ended saves asking for one."""
        if tail is not None:
            async for piece in self._last_lines(tail):
                yield piece
        if tail is None or self._follow:
            async for piece in self._stored(self._follow):
                yield piece
        short: dict[_Place, int] = {}
        ended = None
        async for place, size in self._ended_streams(status):
            ended = ended or place
            if size > self._offsets.get(place, 0):
                short[place] = size
        if short:
            # Output is stored before its attempt ends, which may have been since the last page.
            async for piece in self._stored(False):
                yield piece
        elif ended and self._removed and not self._offsets and await self._is_all_gone():
            # An attempt that was lost, or that ended in store format 1, has no sizes.
            yield ended.piece(b"", 0, self._removed)
        for place, size in short.items():
            if (missed := size - self._offsets.get(place, 0)) > 0:
                yield place.piece(b"", missed, self._removed or _LOST_ON_NODE)

    async def _stored(self, follow: bool) -> AsyncGenerator[LogPiece, None]:
        wait_s = HOLD_S if follow else 0
        while True:
            request = api.ReadLogs(self._job, self._task, self._cursor, wait_s)
            page = await self._channel.ask(request, LogPage, wait_s=wait_s, patient=self._follow)
            self._cursor, self._removed = page.cursor, page.removed
            for chunk in page.chunks:
                await self._learn_accepted(chunk.index, follow)
                if self._wants(chunk.index, chunk.number, chunk.rank) and (piece := self._new_part(chunk)):
                    yield piece
            if not page.more and (page.ended or not follow):
                return

    async def _last_lines(self, lines: int) -> AsyncGenerator[LogPiece, None]:
        """Of what is stored now, task by task. `_stored` then goes on from there."""
        self._cursor = await self._channel.ask(api.SeekLogs(self._job), int, patient=self._follow)
        tail = LogTail(self._channel, self._job, self._cursor, self._follow, lines)
        async for status in self._statuses():
            self._removed = status.logs_removed
            for task in (task for task in status.tasks if task.attempts):
                await self._learn_accepted(task.index, self._follow)
                for rank in range(status.spec.nodes):
                    wanted = [each for each in task.attempts if self._wants(task.index, each.number, rank)]
                    for end in await tail.of_task(task.index, rank, wanted, status.tasks[-1].index):
                        if end.start:
                            self._offsets[_Place(task.index, end.attempt, end.stream, rank)] = end.start
                        for piece in filter(None, map(self._new_part, end.chunks)):
                            yield piece

    async def _learn_accepted(self, index: int, wait: bool) -> None:
        """Reading pauses until the task has its verdict, so that no output has to be held here."""
        if self._attempt == "accepted" and index not in self._accepted:
            self._accepted[index] = await _accepted_attempt(self._channel, self._job, index, wait)

    def _new_part(self, chunk: LogChunk) -> LogPiece | None:
        place = _Place(chunk.index, chunk.number, chunk.stream, chunk.rank)
        missed = chunk.offset - self._offsets.get(place, 0)
        if not (data := chunk.data[max(-missed, 0) :]):
            return None
        self._offsets[place] = chunk.offset + len(chunk.data)
        gone = (self._removed or _REMOVED_UNRECORDED) if missed > 0 else None
        return place.piece(data, max(missed, 0), gone)

    def _wants(self, index: int, number: int, rank: int) -> bool:
        if self._rank not in (None, rank):
            return False
        return self._attempt is None or number == self._accepted.get(index, self._attempt)

    async def _statuses(self, known: JobStatus | None = None) -> AsyncGenerator[JobStatus, None]:
        if known:
            yield known
            return
        async for status in status_pages(self._channel, self._job, self._tasks, MAX_TASKS, self._follow):
            yield status

    async def _ended_streams(self, known: JobStatus | None) -> AsyncGenerator[tuple[_Place, int], None]:
        """Each with its size."""
        async for status in self._statuses(known):
            for task in status.tasks:
                if self._attempt == "accepted" and task.accepted:
                    self._accepted.setdefault(task.index, task.accepted)
                for attempt in task.attempts:
                    for rank, part in enumerate(attempt.parts if attempt.ended_at else ()):
                        if self._wants(task.index, attempt.number, rank):
                            yield _Place(task.index, attempt.number, "stdout", rank), part.stdout_bytes
                            yield _Place(task.index, attempt.number, "stderr", rank), part.stderr_bytes

    async def _is_all_gone(self) -> bool:
        return not (await self._channel.ask(api.ReadLogs(self._job), LogPage, patient=self._follow)).chunks


def describe_gap(piece: LogPiece) -> str:
    amount = f"{piece.missed:,} bytes" if piece.missed else "all"
    verb = "are" if piece.missed else "is"
    stream = piece.stream if piece.missed else "output"
    which = f"attempt {piece.attempt}" + (f", rank {piece.rank}" if piece.rank else "")
    return f"{amount} of task {piece.index}'s {stream} ({which}) {verb} gone: {piece.gone}"


async def read_stdout(channel: Channel, status: JobStatus) -> bytes:
    """That of the status's only task, and across nodes that of its rank 0."""
    (view,) = status.tasks
    if view.accepted is None and status.spec.verify:
        raise ClusterError(
            f"task {view.index} of job {status.id} has no verified result (state: {view.state}): "
            "`logs` gives each attempt's output",
            "unverified",
        )
    number = view.accepted or max((attempt.number for attempt in view.attempts), default=1)
    reader = LogReader(channel, status.id, view.index, number, follow=False, rank=0)
    known = status if view.state in ENDED_STATES else None
    pieces = [piece async for piece in reader.pieces(status=known) if piece.stream == "stdout"]
    if gap := next((piece for piece in pieces if piece.gone), None):
        raise ClusterError(f"in job {status.id}, {describe_gap(gap)}. `logs` gives what is left", "expired")
    return b"".join(piece.data for piece in pieces)


async def _accepted_attempt(channel: Channel, job: str, index: int, wait: bool) -> int | None:
    request = api.GetStatus(job, ((index, index + 1),), wait_s=HOLD_S if wait else 0)
    while True:
        (task,) = (await channel.ask(request, JobStatus, wait_s=request.wait_s, patient=wait)).tasks
        if task.state in ENDED_STATES or not wait:
            return task.accepted

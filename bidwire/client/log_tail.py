"""Finds the last lines of tasks' stored output, and reads little more than those."""

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from bidwire.client.channel import Channel
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.protocol.views import AttemptView, LogPage

Stream = Literal["stdout", "stderr"]

_FIRST_LOOK_BYTES = 8192
_GROWTH = 4


class StreamEnd(NamedTuple):
    """The wanted lines begin at the offset `start`. The chunks may begin earlier, or after a gap."""

    attempt: int
    stream: Stream
    start: int
    chunks: Iterable[LogChunk]


class _LastLines:
    """Takes a stream's chunks in order, and keeps those that its last `wanted` lines need."""

    def __init__(self, wanted: int, chunks: Iterable[LogChunk] = ()) -> None:
        self.chunks: deque[LogChunk] = deque()
        self.end = self._newlines = 0
        self._wanted = wanted
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: LogChunk) -> None:
        if not (data := chunk.data[max(self.end - chunk.offset, 0) :]):
            return
        self.end = chunk.offset + len(chunk.data)
        self.chunks.append(replace(chunk, offset=self.end - len(data), data=data))
        self._newlines += data.count(b"\n")
        while self._newlines - (first := self.chunks[0].data.count(b"\n")) > self._wanted:
            self._newlines -= first
            self.chunks.popleft()

    @property
    def count(self) -> int:
        """An unfinished line is one too."""
        return self._newlines + bool(self.chunks and not self.chunks[-1].data.endswith(b"\n"))

    def start(self) -> int | None:
        """The offset of the first wanted line, if the end of the line before it is here."""
        if not self._wanted:
            return self.end or None
        if (surplus := self.count - self._wanted) <= 0:
            return None
        for chunk in self.chunks:
            *passed, rest = chunk.data.split(b"\n", surplus)
            if not (surplus := surplus - len(passed)):
                return chunk.offset + len(chunk.data) - len(rest)
        raise AssertionError("the lines were counted")


class LogTail:
    """Sees the output as it was at the cursor `until`. Ask for the tasks in order."""

    def __init__(self, channel: Channel, job: str, until: int, patient: bool, lines: int) -> None:
        self._channel, self._job, self._until, self._patient = channel, job, until, patient
        self._lines = lines
        self._heads: defaultdict[api.LogStream, _LastLines] = defaultdict(partial(_LastLines, lines))
        self._heads_stop = 0

    async def of_task(
        self, task: int, rank: int, attempts: list[AttemptView], last_task: int
    ) -> list[StreamEnd]:
        """Each stream's lines are counted from the newest attempt backwards, and given oldest first."""
        if task >= self._heads_stop:
            await self._read_heads(task, last_task)
        wanted: dict[Stream, int] = {"stderr": self._lines, "stdout": self._lines}
        ends = []
        for attempt in reversed(attempts):
            part = attempt.parts[rank]
            for stream, lines in wanted.items():
                size = part.stdout_bytes if stream == "stdout" else part.stderr_bytes
                if size and not lines:
                    ends.append(StreamEnd(attempt.number, stream, size, ()))
                    continue
                key = api.LogStream(task, attempt.number, stream, rank)
                head = self._heads[key]
                # An attempt that runs, or was lost, has no sizes.
                has_sizes = part.exit_code is not None and bool(size or not head.end)
                if has_sizes and head.end >= size:
                    found = _LastLines(lines, head.chunks)
                else:
                    found = await self._with_rest(key, head, lines)
                ends.append(StreamEnd(attempt.number, stream, found.start() or 0, found.chunks))
                wanted[stream] = max(lines - found.count, 0)
        return ends[::-1]

    async def _read_heads(self, task: int, last_task: int) -> None:
        self._heads.clear()
        self._heads_stop = min((task // api.MAX_HEAD_TASKS + 1) * api.MAX_HEAD_TASKS, last_task + 1)
        async for chunk in self._read(api.LogHeads(task, self._heads_stop - task), 0):
            self._heads[api.LogStream(chunk.index, chunk.number, chunk.stream, chunk.rank)].add(chunk)

    async def _with_rest(self, stream: api.LogStream, head: _LastLines, lines: int) -> _LastLines:
        """Look ever further back from the end, until that is enough or all."""
        size = _FIRST_LOOK_BYTES
        while True:
            seek = api.SeekLogs(self._job, stream, size)
            cursor = await self._channel.ask(seek, int, patient=self._patient)
            found = _LastLines(lines, () if cursor else head.chunks)
            async for chunk in self._read(stream, cursor):
                found.add(chunk)
            if not cursor or found.start() is not None:
                return found
            size = max(size, sum(len(chunk.data) for chunk in found.chunks)) * _GROWTH

    async def _read(self, part: api.LogHeads | api.LogStream, cursor: int) -> AsyncGenerator[LogChunk, None]:
        while True:
            request = api.ReadLogPart(self._job, part, cursor, self._until)
            page = await self._channel.ask(request, LogPage, patient=self._patient)
            for chunk in page.chunks:
                yield chunk
            if not page.more:
                return
            cursor = page.cursor

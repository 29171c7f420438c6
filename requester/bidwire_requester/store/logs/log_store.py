"""Keeps the tasks' output, laid out so that a large log can be shortened without touching a small one.

The *head* of each stream goes to a subject that a block of tasks shares, so that many short tasks make
few messages. The *rest* of a stream has a subject of its own. Format 1 has all in the shared subjects.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from bidwire_requester.config.settings import Config
from bidwire_requester.store.envelopes import unpack
from bidwire_requester.store.jetstream import concurrently
from bidwire_requester.store.logs.log_subject import LogSubject, size_of
from bidwire_requester.store.logs.remembering import LogMessage, RememberingStream, StoredLogs
from bidwire_requester.store.provision import patiently, provide_unbounded
from bidwire_shared.protocol.api import LogEnds, LogStream
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MAX_MESSAGE_BYTES

# Part of the stored format. Larger blocks make fewer messages, and more to pass over for one task.
BLOCK_TASKS = 256
HEAD_BYTES = 16 * 1024

# A read ends once it has found, or has looked at, this much.
PAGE_BYTES = 1_500_000
_SCAN_BYTES = 16 * 2**20
_SCAN_MESSAGES = 500

# The most subjects that a server lists in one answer.
_LISTED_SUBJECTS = 100_000
_LISTING_S = 30.0


@dataclass(slots=True)
class JobLogs:
    """A job's subjects, by name."""

    heads: dict[str, LogSubject] = field(default_factory=dict)
    rests: dict[str, LogSubject] = field(default_factory=dict)

    @property
    def subjects(self) -> list[LogSubject]:
        return [*self.heads.values(), *self.rests.values()]

    @property
    def size(self) -> int:
        return sum(subject.size for subject in self.subjects)


class LogStore:
    """`jobs` is keyed by each job's subject id.

    Every method raises `ClusterError` if JetStream fails it. Only `open` waits out an outage.
    """

    def __init__(self, connection: Connection, subjects: Subjects, config: Config) -> None:
        self.jobs: defaultdict[str, JobLogs] = defaultdict(JobLogs)
        self._root = subjects.store("logs")
        self._stream = RememberingStream(connection, subjects.stream("logs"), f"{self._root}.>")
        self._replicas = config.replicas

    async def open(self) -> None:
        await patiently(self._open)

    async def measure(self) -> None:
        """Learn the sizes of what earlier leaders stored."""
        unknown = [
            subject for logs in self.jobs.values() for subject in logs.subjects if not subject.measured
        ]
        await concurrently(LogSubject.measure, unknown)

    async def append(self, chunks: list[LogChunk]) -> None:
        """Store the chunks. After an error some may be stored; sending them again only repeats them."""
        heads: defaultdict[str, list[LogChunk]] = defaultdict(list)
        rests: defaultdict[str, list[LogChunk]] = defaultdict(list)
        for chunk in chunks:
            job, cut = subject_id(chunk.job), max(HEAD_BYTES - chunk.offset, 0)
            if cut:
                heads[f"{job}.{chunk.index // BLOCK_TASKS}"].append(replace(chunk, data=chunk.data[:cut]))
            if len(chunk.data) > cut:
                rest = replace(chunk, offset=chunk.offset + cut, data=chunk.data[cut:])
                of = LogStream(chunk.index, chunk.number, chunk.stream, chunk.rank)
                rests[f"{job}.{_rest_name(of)}"].append(rest)
        short = {(c.job, c.index) for own in heads.values() for c in own if c.stream == "stderr"}
        # A long stdout goes before a short stderr, which mostly is the error that ended it.
        first = {
            name: rests.pop(name)
            for name, own in list(rests.items())
            if own[0].stream == "stdout"
            and own[0].offset > HEAD_BYTES
            and (own[0].job, own[0].index) in short
        }
        # In turn, so that a failure cannot leave a stream's later output stored without the earlier.
        for by_subject in first, heads, rests:
            if by_subject:
                await concurrently(self._append_to, list(by_subject.items()))

    async def read(self, job: str, task: int | None, cursor: int) -> tuple[list[LogChunk], int, bool]:
        """The chunks after `cursor`, the next cursor, and whether to read on at once.

        A page may be empty although there is more, if it passed over only other tasks' output.
        """
        root = f"{self._root}.{subject_id(job)}"
        if task is None:
            return await self._page([f"{root}.>"], None, cursor)
        filters = [f"{root}.{task // BLOCK_TASKS}", f"{root}.task.{task}.*"]
        return await self._page(filters, range(task, task + 1), cursor)

    async def read_short(
        self, job: str, task: int, sizes: dict[str, int]
    ) -> tuple[list[LogChunk], int, bool]:
        """As `read` from the start, for an ended attempt with only heads. It stops at these `sizes`."""
        unread = {stream: size for stream, size in sizes.items() if size}

        def is_last(chunk: LogChunk) -> bool:
            if chunk.offset + len(chunk.data) == unread.get(chunk.stream):
                del unread[chunk.stream]
            return not unread

        heads = f"{self._root}.{subject_id(job)}.{task // BLOCK_TASKS}"
        return await self._page([heads], range(task, task + 1), 0, is_last=is_last)

    async def read_heads(
        self, job: str, tasks: range, cursor: int, until: int
    ) -> tuple[list[LogChunk], int, bool]:
        """As `read`, for the heads of these tasks' streams alone, up to the cursor `until`."""
        blocks = range(tasks.start // BLOCK_TASKS, (tasks.stop - 1) // BLOCK_TASKS + 1)
        filters = [f"{self._root}.{subject_id(job)}.{block}" for block in blocks]
        return await self._page(filters, tasks, cursor, until)

    async def read_rest(
        self, job: str, of: LogStream, cursor: int, until: int
    ) -> tuple[list[LogChunk], int, bool]:
        """As `read_heads`, for the rest of one stream."""
        subject = f"{self._root}.{subject_id(job)}.{_rest_name(of)}"
        return await self._page([subject], None, cursor, until)

    async def read_ends(
        self, job: str, of: LogEnds, cursor: int, until: int
    ) -> tuple[list[LogChunk], int, bool]:
        """As `read_heads`, for the ends of one attempt's streams."""
        root = f"{self._root}.{subject_id(job)}"
        starts = {
            LogStream(of.task, of.attempt, "stdout", of.rank): of.stdout,
            LogStream(of.task, of.attempt, "stderr", of.rank): of.stderr,
        }
        rests = {f"{root}.{_rest_name(stream)}": start for stream, start in starts.items()}
        heads = [] if all(starts.values()) else [f"{root}.{of.task // BLOCK_TASKS}"]
        tasks = range(of.task, of.task + 1)
        found, cursor, more = await self._page([*heads, *rests], tasks, cursor, until, starts=rests)

        def is_wanted(chunk: LogChunk) -> bool:
            start = starts.get(LogStream(chunk.index, chunk.number, chunk.stream, chunk.rank))
            return start is not None and (not start or chunk.offset >= HEAD_BYTES)

        return list(filter(is_wanted, found)), cursor, more

    async def end(self) -> int:
        """The cursor that only later output follows."""
        return (await self._stream.state()).last_seq

    async def cursor_before_last(self, job: str, of: LogStream, size: int) -> int:
        """Within the rest of that stream."""
        logs = self.jobs.get(subject_id(job))
        subject = logs.rests.get(_rest_name(of)) if logs else None
        return await subject.cursor_before_last(size) if subject else 0

    async def _page(
        self,
        filters: list[str],
        tasks: range | None,
        cursor: int,
        until: float = math.inf,
        is_last: Callable[[LogChunk], bool] = lambda _: False,
        starts: dict[str, int] | None = None,
    ) -> tuple[list[LogChunk], int, bool]:
        """A filter in `starts` is read only after that cursor."""
        found: list[LogChunk] = []
        found_bytes = scanned_bytes = scanned = 0
        # For each filter, its next message. Or else a sequence up to which it is known to have none.
        ahead: dict[str, LogMessage] = {}
        empty_through = dict.fromkeys(filters, -1)
        while found_bytes < PAGE_BYTES and scanned_bytes < _SCAN_BYTES and scanned < _SCAN_MESSAGES:
            first = min(ahead, key=lambda one: ahead[one].seq, default=None)
            needed = ahead[first].seq if first else 0
            if unasked := [one for one, seq in empty_through.items() if seq < needed]:
                asked, seen = unasked[0], self._stream.seen
                after = max(cursor, starts.get(asked, 0)) if starts else cursor
                if message := await self._stream.next_message(asked, after):
                    ahead[asked] = message
                    del empty_through[asked]
                else:
                    empty_through[asked] = seen
            elif first is None or needed > until:
                return found, cursor, False
            else:
                cursor, chunks, size = ahead.pop(first)
                empty_through[first] = -1
                for chunk in chunks:
                    if tasks is None or chunk.index in tasks:
                        found.append(chunk)
                        found_bytes += size_of(chunk)
                        if is_last(chunk):
                            return found, cursor, False
                scanned, scanned_bytes = scanned + 1, scanned_bytes + size
        return found, cursor, True

    async def forget(self, keys: list[str]) -> None:
        """Remove all of the jobs that have these subject ids."""
        # One at a time, since a purge holds the stream's lock and appends must get their turn.
        for key in keys:
            if key in self.jobs:
                await self._stream.remove(f"{self._root}.{key}.>")
                self.jobs.pop(key, None)

    async def _open(self) -> None:
        state = await self._stream.state()
        if state.last_seq and (last := await self._stream.get(state.last_seq)):
            unpack(StoredLogs, last.data, self._stream.name, last.seq)
        await provide_unbounded(self._stream, self._replicas)
        offset, more = 0, state.bytes > 0
        while more:
            query = {"subjects_filter": self._stream.subject, "offset": offset}
            names = (await self._stream.call("INFO", query, _LISTING_S)).state.subjects
            for name in names:
                self._subject(name.removeprefix(f"{self._root}."), measured=False)
            offset, more = offset + len(names), len(names) >= _LISTED_SUBJECTS

    def _subject(self, name: str, measured: bool) -> LogSubject:
        job, _, part = name.partition(".")
        subjects = self.jobs[job].rests if "." in part else self.jobs[job].heads
        if part not in subjects:
            subjects[part] = LogSubject(self._stream, f"{self._root}.{name}", measured)
        return subjects[part]

    async def _append_to(self, item: tuple[str, list[LogChunk]]) -> None:
        name, chunks = item
        for part in _messages(chunks):
            await self._subject(name, measured=True).append(part)


def _rest_name(of: LogStream) -> str:
    return f"task.{of.task}.{of.attempt}-{of.stream}" + (f"-{of.rank}" if of.rank else "")


def _messages(chunks: list[LogChunk]) -> Iterator[list[LogChunk]]:
    part: list[LogChunk] = []
    size = 0
    for chunk in chunks:
        if part and size + size_of(chunk) > MAX_MESSAGE_BYTES:
            yield part
            part, size = [], 0
        part.append(chunk)
        size += size_of(chunk)
    yield part

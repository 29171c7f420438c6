"""Keeps the tasks' output, on one subject for each job and block of task indices."""

from collections import defaultdict
from collections.abc import Iterator

from requester.config import Config
from requester.store.envelopes import FORMAT, StoredLogs, unpack
from requester.store.jetstream import Stream, concurrently
from requester.store.provision import patiently, provide_bounded
from shared.connection import Connection
from shared.messages import LogChunk
from shared.subjects import Subjects, subject_id
from shared.wire import MAX_MESSAGE_BYTES, encode

# Part of the stored format. Larger blocks make fewer messages, and more to pass over for one task.
BLOCK_TASKS = 256

# A read ends once it has found, or has looked at, this much.
PAGE_BYTES = 1_500_000
_SCAN_BYTES = 16 * 2**20
_SCAN_MESSAGES = 500

# The most that a chunk's other fields take.
_CHUNK_FIELDS_BYTES = 160


class LogStore:
    """Every method raises `ClusterError` if JetStream fails it. Only `open` waits out an outage."""

    def __init__(self, connection: Connection, subjects: Subjects, config: Config) -> None:
        self._root = subjects.store("logs")
        self._stream = Stream(connection, subjects.stream("logs"), f"{self._root}.>")
        self._config = config

    async def open(self) -> None:
        await patiently(self._open)

    async def append(self, chunks: list[LogChunk]) -> None:
        """Store the chunks. After an error some may be stored; sending them again only repeats them."""
        blocks: defaultdict[tuple[str, int], list[LogChunk]] = defaultdict(list)
        for chunk in chunks:
            blocks[chunk.job, chunk.index // BLOCK_TASKS].append(chunk)
        await concurrently(self._append_block, list(blocks.values()))

    async def read(self, job: str, task: int | None, cursor: int) -> tuple[list[LogChunk], int, bool]:
        """The chunks after `cursor`, the next cursor, and whether to read on at once.

        A page may be empty although there is more, if it passed over only other tasks' output.
        """
        subject = self._subject(job, task)
        found: list[LogChunk] = []
        found_bytes = scanned_bytes = 0
        for _ in range(_SCAN_MESSAGES):
            stored = await self._stream.next_on(subject, cursor)
            if stored is None:
                return found, cursor, False
            cursor = stored.seq
            for chunk in unpack(StoredLogs, stored.data, self._stream.name, cursor).chunks:
                if task is None or chunk.index == task:
                    found.append(chunk)
                    found_bytes += _size(chunk)
            scanned_bytes += len(stored.data)
            if found_bytes >= PAGE_BYTES or scanned_bytes >= _SCAN_BYTES:
                break
        return found, cursor, True

    async def forget(self, jobs: list[str]) -> None:
        # One at a time, since a purge holds the stream's lock and appends must get their turn.
        for job in jobs:
            # Looking is cheaper than a purge, which a cluster has to replicate.
            if await self._stream.next_on(self._subject(job, None), 0):
                await self._stream.purge(self._subject(job, None))

    async def _open(self) -> None:
        state = await self._stream.state()
        if state.last_seq and (last := await self._stream.get(state.last_seq)):
            unpack(StoredLogs, last.data, self._stream.name, last.seq)
        config = self._config
        await provide_bounded(
            self._stream, config.replicas, config.keep_logs_s, config.keep_logs_bytes or 4 * 2**30
        )

    async def _append_block(self, chunks: list[LogChunk]) -> None:
        subject = self._subject(chunks[0].job, chunks[0].index)
        # In turn, so that a failure cannot leave a task's later output stored without the earlier.
        for part in _messages(chunks):
            await self._stream.publish(subject, encode(StoredLogs(FORMAT, part)))

    def _subject(self, job: str, task: int | None) -> str:
        return f"{self._root}.{subject_id(job)}.{'*' if task is None else task // BLOCK_TASKS}"


def _size(chunk: LogChunk) -> int:
    return len(chunk.data) + _CHUNK_FIELDS_BYTES


def _messages(chunks: list[LogChunk]) -> Iterator[list[LogChunk]]:
    part: list[LogChunk] = []
    size = 0
    for chunk in chunks:
        if part and size + _size(chunk) > MAX_MESSAGE_BYTES:
            yield part
            part, size = [], 0
        part.append(chunk)
        size += _size(chunk)
    yield part

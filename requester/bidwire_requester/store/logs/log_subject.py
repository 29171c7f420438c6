"""One subject of the log stream: adds to it, knows its size, and removes its oldest messages."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import anyio

from bidwire_requester.store.envelopes import FORMAT, unpack
from bidwire_requester.store.jetstream import Stored
from bidwire_requester.store.logs.remembering import RememberingStream, StoredLogs
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.wire import encode

# The most that a chunk's other fields take.
_CHUNK_FIELDS_BYTES = 160


class Mark(NamedTuple):
    """A message's sequence, the subject's running totals before and after it, and its time or 0."""

    seq: int
    before: int
    after: int
    at: float


def size_of(chunk: LogChunk) -> int:
    return len(chunk.data) + _CHUNK_FIELDS_BYTES


class LogSubject:
    """`measured` is False for one that an earlier leader wrote to, until `measure`."""

    __slots__ = ("_first", "_last_seq", "_measuring", "_name", "_stream", "_total", "measured")

    def __init__(self, stream: RememberingStream, name: str, measured: bool) -> None:
        self._stream, self._name, self.measured = stream, name, measured
        self._first: Mark | None = None
        self._last_seq = self._total = 0
        self._measuring: anyio.Lock | None = None

    @property
    def size(self) -> int:
        return max(self._total - self._first.before, 0) if self._first else 0

    @property
    def oldest_at(self) -> float:
        """0 if format 1 wrote it, which has no times."""
        return self._first.at if self._first else math.inf

    async def append(self, chunks: list[LogChunk]) -> None:
        await self.measure()
        size, now = sum(map(size_of, chunks)), time.time()
        self._total = total = self._total + size
        try:
            seq = await self._stream.publish(self._name, encode(StoredLogs(FORMAT, chunks, total, now)))
        except ClusterError:
            self._total -= size
            raise
        self._first = self._first or Mark(seq, total - size, total, now)
        self._last_seq = max(self._last_seq, seq)

    async def measure(self) -> None:
        """It takes the first and the last message, whatever lies between."""
        if self.measured:
            return
        self._measuring = self._measuring or anyio.Lock()
        async with self._measuring:
            if not self.measured:
                await self._measure()
                self.measured, self._measuring = True, None

    async def cursor_before_last(self, size: int) -> int:
        """One that at least `size` follows, and not much more. It is 0 if that takes all."""
        await self.measure()
        start, found, high, step = self._total - size, self._first, self._last_seq, 1
        if not found or found.before >= start:
            return 0
        while found.seq < high and start - found.before > size:
            # From the end in growing steps, since each message that is looked at may be large.
            middle, step = max((found.seq + high) // 2, high - step), step * 4
            mark = await self._mark_after(middle)
            if mark and mark.before <= start:
                found = mark
            else:
                high = middle
        return found.seq - 1

    async def keep_last(self, size: int) -> None:
        """Remove the oldest messages, so that at most `size` is left."""
        start = self._total - size
        await self._remove_while(lambda mark: mark.before < start, size // 8)

    async def clear(self) -> None:
        await self._remove_while(lambda _: True, self._total)

    async def keep_since(self, cutoff: float) -> None:
        await self._remove_while(lambda mark: mark.at < cutoff, 0)

    async def _measure(self) -> None:
        if not (last := await self._stream.last_on(self._name)):
            return
        total = self._unpack(last).total
        self._last_seq = last.seq
        self._total = await self._count_format_1() if total is None else total
        self._first = await self._mark_after(0)

    async def _count_format_1(self) -> int:
        """Read it all, once: an empty message then holds the total."""
        total = seq = 0
        while stored := await self._stream.next_on(self._name, seq):
            total, seq = total + sum(map(size_of, self._unpack(stored).chunks)), stored.seq
        if total > 2**20:
            with contextlib.suppress(ClusterError):
                self._last_seq = await self._stream.publish(self._name, encode(StoredLogs(FORMAT, [], total)))
        return total

    async def _remove_while(self, goes: Callable[[Mark], bool], tolerance_bytes: int) -> None:
        """A binary search for the first message that stays, which may stop `tolerance_bytes` past it."""
        if not (gone := self._first) or not goes(gone):
            return
        high, kept_from, kept_seq = self._last_seq, self._total, self._last_seq + 1
        while gone.seq < high and kept_from - gone.after > tolerance_bytes:
            middle = (gone.seq + high) // 2
            mark = await self._mark_after(middle)
            if mark is None or mark.seq > high:
                high = middle
            elif goes(mark):
                gone = mark
            else:
                high, kept_from, kept_seq = middle, mark.before, mark.seq
        await self._stream.remove(self._name, kept_seq)
        # An append during the look-up sets it, if the look-up finds nothing.
        self._first = None
        try:
            self._first = await self._mark_after(0) or self._first
        except ClusterError:
            self._first = gone
            raise

    async def _mark_after(self, seq: int) -> Mark | None:
        if not (stored := await self._stream.next_on(self._name, seq)):
            return None
        logs = self._unpack(stored)
        if logs.total is None:
            return Mark(stored.seq, 0, 0, 0.0)
        return Mark(stored.seq, logs.total - sum(map(size_of, logs.chunks)), logs.total, logs.at)

    def _unpack(self, stored: Stored) -> StoredLogs:
        return unpack(StoredLogs, stored.data, self._stream.name, stored.seq)

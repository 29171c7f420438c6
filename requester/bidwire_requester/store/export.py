"""Reads every stream of a running cluster as it was at one moment, for a backup.

JetStream's own snapshots will not do: each is of one stream, at a moment of its own.

Data is stored before the journal names it, and the journal says so before data is removed. So the bulk
streams are copied in rounds, each up to where they stood at one entry of the journal. What a round misses
was removed before the next round's entry. The first round that misses nothing is the last, and the journal
is copied up to its entry.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import anyio
import msgspec

from bidwire_requester.store.envelopes import DamagedStore
from bidwire_requester.store.jetstream import WINDOW, Stored, Stream, StreamState, concurrently
from bidwire_requester.store.journal.snapshots import Snapshots
from bidwire_requester.store.provision import patiently
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.transport.connection import Connection

_T = TypeVar("_T")

STREAMS = ("journal", "snapshots", "logs", "files", "bids", "series")
_BULK = ("logs", "files")
_ROUNDS = 50
_JOURNAL_TRIES = 10
_PATIENCE_S = 60.0


class Message(msgspec.Struct, frozen=True, tag="message"):
    """`stream` is one of `STREAMS`."""

    stream: str
    seq: int
    subject: str
    data: bytes


class Overtaken(Exception):
    """The journal was trimmed while it was being copied."""


class Sink(Protocol):
    def add(self, message: Message) -> None: ...

    def undone_on_error(self) -> AbstractContextManager[None]:
        """Takes back what was added within it, if that raises."""


class _Moment(NamedTuple):
    journal_seq: int
    bulk_seqs: dict[str, int]


def stream_of(connection: Connection, subjects: Subjects, name: str) -> Stream:
    subject = subjects.store(name) + ("" if name in ("journal", "bids") else ".>")
    return Stream(connection, subjects.stream(name), subject)


async def export_store(connection: Connection, subjects: Subjects, sink: Sink) -> None:
    await _Export(connection, subjects, sink).run()


class _Export:
    def __init__(self, connection: Connection, subjects: Subjects, sink: Sink) -> None:
        self._streams = {name: stream_of(connection, subjects, name) for name in STREAMS}
        self._snapshots = Snapshots(connection, subjects)
        self._sink = sink

    async def run(self) -> None:
        for name in "bids", "series":
            await self._copy(name, 0, (await self._state(name)).last_seq)
        copied, overtaken = dict.fromkeys(_BULK, 0), 0
        for _ in range(_ROUNDS):
            moment = await self._moment()
            complete = [await self._copy(name, copied[name], moment.bulk_seqs[name]) for name in _BULK]
            copied = moment.bulk_seqs
            if all(complete):
                try:
                    with self._sink.undone_on_error():
                        return await self._copy_journal(moment.journal_seq)
                except Overtaken:
                    overtaken += 1
            if overtaken == _JOURNAL_TRIES:
                raise DamagedStore(self._streams["journal"].name, "some of its entries are missing")
        raise ClusterError(
            "the cluster keeps removing logs or files before they can be copied: try again when tasks"
            " print less, or raise keep_logs_size",
            "busy",
        )

    async def _moment(self) -> _Moment:
        """The journal first, so that all which it names is within the others."""
        journal = await self._state("journal")
        return _Moment(journal.last_seq, {name: (await self._state(name)).last_seq for name in _BULK})

    async def _copy_journal(self, through: int) -> None:
        whole, _ = await _answered(self._snapshots.survey)
        first = max((await self._state("journal")).first_seq, 1)
        usable = [name for name in whole if first - 1 <= name.sequence <= through]
        if first > 1 and not usable:
            raise Overtaken
        for name in usable:
            for subject in self._snapshots.chunk_subjects(name):
                if not (stored := await _answered(partial(self._snapshots.stream.last_on, subject))):
                    raise Overtaken
                self._sink.add(Message("snapshots", stored.seq, stored.subject, stored.data))
        if not await self._copy("journal", first - 1, through):
            raise Overtaken

    async def _copy(self, name: str, after: int, through: int) -> bool:
        """Whether every message in the range was still there."""
        missing = through - after
        async for stored in _read(self._streams[name], after, through):
            self._sink.add(Message(name, stored.seq, stored.subject, stored.data))
            missing -= 1
        return missing <= 0

    async def _state(self, name: str) -> StreamState:
        return await _answered(self._streams[name].state)


async def _read(stream: Stream, after: int, through: int) -> AsyncIterator[Stored]:
    while after < through:
        wanted = range(after + 1, min(after + WINDOW, through) + 1)
        found = await concurrently(lambda seq: _answered(partial(stream.get, seq)), wanted)
        for stored in filter(None, found):
            yield stored
        after = wanted[-1]
        if not found[-1] and after < through:
            # Millions may have been removed in a row.
            following = await _answered(partial(stream.next_on, stream.subject, after))
            after = following.seq - 1 if following else through


async def _answered(call: Callable[[], Awaitable[_T]]) -> _T:
    with anyio.move_on_after(_PATIENCE_S):
        return await patiently(call)
    raise ClusterError(f"NATS did not answer for {_PATIENCE_S:g}s: see nats.log, and try again", "no_answer")

"""Sends the tasks' output from the keeper's files to the requester, on a connection of its own."""

import asyncio
import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio
import anyio.to_thread
from msgspec.structs import replace
from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.output.interleaving import ORDERED_BYTES, read_switches
from bidwire_node.keeper.protocol import Identity
from bidwire_node.logs.cursor import LogCursor
from bidwire_shared.protocol.messages import LogBatch, LogChunk, UseReport
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode

REPLY_S = 5.0
RETRY_S = 0.25
_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
# Enough for a chunk's other fields.
_CHUNK_OVERHEAD_BYTES = 256
# A batch takes no more attempts than can each have this much of it.
_LEAST_SHARE_BYTES = 2048
_SMALLEST_BATCH_BYTES = 32 * 1024


@dataclass(slots=True)
class _Attempt:
    cursors: list[LogCursor]
    switches: str
    final: bool = False


@dataclass(slots=True)
class _Piece:
    """One stream's part in a batch. `size` and `final` are as they were when the batch was planned."""

    attempt: _Attempt
    cursor: LogCursor
    size: int
    final: bool
    chunk: LogChunk | None = None
    short: bool = False


class LogShipper:
    """`on_shipped` is called with each attempt whose final output the cluster has stored."""

    def __init__(
        self, address: Address, node: str, state_dir: Path, on_shipped: Callable[[int], None]
    ) -> None:
        subjects, sender = Subjects(address.prefix), subject_id(node)
        self._subject = subjects.up_logs(sender)
        self._inbox = f"{subjects.node_inbox(sender)}.logs-{secrets.token_hex(8)}"
        self._layout = Layout(state_dir)
        self._on_shipped = on_shipped
        self._attempts: dict[int, _Attempt] = {}
        self._waiting: OrderedDict[int, _Attempt] = OrderedDict()
        self._more_waiting, self._answered = asyncio.Event(), asyncio.Event()
        # The reply to a request on the old connection will not come.
        self._connection = Connection(address, subjects.node_inbox(sender), on_connect=self._answered.set)
        self._batch_bytes = MAX_MESSAGE_BYTES
        self._requests = itertools.count()
        self._reply_subject = ""
        self._stored = False

    def grew(self, seq: int, identity: Identity, stdout_bytes: int, stderr_bytes: int, final: bool) -> None:
        if not (attempt := self._attempts.get(seq)):
            cursors = [
                LogCursor(identity, stream, Path(self._layout.log(seq, stream))) for stream in _STREAMS
            ]
            attempt = self._attempts[seq] = _Attempt(cursors, self._layout.switches(seq))
        if attempt.final:
            return
        attempt.final = final
        attempt.cursors[0].size, attempt.cursors[1].size = stdout_bytes, stderr_bytes
        self._route(seq, attempt)

    async def run(self) -> None:
        """Ship until cancelled."""
        try:
            await self._connection.subscribe(f"{self._inbox}.*", self._on_reply)
            await self._connection.open(patient=True)
            while True:
                while not self._waiting:
                    self._more_waiting.clear()
                    await self._more_waiting.wait()
                if not self._connection.client.is_connected or not await self._ship_batch():
                    await anyio.sleep(RETRY_S)
        finally:
            with anyio.CancelScope(shield=True):
                await self._connection.close()

    async def report(self, use: UseReport) -> bool:
        """Whether the requester took it. It shares the connection, and waits for no output."""
        if not self._connection.client.is_connected:
            return False
        try:
            reply = await self._connection.client.ask(self._subject, encode(LogBatch([], use)), REPLY_S)
        except (NatsError, OSError):
            return False
        return not reply.data

    def _route(self, seq: int, attempt: _Attempt) -> None:
        if any(cursor.sent < cursor.size for cursor in attempt.cursors):
            self._waiting[seq] = attempt
            self._more_waiting.set()
            return
        self._waiting.pop(seq, None)
        if attempt.final:
            del self._attempts[seq]
            self._on_shipped(seq)

    async def _ship_batch(self) -> bool:
        """Send a fair share for the attempts that have waited longest. True if that got anywhere."""
        batch = list(itertools.islice(self._waiting.items(), self._batch_bytes // _LEAST_SHARE_BYTES))
        pieces = [
            _Piece(attempt, cursor, cursor.size, attempt.final)
            for _, attempt in batch
            for cursor in attempt.cursors
            if cursor.sent < cursor.size
        ]
        chunks = await anyio.to_thread.run_sync(_read_batch, pieces, self._batch_bytes)
        if chunks and not await self._request(encode(LogBatch(chunks))):
            return False
        for piece in pieces:
            cursor = piece.cursor
            cursor.sent += len(piece.chunk.data) if piece.chunk else 0
            if piece.short and piece.final:
                # Readers see that the output is shorter than the attempt's report says.
                cursor.sent = cursor.size
            elif piece.short and not piece.attempt.final:
                # The keeper's next word on the size makes us look again.
                cursor.size = cursor.sent
            if cursor.can_free:
                await anyio.to_thread.run_sync(cursor.free)
        for seq, attempt in batch:
            if self._waiting.get(seq) is attempt:
                self._waiting.move_to_end(seq)
                self._route(seq, attempt)
        return any(piece.chunk for piece in pieces)

    async def _request(self, data: bytes) -> bool:
        """Whether the requester stored it."""
        self._reply_subject, self._stored = f"{self._inbox}.{next(self._requests)}", False
        self._answered.clear()
        with anyio.move_on_after(REPLY_S):
            await self._connection.publish(self._subject, data, self._reply_subject)
            await self._answered.wait()
        # A link too slow for a whole batch within the deadline gets smaller ones.
        if self._stored:
            self._batch_bytes = min(self._batch_bytes * 2, MAX_MESSAGE_BYTES)
        elif not self._answered.is_set():
            self._batch_bytes = max(self._batch_bytes // 4, _SMALLEST_BATCH_BYTES)
        return self._stored

    async def _on_reply(self, message: Msg) -> None:
        if message.subject == self._reply_subject:
            # The server's own "no responders" is empty too, but has a header.
            self._stored |= not message.data and not message.headers
            self._answered.set()


def _read_batch(pieces: list[_Piece], budget: int) -> list[LogChunk]:
    spare_chunks = _read_fairly(pieces, budget) // _CHUNK_OVERHEAD_BYTES
    batch: list[LogChunk] = []
    for switches, own in itertools.groupby(pieces, lambda piece: piece.attempt.switches):
        chunks = [piece.chunk for piece in own if piece.chunk and piece.chunk.data]
        if len(chunks) == 2 and min(chunk.offset for chunk in chunks) < ORDERED_BYTES:
            ordered = _interleaved(chunks, read_switches(switches))
            if len(ordered) - 2 <= spare_chunks:
                chunks, spare_chunks = ordered, spare_chunks - (len(ordered) - 2)
        batch += chunks
    return batch


def _interleaved(chunks: list[LogChunk], switches: list[tuple[int, int]]) -> list[LogChunk]:
    """Cut a chunk of stdout and one of stderr into the parts in which they were written."""
    parts, done = [], [0, 0]
    ends = [chunk.offset + len(chunk.data) for chunk in chunks]
    for sizes in *switches, ends:
        for at, chunk in enumerate(chunks):
            if data := chunk.data[done[at] : max(sizes[at] - chunk.offset, 0)]:
                parts.append(replace(chunk, offset=chunk.offset + done[at], data=data))
                done[at] += len(data)
    return parts


def _read_fairly(pieces: list[_Piece], budget: int) -> int:
    """Give each stream an equal share, and what the small ones leave of theirs to the large ones."""
    budget -= _CHUNK_OVERHEAD_BYTES * len(pieces)
    for done, piece in enumerate(sorted(pieces, key=lambda piece: piece.size - piece.cursor.sent)):
        cursor, owner = piece.cursor, piece.cursor.identity
        share = budget // (len(pieces) - done)
        if found := cursor.read(piece.size, share, piece.final):
            data, piece.short = found
            piece.chunk = LogChunk(
                owner.job, owner.index, owner.number, cursor.stream, cursor.sent, data, owner.rank
            )
            budget -= min(len(data), share)
    return budget

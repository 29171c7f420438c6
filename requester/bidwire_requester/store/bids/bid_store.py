"""The bid stream: every ask, bid, decline and award, stored in batches, with a mark where any were lost."""

import asyncio
import contextlib
import secrets
import time
from datetime import UTC, datetime
from typing import NoReturn

import anyio
import msgspec

from bidwire_requester.config.settings import Config
from bidwire_requester.store.bids.bid_search import BidSearch, gap
from bidwire_requester.store.envelopes import FORMAT, StoredBids, unpack
from bidwire_requester.store.jetstream import JetStreamError, Stream
from bidwire_requester.store.provision import patiently, provide_bounded
from bidwire_shared.protocol.api import ReadBids
from bidwire_shared.protocol.auction_views import BidEvent, BidPage
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode

BUFFER_EVENTS = 50_000
_BATCH_EVENTS = 1000
_FLUSH_S = 0.1
_CLOSE_S = 2.0


class BidStream:
    """Use one for each term: `open` it, then `run` it."""

    def __init__(self, connection: Connection, subjects: Subjects, config: Config) -> None:
        self._stream = Stream(connection, subjects.stream("bids"), subjects.store("bids"))
        self._config = config
        self._buffer: list[BidEvent] = []
        # A message keeps its id until it is acknowledged, so that the server drops a repeat of it.
        self._unacknowledged: tuple[str, bytes] | None = None
        self._flushing = asyncio.Lock()
        self._flushed_at = 0.0
        self._added = asyncio.Event()
        self._stored = asyncio.Event()

    async def open(self) -> None:
        """Provide the stream, and mark a gap unless the previous leader stopped cleanly."""
        clean = await patiently(self._provide)
        marks = [] if clean else [gap("the previous requester stopped abruptly, and may have lost events")]
        # Written even when empty, so that the stream no longer ends with a clean stop.
        self._unacknowledged = _message(encode(marks))
        await patiently(self._flush)

    def add(self, events: list[BidEvent]) -> None:
        """Queue events. What does not fit the buffer is dropped, and a gap takes its place."""
        room = max(BUFFER_EVENTS - len(self._buffer), 0)
        self._buffer += events[:room]
        if len(events) > room and self._buffer[-1].event != "gap":
            self._buffer.append(gap("events came faster than they could be stored", events[room].time))
        if events:
            self._added.set()

    async def run(self) -> NoReturn:
        """Store what is added, until cancelled."""
        failing = False
        try:
            while True:
                await self._added.wait()
                await anyio.sleep(_FLUSH_S)
                self._added.clear()
                try:
                    await self._flush()
                    failing = False
                except JetStreamError as error:
                    if not failing:
                        log.warning("cannot write the bid stream, still trying", cause=error.cause)
                    failing = True
                    self._added.set()
        finally:
            with anyio.move_on_after(_CLOSE_S, shield=True), contextlib.suppress(JetStreamError):
                await self._flush()
                await self._stream.publish(self._stream.subject, _message(encode([]), closing=True)[1])

    async def read(self, request: ReadBids, since: datetime | None = None) -> BidPage:
        """`request.job` is an id. `since`, such as its submission, spares a search of what is older."""
        cursor, wait_s = request.cursor, request.wait_s
        deadline = time.monotonic() + wait_s
        if self._buffer and wait_s:
            # Someone who follows the stream must not break it up into tiny messages.
            await anyio.sleep(min(wait_s, max(self._flushed_at + _FLUSH_S - time.monotonic(), 0)))
        await self._flush()
        search = BidSearch(self._stream, request.job, request.node, request.auction)
        if request.since and (not since or request.since > since.timestamp()):
            since = datetime.fromtimestamp(request.since, UTC)
        until = None if request.until is None else datetime.fromtimestamp(request.until, UTC)
        while True:
            stored = self._stored
            if cursor is None:
                page, more = await search.latest(request.last, since, until), False
            else:
                page, more = await search.after(cursor)
            cursor = page.cursor
            if page.events or time.monotonic() >= deadline:
                return page
            if not more:
                with anyio.move_on_after(deadline - time.monotonic()):
                    await stored.wait()
                if not stored.is_set():
                    return page

    async def _provide(self) -> bool:
        """Returns whether the stream is empty or ends with a clean stop."""
        state = await self._stream.state()
        last = await self._stream.get(state.last_seq) if state.last_seq else None
        clean = last is None or unpack(StoredBids, last.data, self._stream.name, last.seq).closing
        config = self._config
        await provide_bounded(self._stream, config.replicas, config.keep_bids_s, config.keep_bids_bytes)
        return clean

    async def _flush(self) -> None:
        """Store what has been added so far."""
        async with self._flushing:
            owed = len(self._buffer)
            while self._unacknowledged or owed > 0:
                if not self._unacknowledged:
                    count, events = _encode_some(self._buffer[:_BATCH_EVENTS])
                    del self._buffer[:count]
                    owed -= count
                    self._unacknowledged = _message(events)
                message_id, data = self._unacknowledged
                await self._stream.publish(self._stream.subject, data, {"Nats-Msg-Id": message_id})
                self._unacknowledged = None
                self._flushed_at = time.monotonic()
                self._stored.set()
                self._stored = asyncio.Event()


def _message(events: bytes, closing: bool = False) -> tuple[str, bytes]:
    return secrets.token_hex(8), encode(StoredBids(FORMAT, datetime.now(UTC), msgspec.Raw(events), closing))


def _encode_some(events: list[BidEvent]) -> tuple[int, bytes]:
    """Encode as many of the first events as fit a message. One that cannot be stored becomes a gap."""
    while events:
        with contextlib.suppress(UnicodeEncodeError, OverflowError):
            if len(data := encode(events)) <= MAX_MESSAGE_BYTES:
                return len(events), data
        events = events[: len(events) // 2]
    return 1, encode([gap("an event could not be stored")])

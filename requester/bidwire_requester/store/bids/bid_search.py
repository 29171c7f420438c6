"""Finds events in the stored bid stream. A cursor is the sequence of the last message looked at."""

from datetime import UTC, datetime, timedelta

import msgspec

from bidwire_requester.store.envelopes import DamagedStore, StoredBids, unpack
from bidwire_requester.store.jetstream import WINDOW, Stored, Stream, concurrently
from bidwire_shared.protocol.auction_views import BidEvent, BidPage
from bidwire_shared.wire import MALFORMED, encode

# One search looks at no more than this, however full the stream is.
SCAN_MESSAGES = 4000
SCAN_BYTES = 32 * 2**20
_PAGE_EVENTS = 10_000
# An event is stored within so long, unless the store is away.
_STORING = timedelta(seconds=10)

_decode_events = msgspec.msgpack.Decoder(list[BidEvent]).decode
_GAP = encode("gap")


def gap(reason: str, time: datetime | None = None) -> BidEvent:
    return BidEvent(time or datetime.now(UTC), "gap", reason=reason)


class BidSearch:
    """Matches the events of a job, a node, both or all. A gap matches always, since it may hide any."""

    def __init__(self, stream: Stream, job: str | None, node: str | None, auction: str | None = None) -> None:
        self._stream = stream
        self._job = job
        self._node = node
        self._auction = auction
        self._needles = [encode(name) for name in (job, node, auction) if name is not None]

    async def latest(self, count: int, since: datetime | None, until: datetime | None = None) -> BidPage:
        """The last `count` matches up to `until`, of the messages written at `since` or later."""
        state = await self._stream.state()
        newest_first: list[BidEvent] = []
        remaining = range(state.last_seq, max(state.first_seq, 1) - 1, -1)
        if until:
            remaining = await self._written_by(remaining, until + _STORING)
        scanned_bytes = 0
        done = count == 0
        for start in range(0, len(remaining), WINDOW):
            if done:
                break
            for stored in await concurrently(self._stream.get, remaining[start : start + WINDOW]):
                if stored is None:
                    continue
                batch = self._unpack(stored)
                if done := len(newest_first) >= count or (since is not None and batch.time < since):
                    break
                if done := start >= SCAN_MESSAGES or scanned_bytes >= SCAN_BYTES:
                    newest_first.append(gap("earlier events were not searched", batch.time))
                    break
                matches = reversed(self._matches(stored, batch))
                newest_first += (event for event in matches if not until or event.time <= until)
                scanned_bytes += len(stored.data)
        return BidPage(newest_first[:count][::-1], state.last_seq)

    async def after(self, cursor: int) -> tuple[BidPage, bool]:
        """The next matches, and whether the search stopped short of the stream's end."""
        state = await self._stream.state()
        events: list[BidEvent] = []
        if cursor > state.last_seq or cursor + 1 < state.first_seq:
            events.append(gap("the events since the last read are no longer kept"))
            cursor = max(state.first_seq - 1, 0)
        stop = min(state.last_seq, cursor + SCAN_MESSAGES)
        scanned_bytes = 0
        while cursor < stop and scanned_bytes < SCAN_BYTES and len(events) < _PAGE_EVENTS:
            wanted = range(cursor + 1, min(cursor + WINDOW, stop) + 1)
            for stored in await concurrently(self._stream.get, wanted):
                if stored:
                    events += self._matches(stored, self._unpack(stored))
                    scanned_bytes += len(stored.data)
                elif not events or events[-1].event != "gap":
                    events.append(gap("the events since the last read are no longer kept"))
            cursor = wanted[-1]
        return BidPage(events, cursor), cursor < state.last_seq

    async def _written_by(self, newest_first: range, moment: datetime) -> range:
        """Leaves out the later messages, by bisection."""
        low, high = 0, len(newest_first)
        while low < high:
            middle = (low + high) // 2
            stored = await self._stream.get(newest_first[middle])
            if stored and self._unpack(stored).time > moment:
                low = middle + 1
            else:
                high = middle
        return newest_first[low:]

    def _unpack(self, stored: Stored) -> StoredBids:
        return unpack(StoredBids, stored.data, self._stream.name, stored.seq)

    def _matches(self, stored: Stored, batch: StoredBids) -> list[BidEvent]:
        # Looking for the names in the bytes is far cheaper than decoding the events.
        if not all(needle in stored.data for needle in self._needles) and _GAP not in stored.data:
            return []
        try:
            events = _decode_events(batch.events)
        except MALFORMED as error:
            raise DamagedStore(self._stream.name, f"message {stored.seq} cannot be read ({error})") from None
        return [
            event
            for event in events
            if event.event == "gap"
            or (
                self._job in (None, event.job)
                and self._node in (None, event.node)
                and self._auction in (None, event.auction)
            )
        ]

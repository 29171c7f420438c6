"""Takes a file in chunk by chunk, and makes it visible once what is stored has the hash that it claims.

An index becomes visible only after all of its parts. Until then it claims them, and room for those to come.
"""

import asyncio
import hashlib
import time

from msgspec.structs import replace

from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.envelopes import FORMAT, FileRecord
from bidwire_requester.store.files.file_retention import Retention
from bidwire_requester.store.files.file_store import (
    FileStore,
    footprint,
    part_footprint,
    part_key,
    result_key,
    upload_key,
)
from bidwire_shared.errors import ClusterError
from bidwire_shared.files.index import MAX_INDEX_BYTES, Part
from bidwire_shared.protocol.transfer import (
    CHUNK_BYTES,
    START_OVER,
    Answer,
    Put,
    PutIndex,
    PutPart,
    bitmap,
    chunk_count,
)

# A transfer that is silent for this long gives up its room. It can still resume from what is stored.
IDLE_S = 60.0


class _Arrival:
    """`hash` covers the first `stored` chunks. `promised` is the room that is kept for what is to come.

    An index has `claimed` its parts, and a part belongs to the arrival of its `index`.
    """

    def __init__(self, record: FileRecord) -> None:
        self.record = record
        self.lock = asyncio.Lock()
        self.hash = hashlib.sha256()
        self.stored = 0
        self.promised = 0
        self.admitted = self.over = self.committed = False
        self.requests = 0
        self.heard_at = time.monotonic()
        self.claimed: tuple[str, ...] = ()
        self.index: _Arrival | None = None

    def count(self, data: bytes) -> None:
        self.hash.update(data)
        self.stored += 1
        payer = self.index or self
        payer.promised = max(0, payer.promised - len(data))


class Intake:
    def __init__(self, store: FileStore, context: StoreContext) -> None:
        self.retention = Retention(store, context, self._arriving)
        self._store, self._parts, self._confirm = store, self.retention.parts, context.confirm
        self._arrivals: dict[str, _Arrival] = {}
        self._admitting = asyncio.Lock()

    async def lacking_bytes(self, needed: int) -> int:
        self._arriving()
        # Promises first: a chunk that lands in between then counts twice rather than not at all.
        promised = sum(arrival.promised for arrival in self._arrivals.values())
        return promised + needed - await self.retention.free_bytes()

    async def put(self, sender: str, owner: str, put: Put) -> Answer:
        """A chunk that is not the next one is passed over."""
        result, index = put.result, None
        named = put.index if isinstance(put, PutPart) else put.sha256
        key = result_key(result) if result else upload_key(owner, named)
        if isinstance(put, PutPart):
            index = self._arrivals.get(_draft_name(sender, key, named, None))
            key = part_key(owner, Part(put.sha256, put.size))
            if not index or key not in self._parts.claimed or not index.claimed:
                raise ClusterError("the requester has yet to hear of this part's folder", START_OVER)
            index.requests += 1
        indexed = isinstance(put, PutIndex)
        if indexed and put.size > MAX_INDEX_BYTES:
            raise ClusterError("the folder has too many parts: pack its files into fewer", "invalid")
        draft = _draft_name(sender, key, put.sha256, None if indexed else put.size)
        job, drafted = result.job if result and not index else "", draft if put.size > CHUNK_BYTES else ""
        record = FileRecord(
            FORMAT, key, put.size, put.sha256, time.time(), job, drafted, b"", (owner,), indexed
        )
        try:
            return await self._queue(draft, record, index, put)
        finally:
            if index:
                index.requests -= 1
                index.heard_at = time.monotonic()

    async def _queue(self, draft: str, record: FileRecord, index: _Arrival | None, put: Put) -> Answer:
        while True:
            if draft not in self._arrivals:
                self._arrivals[draft] = _Arrival(record)
            arrival = self._arrivals[draft]
            arrival.requests += 1
            try:
                async with arrival.lock:
                    if not arrival.over:
                        arrival.index = index
                        return await self._take(arrival, put)
            finally:
                arrival.requests -= 1
                arrival.heard_at = time.monotonic()
                if not arrival.admitted:
                    arrival.over |= not arrival.requests
                if arrival.over and self._arrivals.get(draft) is arrival:
                    self._drop(draft)

    async def _take(self, arrival: _Arrival, put: Put) -> Answer:
        record, chunks = arrival.record, chunk_count(put.size)
        if arrival.index and record.key in self._parts.stored:
            arrival.over = True
            return Answer(stored=chunks)
        if not arrival.admitted:
            if not (arrival.index or await self._is_quicker_to_write(record)) and await self._is_stored(
                record
            ):
                return Answer(stored=chunks)
            await self._admit(arrival)
        if put.data and put.chunk == arrival.stored:
            if record.draft and not await self._store.add_chunk(record, put.chunk, put.data):
                # A write that seemed to fail has landed. The hash must be that of what is stored.
                await self._catch_up(arrival)
            else:
                arrival.count(put.data)
                arrival.record = record if record.draft else replace(record, data=put.data)
        if arrival.stored < chunks:
            return Answer(stored=arrival.stored)
        return await self._finish(arrival)

    async def _finish(self, arrival: _Arrival) -> Answer:
        record, arrival.over = arrival.record, True
        if arrival.hash.hexdigest() != record.sha256:
            if record.draft:
                await self._store.close_draft(record)
            raise ClusterError("its content changed while it was being sent", "wrong_hash")
        if record.indexed and (missing := await self._missing_parts(arrival)):
            arrival.over = False
            return Answer(missing=bitmap(key in missing for key in arrival.claimed))
        arrival.committed = await self._store.commit(record)
        if arrival.index:
            self._parts.add(record.key)
        elif record.indexed:
            # Only the leader knows that the parts are still there.
            await self._confirm()
        return Answer(stored=arrival.stored)

    async def _missing_parts(self, arrival: _Arrival) -> set[str]:
        if not arrival.claimed:
            await self._parts.load()
            arrival.claimed = await self._store.parts_of(arrival.record)
            self._parts.claim(arrival.claimed)
        if missing := await self._parts.missing(arrival.claimed):
            await self.retention.check_size(sum(map(part_footprint, arrival.claimed)))
            await self._promise(arrival, sum(map(part_footprint, missing)) + footprint(arrival.record.size))
        return missing

    async def _is_quicker_to_write(self, record: FileRecord) -> bool:
        """Than to look for. A small result is mostly new, and if not, the stream refuses a second one."""
        is_small_result = bool(record.job) and not (record.draft or record.indexed)
        return is_small_result and await self.lacking_bytes(footprint(record.size)) <= 0

    async def _is_stored(self, record: FileRecord) -> bool:
        if record.job and not await self._store.find(record.key):
            return False
        await self._parts.load()
        async with self.retention.lock:
            if not (filed := await self._store.find(record.key)):
                return False
            if not self._parts.stored.issuperset(await self._store.parts_of(filed.record)):
                # A replaced leader wrote it, after the parts had gone. Or we are that leader.
                await self._confirm()
                await self.retention.remove(filed)
                return False
            if not record.job:
                await self._store.renew(filed)
            return True

    async def _admit(self, arrival: _Arrival) -> None:
        record = arrival.record
        if not arrival.index:
            await self.retention.check_size(record.size)
        await self._store.provide()
        if record.draft:
            await self._catch_up(arrival)
        if not arrival.index:
            await self._promise(arrival, max(0, footprint(record.size) - arrival.stored * CHUNK_BYTES))
        if record.draft:
            await self._store.begin(record)
        arrival.admitted = True

    async def _catch_up(self, arrival: _Arrival) -> None:
        after = None
        while chunk := await self._store.chunk(arrival.record, arrival.stored, after):
            arrival.count(chunk.data)
            after = chunk.seq

    async def _promise(self, arrival: _Arrival, needed: int) -> None:
        async with self._admitting:
            arrival.promised = 0
            if await self.lacking_bytes(needed) > 0:
                await self.retention.drop_unfinished(idle_s=0)
                if (lacking := await self.lacking_bytes(needed)) > 0:
                    await self.retention.make_room(lacking)
            arrival.promised = needed

    def _drop(self, draft: str) -> None:
        arrival = self._arrivals.pop(draft)
        self._parts.unclaim(arrival.claimed, arrival.committed)
        arrival.claimed = ()

    def _arriving(self) -> set[str]:
        """Drop the transfers that have fallen silent, and give the keys of the others."""
        long_ago = time.monotonic() - IDLE_S
        for draft, arrival in list(self._arrivals.items()):
            if not arrival.requests and arrival.heard_at < long_ago:
                self._drop(draft)
        return {arrival.record.key for arrival in self._arrivals.values()}


def _draft_name(sender: str, key: str, sha256: str, size: int | None) -> str:
    """An index has no `size` here, since the requests for its parts name it by its hash alone."""
    return hashlib.sha256(f"{sender} {key} {size} {sha256}".encode()).hexdigest()[:32]

"""Takes a file in chunk by chunk, and makes it visible once what is stored has the hash that it claims."""

import hashlib
import time

import anyio
from msgspec.structs import replace

from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.envelopes import FORMAT, FileRecord
from bidwire_requester.store.files.file_retention import Retention
from bidwire_requester.store.files.file_store import FileStore, footprint, result_key, upload_key
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.transfer import CHUNK_BYTES, Put, chunk_count

# A transfer that is silent for this long gives up its room. It can still resume from its stored chunks.
IDLE_S = 60.0


class _Arrival:
    """`hash` covers the first `stored` chunks. `promised` is the room that is kept for the others."""

    def __init__(self, record: FileRecord) -> None:
        self.record = record
        self.lock = anyio.Lock()
        self.hash = hashlib.sha256()
        self.stored = 0
        self.promised = 0
        self.admitted = self.over = False
        self.requests = 0
        self.heard_at = time.monotonic()

    def count(self, data: bytes) -> None:
        self.hash.update(data)
        self.stored += 1


class Intake:
    def __init__(self, store: FileStore, context: StoreContext) -> None:
        self.retention = Retention(store, context, self._arriving)
        self._store = store
        self._arrivals: dict[str, _Arrival] = {}
        self._admitting = anyio.Lock()

    async def lacking_bytes(self, needed: int) -> int:
        self._arriving()
        # Promises first: a chunk that lands in between then counts twice rather than not at all.
        promised = sum(arrival.promised for arrival in self._arrivals.values())
        return promised + needed - await self.retention.free_bytes()

    async def put(self, sender: str, put: Put) -> int:
        """How many of the file's chunks are stored. A chunk that is not the next one is passed over."""
        result = put.result
        key = result_key(result) if result else upload_key(sender, put.sha256)
        draft = hashlib.sha256(f"{sender} {key} {put.size} {put.sha256}".encode()).hexdigest()[:32]
        while True:
            if draft not in self._arrivals:
                job, drafted = result.job if result else "", draft if put.size > CHUNK_BYTES else ""
                owners = () if result else (sender,)
                record = FileRecord(FORMAT, key, put.size, put.sha256, time.time(), job, drafted, b"", owners)
                self._arrivals[draft] = _Arrival(record)
            arrival = self._arrivals[draft]
            arrival.requests += 1
            try:
                async with arrival.lock:
                    if not arrival.over:
                        return await self._take(arrival, put)
            finally:
                arrival.requests -= 1
                arrival.heard_at = time.monotonic()
                if not arrival.admitted:
                    arrival.over |= not arrival.requests
                if arrival.over and self._arrivals.get(draft) is arrival:
                    del self._arrivals[draft]

    async def _take(self, arrival: _Arrival, put: Put) -> int:
        record, chunks = arrival.record, chunk_count(put.size)
        if not arrival.admitted:
            if await self._is_stored(record):
                return chunks
            await self._admit(arrival)
        if put.data and put.chunk == arrival.stored:
            if record.draft and not await self._store.add_chunk(record, put.chunk, put.data):
                # A write that seemed to fail has landed. The hash must be that of what is stored.
                await self._catch_up(arrival)
            else:
                arrival.count(put.data)
                arrival.promised = max(0, arrival.promised - len(put.data))
        if arrival.stored == chunks:
            arrival.over = True
            if arrival.hash.hexdigest() != record.sha256:
                if record.draft:
                    await self._store.close_draft(record)
                raise ClusterError("its content changed while it was being sent", "wrong_hash")
            await self._store.commit(record if record.draft else replace(record, data=put.data))
        return arrival.stored

    async def _is_stored(self, record: FileRecord) -> bool:
        if record.job:
            return await self._store.find(record.key) is not None
        async with self.retention.lock:
            if filed := await self._store.find(record.key):
                await self._store.renew(filed)
            return filed is not None

    async def _admit(self, arrival: _Arrival) -> None:
        record = arrival.record
        await self.retention.check_size(record.size)
        await self._store.provide()
        if record.draft:
            await self._catch_up(arrival)
        needed = max(0, footprint(record.size) - arrival.stored * CHUNK_BYTES)
        async with self._admitting:
            await self._make_room(needed)
            arrival.promised = needed
        if record.draft:
            await self._store.begin(record)
        arrival.admitted = True

    async def _catch_up(self, arrival: _Arrival) -> None:
        after = None
        while chunk := await self._store.chunk(arrival.record, arrival.stored, after):
            arrival.count(chunk.data)
            after = chunk.seq

    async def _make_room(self, needed: int) -> None:
        if await self.lacking_bytes(needed) > 0:
            await self.retention.drop_drafts(idle_s=0)
            if (lacking := await self.lacking_bytes(needed)) > 0:
                await self.retention.make_room(lacking)

    def _arriving(self) -> set[str]:
        """Drop the transfers that have fallen silent, and give the keys of the others."""
        long_ago = time.monotonic() - IDLE_S
        for draft, arrival in list(self._arrivals.items()):
            if not arrival.requests and arrival.heard_at < long_ago:
                del self._arrivals[draft]
        return {arrival.record.key for arrival in self._arrivals.values()}

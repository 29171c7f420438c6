"""Keeps uploads and results in one stream, which is made when the first file comes.

A file's subjects start with its key, `upload-OWNER.SHA256` or `job-ID.INDEX-ATTEMPT`, with `-SAVE` for
a checkpoint, and `-SAVE-RANK` for any rank but 0:

    KEY.whole        the record that makes it visible. It holds the content too, if that is one chunk
    KEY.DRAFT.N      a chunk, written once. Each sender has a draft of its own
    KEY.DRAFT.open   marks a draft that has no record yet

A file may be an index. Its parts are files with the key `part-OWNER.SHA256-SIZE`, and `part` in place of
`whole`. `parts.removal` marks that some are being removed.

Format 1 kept everyone's uploads as `upload.SHA256`. Each stays there, for those who then had a job with it.
"""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from bidwire_requester.retention.files import NOBODY, uploads_of
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.envelopes import FORMAT, Envelope, FileChunk, FileRecord, unpack
from bidwire_requester.store.jetstream import NO_STREAM, JetStreamError, Stored, Stream, unless
from bidwire_requester.store.provision import patiently, provide, provide_unbounded
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.files.index import Part, decode_index
from bidwire_shared.protocol.transfer import CHUNK_BYTES, Result, chunk_count
from bidwire_shared.wire import encode

# At most what a message's subject, header and envelope add to its data.
_OVERHEAD_BYTES = 1024
# Replies to this many reads stay far below what a server holds for one client.
_CALLS = 16
_ONLY_IF_NEW = {"Nats-Expected-Last-Subject-Sequence": "0"}
_NOT_NEW = 10071
# A cluster's answer while another write to the subject is on its way, which may yet fail.
_UNDECIDED = 10164
_OLD_UPLOAD = "upload."
_REMOVAL_MARK = "parts.removal"


class Filed(NamedTuple):
    """A record, and its sequence in the stream."""

    seq: int
    record: FileRecord


def upload_key(owner: str, sha256: str) -> str:
    return f"upload-{owner}.{sha256}"


def result_key(result: Result) -> str:
    save = f"-{result.save}-{result.rank}" if result.rank else f"-{result.save}" if result.save else ""
    return f"job-{result.job}.{result.index}-{result.number}{save}"


def part_key(owner: str, part: Part) -> str:
    """Interned, since many folders name the same parts."""
    return sys.intern(f"part-{owner}.{part.sha256}-{part.size}")


def part_footprint(key: str) -> int:
    return footprint(int(key.rpartition("-")[2]))


def _record_subject(key: str) -> str:
    """Parts have their own, so that they can be listed apart."""
    return f"{key}.part" if key.startswith("part-") else f"{key}.whole"


def result_of(key: str) -> Result | None:
    kind, _, attempt = key.partition(".")
    return Result(kind[4:], *map(int, attempt.split("-"))) if kind.startswith("job-") else None


def footprint(size: int) -> int:
    """At most what a file takes of the stream."""
    return size + (chunk_count(size) + (size > CHUNK_BYTES) * 2) * _OVERHEAD_BYTES


class FileStore:
    """Every method raises `ClusterError` if JetStream fails it."""

    def __init__(self, context: StoreContext) -> None:
        self._root = context.subjects.store("files")
        self._stream = Stream(context.connection, context.subjects.stream("files"), f"{self._root}.>")
        self._config, self._space = context.config, context.space
        self._calls = asyncio.Semaphore(_CALLS)
        self._providing = asyncio.Lock()
        self._provided = False
        self.provisions = 0
        self._state, self._last_inherited = context.state, context.state.last_order

    async def provide(self) -> None:
        """Make the stream, unless it is known to be there."""
        async with self._providing:
            if not self._provided:
                await patiently(lambda: provide_unbounded(self._stream, self._config.replicas))
                await patiently(lambda: provide(self._stream, self._config.replicas, allow_direct=True))
                self._provided = True
                self.provisions += 1

    async def used(self) -> int:
        return (await self._stream.state()).bytes

    async def find(self, key: str, to_serve: bool = False) -> Filed | None:
        """What is found `to_serve` may be out of date, which its receiver would tell by the hash."""
        stored = await self._read(_record_subject(key), None, to_serve)
        return self._filed(stored) if stored else None

    async def find_upload(self, owner: str, sha256: str) -> Filed | None:
        if filed := await self.find(upload_key(owner, sha256)):
            return filed
        filed = await self.find(_OLD_UPLOAD + sha256)
        return filed if filed and owner in filed.record.owners else None

    async def record_owners(self) -> bool:
        """Rewrite the oldest upload of format 1 with its owners. False once all have theirs."""
        stored = await self._read(f"{_OLD_UPLOAD}*.whole", 0)
        if not stored or unpack(FileRecord, stored.data, self._stream.name, stored.seq).owners:
            return False
        record = replace(self._filed(stored).record, version=FORMAT)
        # A crash may have come between these two steps.
        if (newest := await self.find(record.key)) and newest.seq == stored.seq:
            await self._write(f"{record.key}.whole", encode(record))
        await self._stream.delete(stored.seq)
        return True

    async def chunk(
        self, record: FileRecord, number: int, after: int | None, to_serve: bool = False
    ) -> Stored | None:
        """A server that is read onwards from `after` frees each block at its end, not seconds later."""
        if not (stored := await self._read(f"{record.key}.{record.draft}.{number}", after, to_serve)):
            return None
        return Stored(stored.seq, unpack(FileChunk, stored.data, self._stream.name, stored.seq).data)

    async def parts_of(self, record: FileRecord) -> tuple[str, ...]:
        """The keys, in the index's order. None are left if it has been removed meanwhile."""
        if not record.indexed:
            return ()
        pieces = [record.data]
        for number in range(chunk_count(record.size) if record.draft else 0):
            if not (chunk := await self.chunk(record, number, None)):
                return ()
            pieces.append(chunk.data)
        try:
            return tuple(part_key(record.owners[0], part) for part in decode_index(b"".join(pieces)).parts)
        except InputError as error:
            raise ClusterError(error.message, "damaged") from None

    async def part_keys(self) -> set[str]:
        subjects = await self._stream.subjects(f"{self._root}.*.*.part")
        return {sys.intern(subject[len(self._root) + 1 :].removesuffix(".part")) for subject in subjects}

    async def has_removal_mark(self) -> bool:
        return await self._read(_REMOVAL_MARK) is not None

    async def mark_removal(self) -> int:
        return await self._write(_REMOVAL_MARK, encode(Envelope(FORMAT)))

    async def remove_parts(self, keys: list[str], mark: int) -> None:
        """Remove what was stored of them before the mark, and then the mark."""
        for key in keys:
            await self._purge(f"{key}.>", mark)
        await self._purge(_REMOVAL_MARK, mark)

    async def begin(self, record: FileRecord) -> None:
        await self._write(f"{record.key}.{record.draft}.open", encode(record), _ONLY_IF_NEW)

    async def add_chunk(self, record: FileRecord, number: int, data: bytes) -> bool:
        """False if there is one already, which stays."""
        subject = f"{record.key}.{record.draft}.{number}"
        return await self._write(subject, encode(FileChunk(FORMAT, data)), _ONLY_IF_NEW) > 0

    async def commit(self, record: FileRecord) -> bool:
        """Make the file visible. False if another draft got there first."""
        seq = await self._write(_record_subject(record.key), encode(_stamped(record)), _ONLY_IF_NEW)
        if record.draft:
            await self.close_draft(record)
        return seq > 0

    async def close_draft(self, record: FileRecord) -> None:
        """Remove the draft's mark, and its chunks too unless they have become the file."""
        whole = await self.find(record.key)
        last = "open" if whole and whole.record.draft == record.draft else "*"
        await self._purge(f"{record.key}.{record.draft}.{last}")

    async def renew(self, filed: Filed) -> None:
        """Make the file the newest."""
        await self._write(f"{filed.record.key}.whole", encode(_stamped(filed.record)))
        await self._stream.delete(filed.seq)

    async def remove(self, filed: Filed) -> None:
        """Remove the file, unless it has been renewed since this record."""
        record = filed.record
        if record.draft and (newest := await self.find(record.key)) and newest.seq == filed.seq:
            await self._purge(f"{record.key}.>")
        else:
            await self._stream.delete(filed.seq)

    async def forget(self, job: str) -> None:
        # Looking is cheaper than a purge, which a cluster has to replicate.
        if await self._read(f"job-{job}.>", 0):
            await self._purge(f"job-{job}.>")

    def files(self, after: int = 0) -> AsyncIterator[Filed]:
        """The oldest first."""
        return self._records("*.*.whole", after)

    def drafts(self) -> AsyncIterator[Filed]:
        return self._records("*.*.*.open", 0)

    async def _records(self, subject: str, after: int) -> AsyncIterator[Filed]:
        while stored := await self._read(subject, after):
            after = stored.seq
            yield self._filed(stored)

    def _filed(self, stored: Stored) -> Filed:
        record = unpack(FileRecord, stored.data, self._stream.name, stored.seq)
        if record.key.startswith(_OLD_UPLOAD) and not record.owners:
            record = replace(record, owners=tuple(sorted(self._old_owners[record.sha256])) or (NOBODY,))
        return Filed(stored.seq, record)

    @cached_property
    def _old_owners(self) -> defaultdict[str, set[str]]:
        """By hash. A job that came in this term may only have copied the hash."""
        owners = defaultdict(set)
        for job in self._state.jobs.values():
            for sha256 in uploads_of(job) if job.order <= self._last_inherited else ():
                owners[sha256].add(job.owner)
        return owners

    async def _read(self, subject: str, after: int | None = None, to_serve: bool = False) -> Stored | None:
        """The next message after a sequence, or else the last."""
        subject = f"{self._root}.{subject}"
        async with self._calls:
            if to_serve and (stored := await self._stream.glance(subject, after)):
                return stored
            read = self._stream.last_on(subject) if after is None else self._stream.next_on(subject, after)
            return await unless(read, NO_STREAM)

    async def _write(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        """The sequence, or 0 if it had to be new and is not."""
        try:
            async with self._calls:
                return await self._stream.publish(f"{self._root}.{subject}", data, headers)
        except JetStreamError as error:
            if error.number == _NOT_NEW:
                return 0
            if error.number == _UNDECIDED:
                raise ClusterError("an earlier write of the file is still on its way", "busy") from None
            if self._space.is_to_blame(error):
                raise ClusterError(
                    f"the cluster cannot store it, since {self._space.explain(error)}", "store_full"
                ) from None
            self._provided = False  # Someone may have deleted the stream.
            raise

    async def _purge(self, subject: str, through: int = 0) -> None:
        await self._stream.purge(f"{self._root}.{subject}", through, is_large=True)


def _stamped(record: FileRecord) -> FileRecord:
    return replace(record, at=time.time())

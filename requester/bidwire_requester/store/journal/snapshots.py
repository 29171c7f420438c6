"""Snapshots of the requester's state, in chunks, and the trimming of the journal that they allow.

A chunk's subject is `snapshots.SEQUENCE.ID.COUNT.INDEX`, so one listing of the subjects shows which
snapshots are whole, and nothing is ever overwritten.
"""

import re
import secrets
import zlib
from collections import Counter
from typing import NamedTuple

import msgspec

from bidwire_requester.store.envelopes import FORMAT, DamagedStore, Snapshot, SnapshotChunk, unpack
from bidwire_requester.store.jetstream import Stream, concurrently
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MALFORMED, encode

CHUNK_BYTES = 512 * 1024
_CHUNK_SUBJECT = re.compile(r".*\.snapshots\.([0-9]+)\.(\w+)\.([0-9]+)\.[0-9]+")


class SnapshotName(NamedTuple):
    sequence: int
    id: str
    chunks: int


class Snapshots:
    def __init__(self, connection: Connection, subjects: Subjects) -> None:
        self._root = subjects.store("snapshots")
        self.stream = Stream(connection, subjects.stream("snapshots"), f"{self._root}.>")
        self._damaged: set[SnapshotName] = set()

    async def survey(self) -> tuple[list[SnapshotName], list[SnapshotName]]:
        """The whole snapshots, newest first, and the others."""
        found: Counter[SnapshotName] = Counter()
        for subject in (await self.stream.state(with_subjects=True)).subjects:
            if match := _CHUNK_SUBJECT.fullmatch(subject):
                found[SnapshotName(int(match[1]), match[2], int(match[3]))] += 1
            elif stored := await self.stream.last_on(subject):
                unpack(SnapshotChunk, stored.data, self.stream.name, stored.seq)
                raise DamagedStore(self.stream.name, f"{subject} is not the subject of a snapshot")
        whole = {name for name, count in found.items() if count == name.chunks} - self._damaged
        return sorted(whole, reverse=True), sorted(found.keys() - whole)

    async def read(self, name: SnapshotName) -> Snapshot | None:
        """None if it is damaged, or was removed meanwhile."""
        subjects = self.chunk_subjects(name)
        messages = [stored for stored in await concurrently(self.stream.last_on, subjects) if stored]
        if len(messages) < name.chunks:
            return None
        try:
            chunks = [unpack(SnapshotChunk, stored.data, self.stream.name, stored.seq) for stored in messages]
            whole = b"".join(chunk.data for chunk in chunks)
            if zlib.crc32(whole) == chunks[0].checksum:
                return msgspec.msgpack.decode(whole, type=Snapshot)
        except (DamagedStore, *MALFORMED):
            pass
        self.distrust(name)
        return None

    def chunk_subjects(self, name: SnapshotName) -> list[str]:
        return [f"{self._subject(name)}.{index}" for index in range(name.chunks)]

    def distrust(self, name: SnapshotName) -> None:
        """Never count this one among the two that are kept."""
        self._damaged.add(name)

    async def write(self, snapshot: Snapshot) -> None:
        whole = encode(snapshot)
        checksum = zlib.crc32(whole)
        starts = range(0, len(whole), CHUNK_BYTES)
        subject = self._subject(SnapshotName(snapshot.sequence, secrets.token_hex(6), len(starts)))
        # One at a time, so that a journal entry never queues behind more than one chunk.
        for index, start in enumerate(starts):
            chunk = SnapshotChunk(FORMAT, checksum, whole[start : start + CHUNK_BYTES])
            await self.stream.publish(f"{subject}.{index}", encode(chunk))

    async def tidy(self, journal: Stream, through: int) -> None:
        """Of the snapshots up to `through`, keep the newest two, and trim the journal to the older.

        A deposed leader needs no fence for this. Its successor's snapshots all lie beyond `through`,
        and whatever it removes is covered by a snapshot that it keeps.
        """
        whole, others = await self.survey()
        whole = [name for name in whole if name.sequence <= through]
        for name in whole[2:] + [name for name in others if name.sequence <= through]:
            await self.stream.purge(f"{self._subject(name)}.*")
        if len(whole) >= 2:
            # The snapshot's own entry stays, so that the journal is never empty.
            await journal.trim(whole[1].sequence - 1)

    def _subject(self, name: SnapshotName) -> str:
        return f"{self._root}.{name.sequence}.{name.id}.{name.chunks}"

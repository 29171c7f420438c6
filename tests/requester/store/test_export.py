"""A backup's copy of the store, while files come and go and the journal is trimmed."""

import contextlib

import msgspec
import pytest

from bidwire_requester.state.durable import State
from bidwire_requester.store import export
from bidwire_requester.store.envelopes import DamagedStore, Entry, Snapshot, SnapshotChunk
from bidwire_requester.store.export import export_store, stream_of
from bidwire_requester.store.provision import provide
from bidwire_requester.store.refill import refill_store
from bidwire_shared.wire import encode
from tests.requester.store.rig import SUBJECTS, lead, running

pytestmark = pytest.mark.anyio
decode = msgspec.msgpack.decode


class Copy(list):
    add = list.append

    @contextlib.contextmanager
    def undone_on_error(self):
        size = len(self)
        try:
            yield
        except Exception:
            del self[size:]
            raise

    def of(self, stream):
        return [message for message in self if message.stream == stream]

    def records(self):
        """As a replay would find them."""
        chunks = (decode(message.data, type=SnapshotChunk) for message in self.of("snapshots"))
        newest = max((decode(chunk.data, type=Snapshot) for chunk in chunks), key=lambda one: one.sequence)
        later = [message for message in self.of("journal") if message.seq > newest.sequence]
        assert [message.seq - newest.sequence for message in later] == list(range(1, len(later) + 1))
        return decode(newest.state) + [decode(message.data, type=Entry).payload for message in later]


@pytest.mark.parametrize("read", range(4))
async def test_every_file_that_the_copied_journal_names_is_in_the_copy(connection, monkeypatch, read):
    leader, files = await lead(connection), stream_of(connection, SUBJECTS, "files")
    await provide(files, 1)
    stored, reads, plain_read = [], [], export._read

    async def replace_files():
        """In the requester's order. Two snapshots trim the journal."""
        for _ in range(2):
            stored.append(name := str(len(stored)))
            await files.publish(f"{SUBJECTS.store('files')}.{name}", name.encode())
            await leader.append(f"+{name}".encode())
            if gone := stored[-3:-2]:
                await leader.append(f"-{gone[0]}".encode())
                await files.purge(f"{SUBJECTS.store('files')}.{gone[0]}")
            await leader.snapshot()

    async def disturbed_read(stream, after, through):
        if stream.name.endswith(("files", "journal")):
            reads.append(stream.name)
            if len(reads) in (read, read + 1):
                await replace_files()
        async for message in plain_read(stream, after, through):
            yield message

    monkeypatch.setattr(export, "_read", disturbed_read)
    async with running(leader.term.keep):
        await replace_files()
        await export_store(connection, SUBJECTS, copy := Copy())
    records = copy.records()
    named = {one[1:] for one in records if one[:1] == b"+" and b"-" + one[1:] not in records}
    assert len(named) == 2 and named <= {message.data for message in copy.of("files")}


async def test_a_trimmed_journal_is_refilled_at_its_own_sequences(connection):
    leader, journal = await lead(connection), stream_of(connection, SUBJECTS, "journal")
    async with running(leader.term.keep):
        for _ in range(3):
            await leader.append(*[encode([])] * 30)
            await leader.snapshot(State().snapshot())
    await export_store(connection, SUBJECTS, copy := Copy())
    before = await journal.state()
    for name in ("journal", "snapshots"):
        await stream_of(connection, SUBJECTS, name).call("DELETE", {})
    await refill_store(connection, SUBJECTS, copy, 0)
    assert (await journal.state()).first_seq == before.first_seq > 1
    successor = (await lead(connection, records=State())).term.leader
    assert successor.cluster == leader.term.leader.cluster and successor.epoch > 10**9


async def test_a_journal_with_a_hole_gives_no_backup(connection):
    await (await lead(connection)).append(b"a", b"b")
    await stream_of(connection, SUBJECTS, "journal").delete(2)
    with pytest.raises(DamagedStore):
        await export_store(connection, SUBJECTS, Copy())

import random

import pytest

from bidwire_requester.store.envelopes import FORMAT, Snapshot, SnapshotChunk
from bidwire_requester.store.journal.snapshots import CHUNK_BYTES, Snapshots
from bidwire_shared.errors import ClusterError
from bidwire_shared.wire import encode
from tests.nats_cluster import until
from tests.requester.store.rig import (
    SUBJECTS,
    Requester,
    everything,
    lead,
    lose_next_ack,
    running,
    stream,
    tuned,
)

pytestmark = pytest.mark.anyio


async def with_snapshots(connection, count):
    """A stopped leader, whose journal has snapshots at entries 3, 5, 7 and so on, then one more entry."""
    leader = await lead(connection)
    async with running(leader.term.keep):
        for number in range(count):
            await leader.append(random.Random(number).randbytes(CHUNK_BYTES), b"%d" % number)
            await leader.snapshot()
        await leader.append(b"tail")
    return leader


async def kept(connection):
    whole, others = await Snapshots(connection, SUBJECTS).survey()
    return [name.sequence for name in whole], [name.sequence for name in others]


async def first_chunk(connection, sequence):
    subjects = (await stream(connection, "snapshots").state(with_subjects=True)).subjects
    return min(subject for subject in subjects if f".snapshots.{sequence}." in subject)


async def spoil(connection, sequence, data=None):
    data = data or encode(SnapshotChunk(FORMAT, 0, b"rot"))
    await stream(connection, "snapshots").publish(await first_chunk(connection, sequence), data)


async def test_two_snapshots_are_kept_and_the_journal_is_trimmed_to_the_older(connection):
    leader = await with_snapshots(connection, 3)
    assert await kept(connection) == ([7, 5], [])
    assert (await stream(connection, "journal").state()).first_seq == 5
    again = await lead(connection)
    assert again.records.items == leader.records.items
    assert (again.records.loads, again.records.applied) == (1, 1)
    assert (again.term.leader.cluster, again.term.leader.epoch) == (leader.term.leader.cluster, 2)


async def test_snapshots_of_one_entry_leave_the_journal_usable(connection):
    leader = await lead(connection)
    async with running(leader.term.keep):
        for _ in range(3):
            await leader.snapshot()
        await leader.append(b"a")
    assert (await lead(connection)).records.items == [b"a"]


@pytest.mark.parametrize("harm", ["checksum", "envelope", "missing"])
async def test_the_older_snapshot_stands_in_for_a_damaged_one(connection, harm):
    leader = await with_snapshots(connection, 3)
    if harm == "missing":
        await stream(connection, "snapshots").purge(await first_chunk(connection, 7))
    else:
        await spoil(connection, 7, b"\xc1" if harm == "envelope" else None)
    again = await lead(connection)
    assert again.records.items == leader.records.items
    async with running(again.term.keep):
        await again.snapshot()
    assert await kept(connection) == ([9, 5], [])


async def test_the_older_snapshot_stands_in_for_one_that_does_not_load(connection):
    leader = await with_snapshots(connection, 1)
    async with running(leader.term.keep):
        await leader.snapshot(b"\xc1")
    assert (await lead(connection)).records.items == leader.records.items


async def test_an_untrimmed_journal_stands_in_for_the_only_snapshot(connection):
    leader = await with_snapshots(connection, 1)
    await spoil(connection, 3)
    assert (await lead(connection)).records.items == leader.records.items


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        ("both", "no sound snapshot"),
        ("snapshots", "no sound snapshot"),
        ("journal", "ends before entry 5"),
        ("newer", "Upgrade Bidwire"),
        ("newer layout", "Upgrade Bidwire"),
    ],
)
async def test_a_store_that_cannot_be_restored_is_refused_untouched(connection, harm, words):
    await with_snapshots(connection, 2)
    newer = encode({"version": FORMAT + 1})
    if harm == "both":
        await spoil(connection, 3)
        await spoil(connection, 5)
    elif harm == "newer":
        await spoil(connection, 5, newer)
    elif harm == "newer layout":
        await stream(connection, "snapshots").publish(SUBJECTS.store("snapshots.index"), newer)
    else:
        await stream(connection, harm).call("DELETE", {})
    before = await everything(connection)
    with pytest.raises(ClusterError, match=words):
        await lead(connection)
    assert await everything(connection) == before


async def test_a_half_written_snapshot_is_cleaned_up_and_taken_again(connection, monkeypatch):
    leader = await lead(connection, tuned(takeover_s=0.01, snapshot_floor_bytes=0))
    async with running(leader.term.keep):
        await leader.append(b"x" * CHUNK_BYTES)
        lose_next_ack(monkeypatch)
        await leader.snapshot()
        assert await kept(connection) == ([], [2])
        assert leader.term.wants_snapshot
        await leader.snapshot()
    assert await kept(connection) == ([2], [])


async def test_a_snapshot_is_wanted_once_the_journal_outweighs_the_last_one(connection):
    leader = await lead(connection, tuned(snapshot_floor_bytes=50_000))
    async with running(leader.term.keep):
        assert not leader.term.wants_snapshot
        await leader.append(b"x" * 200_000)
        assert leader.term.wants_snapshot
        leader.term.start_snapshot(encode(leader.records.items))
        assert not leader.term.wants_snapshot
        await leader.snapshot()
        await leader.append(b"x" * 100_000)
        assert not leader.term.wants_snapshot
        await leader.append(b"x" * 100_000)
        assert leader.term.wants_snapshot
    assert (await lead(connection, tuned(snapshot_floor_bytes=50_000))).term.wants_snapshot


async def test_heartbeats_alone_come_to_want_a_snapshot(connection):
    leader = await lead(connection, tuned(heartbeat_s=0.001, snapshot_floor_bytes=50_000))
    async with running(leader.term.keep):
        await until(lambda: leader.term.wants_snapshot)
    assert (await stream(connection, "journal").state()).last_seq > 10


async def test_a_standby_that_fell_behind_a_trim_reloads(nats_server, connect):
    leader = await lead(await connect(nats_server))
    behind = await connect(nats_server)
    standby = Requester(behind)
    await standby.standing_by.wait()
    await behind.close()
    async with running(leader.term.keep):
        for number in range(3):
            await leader.append(b"%d" % number, b"more")
            await leader.snapshot()
        await leader.append(b"tail")
        await behind.open()
        await until(lambda: standby.records.items == leader.records.items)
    assert (await standby.leads()).records.loads == 1


async def test_a_deposed_leaders_late_snapshot_and_trim_do_no_harm(connection):
    old = await with_snapshots(connection, 2)
    new = await lead(connection)
    async with running(new.term.keep):
        for payload in (b"a", b"b"):
            await new.append(payload)
            await new.snapshot()
    late, journal = Snapshots(connection, SUBJECTS), stream(connection, "journal")
    for sequence in (5, 6):
        await late.write(Snapshot(old.term.leader, sequence, encode(old.records.items[: sequence - 1])))
        await late.tidy(journal, sequence)
    assert await kept(connection) == ([9, 8, 6, 5], [])
    assert (await journal.state()).first_seq == 8
    assert (await lead(connection)).records.items == new.records.items

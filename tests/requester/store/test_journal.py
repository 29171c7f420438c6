import asyncio
import shutil

import anyio
import msgspec
import pytest

from bidwire_requester.store.envelopes import FORMAT, Entry
from bidwire_requester.store.jetstream import JetStreamError, Stream
from bidwire_requester.store.journal.term import Deposed
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode
from tests.nats_cluster import until
from tests.requester.store.rig import (
    SUBJECTS,
    Records,
    Requester,
    everything,
    lead,
    lose_next_ack,
    running,
    stream,
    tuned,
)

pytestmark = pytest.mark.anyio


async def restart(connection, **options):
    """Lead again, as after the death of the process that led on this connection."""
    await connection.unsubscribe(SUBJECTS.leader_ping)
    return await lead(connection, **options)


async def reaches(connection, sequence):
    return (await stream(connection, "journal").state()).last_seq >= sequence


async def test_a_restart_replays_everything_and_leads_at_once(connection):
    first = await lead(connection)
    await first.append(b"", b"x" * MAX_MESSAGE_BYTES, *(b"%d" % n for n in range(100)))
    second = await restart(connection)
    assert second.records.items == first.records.items
    assert (first.term.leader.epoch, second.term.leader.epoch) == (1, 2)
    assert second.term.leader.cluster == first.term.leader.cluster
    assert not first.standing_by.is_set() and not second.standing_by.is_set()


async def test_an_oversize_payload_is_refused_before_it_can_close_the_connection(connection):
    leader = await lead(connection)
    with pytest.raises(ValueError, match="over the limit"):
        await leader.append(b"x" * 2**20)
    await leader.append(b"fine")


async def test_two_prefixes_share_a_server(connection):
    one, other = await lead(connection), await lead(connection, subjects=Subjects("other"))
    await one.append(b"one")
    await other.append(b"other")
    assert one.term.leader.cluster != other.term.leader.cluster
    assert (await restart(connection)).records.items == [b"one"]


async def test_of_requesters_that_start_together_one_leads(nats_server, connect):
    requesters = [Requester(connection) for connection in [await connect(nats_server) for _ in range(4)]]
    await until(lambda: all(one.taking.done() or one.standing_by.is_set() for one in requesters))
    assert [one.taking.result().leader.epoch for one in requesters if one.taking.done()] == [1]
    for one in requesters:
        one.taking.cancel()


async def test_a_standby_follows_and_takes_over_when_the_leader_stops(nats_server, connect):
    leader = await lead(await connect(nats_server))
    async with running(leader.term.keep):
        standby = Requester(await connect(nats_server))
        await standby.standing_by.wait()
        await leader.append(b"a", b"b")
        await until(lambda: standby.records.items == [b"a", b"b"])
        assert not standby.taking.done()
    assert (await standby.leads()).term.leader.epoch == 2


async def test_heartbeats_hold_a_standby_back_and_reach_no_replica(nats_server, connect, connection):
    leader = await lead(connection, tuned(heartbeat_s=0.05))
    async with running(leader.term.keep):
        standby = Requester(await connect(nats_server), tuned(takeover_s=0.8))
        await until(lambda: reaches(connection, 30))
        assert not standby.taking.done() and standby.records.items == []
        standby.taking.cancel()


async def test_a_silent_leader_is_deposed_and_none_of_its_writes_land(nats_server, connect, connection):
    silent = await lead(connection)
    successor = await lead(await connect(nats_server), tuned(takeover_s=0.1))
    assert successor.standing_by.is_set()
    # Sent together, the second and third would pass the fence.
    writes = await asyncio.gather(*(silent.term.append(b"late") for _ in range(3)), return_exceptions=True)
    assert [type(outcome) for outcome in writes] == [Deposed] * 3
    with pytest.raises(Deposed):
        await silent.term.keep()
    assert (await stream(connection, "journal").state()).last_seq == 2
    await successor.append(b"on")


async def test_an_idle_leader_learns_from_its_heartbeat_that_it_is_deposed(nats_server, connect):
    paused = await lead(await connect(nats_server), tuned(heartbeat_s=0.05))
    await lead(await connect(nats_server), tuned(takeover_s=0.1))
    with pytest.raises(Deposed, match="taken over"):
        await paused.term.keep()


async def test_heartbeats_and_appends_take_turns_and_send_only_the_safe_fence(connection, monkeypatch):
    real, sent, flying = Stream.publish, [], []

    async def watched(self, subject, data, headers=None):
        assert not flying
        flying.append(data)
        sent.append(headers)
        try:
            return await real(self, subject, data, headers)
        finally:
            flying.clear()

    monkeypatch.setattr(Stream, "publish", watched)
    leader = await lead(connection, tuned(heartbeat_s=0.0001))
    async with running(leader.term.keep):
        while len(sent) < len(leader.records.items) + 20:
            await leader.append(b"%d" % len(sent))
            await anyio.sleep(0.001)
    assert sent == [{"Nats-Expected-Last-Sequence": str(n)} for n in range(len(sent))]


@pytest.mark.parametrize("lands", [True, False])
async def test_a_write_without_an_answer_is_stored_once(connection, monkeypatch, lands):
    leader = await lead(connection)
    lost = lose_next_ack(monkeypatch, lands)
    await leader.append(b"once", b"next")
    with pytest.raises(JetStreamError, match="wrong last sequence"):
        await stream(connection, "journal").publish(*lost[0])
    assert (await restart(connection)).records.items == [b"once", b"next"]


async def test_a_heartbeat_cut_short_does_not_cost_the_last_append(connection):
    leader = await lead(connection)
    await stream(connection, "journal").publish(SUBJECTS.store("journal"), encode(Entry(FORMAT, 1, b"beat")))
    await leader.append(b"last")
    assert (await restart(connection)).records.items == [b"last"]


async def test_a_cancelled_append_ends_the_term(nats_server, connection):
    leader = await lead(connection)
    nats_server.kill()
    with anyio.move_on_after(0.05):
        await leader.append(b"unknown")
    with pytest.raises(Deposed, match="cancelled"):
        await leader.append(b"builds on it")


async def test_an_outage_loses_no_append_and_is_not_silence(nats_server, connect):
    leader = await lead(await connect(nats_server))
    standby = Requester(await connect(nats_server), tuned(takeover_s=1.5, vacant_s=1000))
    await leader.append(b"before")
    await until(lambda: standby.records.items)
    nats_server.kill()
    with anyio.move_on_after(1.6):
        await asyncio.shield(appending := asyncio.create_task(leader.append(b"during")))
    nats_server.start()
    await appending
    await until(lambda: standby.records.items == [b"before", b"during"])
    await leader.append(b"after")
    standby.taking.cancel()


async def test_a_leader_whose_store_was_wiped_stops_leading(nats_server, connection):
    leader = await lead(connection, tuned(heartbeat_s=0.1))
    nats_server.kill()
    shutil.rmtree(nats_server.folder / "jetstream")
    nats_server.start()
    with pytest.raises(Deposed, match="lost its entries"):
        await leader.append(b"nowhere")


async def test_a_standby_notices_that_the_journal_lost_what_it_had_read(nats_server, connect, connection):
    await (await lead(connection)).append(b"lost")
    standby = Requester(await connect(nats_server))
    await standby.standing_by.wait()
    await stream(connection, "journal").call("DELETE", {})
    with pytest.raises(ClusterError, match="has lost entry 2"):
        await standby.leads()


async def test_an_entry_of_an_older_epoch_is_not_applied(connection):
    await lead(connection)
    await restart(connection)
    journal = stream(connection, "journal")
    await journal.publish(journal.subject, encode(Entry(FORMAT, 1, b"id", b"stale")))
    assert (await restart(connection)).records.items == []


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (encode({"version": FORMAT + 1, "epoch": "new"}), "newer_store", "Upgrade Bidwire"),
        (b"\xc1 not a message", "damaged_store", "message 3 cannot be read"),
        (b"", "damaged_store", "message 3 cannot be read"),
        (encode(Entry(FORMAT, 7, b"id", b"x")), "damaged_store", "never claimed"),
    ],
)
async def test_a_newer_or_damaged_journal_is_refused_untouched(connection, data, code, words):
    await (await lead(connection)).append(b"a")
    await stream(connection, "journal").publish(SUBJECTS.store("journal"), data)
    before = await everything(connection)
    with pytest.raises(ClusterError, match=words) as refusal:
        await restart(connection, replicas=3)
    assert refusal.value.code == code
    assert await everything(connection) == before


async def test_a_payload_that_the_replica_cannot_read_is_damage(connection):
    class Strict(Records):
        def apply(self, payload):
            msgspec.msgpack.decode(payload, type=int)

    await (await lead(connection)).append(b"\xc1")
    with pytest.raises(ClusterError, match="entry 2 cannot be read"):
        await restart(connection, records=Strict())


@pytest.mark.parametrize(("seq", "words"), [(1, "starts at entry 2"), (3, "entry 3 is missing")])
async def test_a_replay_never_passes_a_gap(connection, seq, words):
    await (await lead(connection)).append(b"a", b"b", b"c")
    await stream(connection, "journal").call("MSG.DELETE", {"seq": seq})
    before, records = await everything(connection), Records()
    with pytest.raises(ClusterError, match=words):
        await restart(connection, records=records)
    assert b"c" not in records.items
    assert await everything(connection) == before

from datetime import UTC, datetime

import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.store.bids.bid_store import BidStream
from bidwire_requester.store.jetstream import NO_ANSWER, JetStreamError, Stream
from bidwire_requester.store.journal.term import Deposed
from bidwire_requester.store.logs.log_store import LogStore
from bidwire_requester.store.provision import patiently
from bidwire_requester.store.space import Space
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.messages import LogChunk
from tests.nats_cluster import until
from tests.requester.store.rig import SUBJECTS, Requester, everything, lead, running, stream, tuned

pytestmark = pytest.mark.anyio
CHUNK = LogChunk("job", 0, 1, "stdout", 0, b"x" * 800_000)


async def open_bulk(connection, replicas):
    # More than the servers have, so that they must refuse it.
    config = Config(replicas=replicas, keep_logs_bytes=2**40)
    logs, bids = LogStore(connection, SUBJECTS, config), BidStream(connection, SUBJECTS, config)
    await logs.open()
    await bids.open()
    return logs, bids


async def test_the_store_outlives_its_leading_server_and_then_its_requester(nats_cluster, connect):
    connection = await connect(nats_cluster)
    tuning = tuned(heartbeat_s=3, vacant_s=5)
    leader = await lead(connection, tuning, replicas=3)
    logs, bids = await open_bulk(connection, 3)
    await logs.append([CHUNK])
    standby = Requester(await connect(nats_cluster), tuned(vacant_s=1), replicas=3)
    await standby.standing_by.wait()
    async with running(leader.term.keep):
        for number in range(3):
            await leader.append(b"%d" % number * 800_000)
            await leader.snapshot()
        nats_cluster.servers[(await stream(connection, "journal").info()).cluster.leader].kill()
        await leader.append(*(b"%d" % number for number in range(20)))
    await standby.leads()
    assert standby.records.items == leader.records.items
    with pytest.raises(Deposed):
        await leader.append(b"late")
    await standby.append(b"on")
    chunks = (await patiently(lambda: logs.read("job", 0, 0)))[0]
    assert b"".join(chunk.data for chunk in chunks) == CHUNK.data
    bids.add([BidEvent(datetime.now(UTC), "asked")])
    page = await patiently(lambda: bids.read(api.ReadBids(last=10)))
    assert [event.event for event in page.events] == ["asked"]


async def test_the_room_for_files_and_logs_is_measured_on_a_cluster_too(nats_cluster, connect, monkeypatch):
    monkeypatch.setattr("bidwire_requester.store.space._PROBE_AGAIN_S", 0)
    connection = await connect(nats_cluster)
    await lead(connection, replicas=3)
    space = Space(connection, SUBJECTS, Config(replicas=3))

    async def is_measured():
        return 80 * 2**30 <= (await space.measure()).total_bytes <= 100 * 2**30

    await until(is_measured)


async def test_no_file_waits_for_a_measurement_that_gets_no_answer(monkeypatch):
    asked = []

    async def unanswered(_, verb, *rest):
        asked.append(verb)
        raise JetStreamError("no answer", NO_ANSWER)

    monkeypatch.setattr(Stream, "call", unanswered)
    space = Space(None, SUBJECTS, Config(replicas=3))
    assert [(await space.measure()).spare_bytes > 2**40 for _ in range(2)] == [True, True]
    assert len(asked) == 1


async def test_more_replicas_reach_existing_streams(nats_cluster, connect):
    connection = await connect(nats_cluster)
    first = await lead(connection)
    async with running(first.term.keep):
        await first.append(b"a")
        await (await open_bulk(connection, 1))[0].append([CHUNK])
    second = await lead(connection, replicas=3)
    logs, _ = await open_bulk(connection, 3)
    await second.append(b"b")
    streams = await patiently(lambda: everything(connection))
    assert [config["num_replicas"] for config, _ in streams] == [3] * 4
    assert streams[2][0]["max_bytes"] < 50 * 2**30
    assert second.records.items == [b"a", b"b"]
    chunks = (await patiently(lambda: logs.read("job", 0, 0)))[0]
    assert b"".join(chunk.data for chunk in chunks) == CHUNK.data

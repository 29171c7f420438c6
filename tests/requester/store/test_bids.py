import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.store.bids import bid_search
from bidwire_requester.store.bids.bid_store import BUFFER_EVENTS, BidStream
from bidwire_requester.store.envelopes import FORMAT
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.api import ReadBids
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.wire import encode
from tests.nats_cluster import until
from tests.requester.store.rig import SUBJECTS, everything, lose_next_ack, running, stream

pytestmark = pytest.mark.anyio
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


async def opened(connection, **settings):
    bids = BidStream(connection, SUBJECTS, Config(**settings))
    await bids.open()
    return bids


@pytest.fixture
async def bids(connection):
    return await opened(connection)


def event(number, job="j", node="n", reason=None):
    return BidEvent(NOON, "bid", job, node, tasks=number, reason=reason)


def numbers(page):
    return ["gap" if one.event == "gap" else one.tasks for one in page.events]


async def history(bids, job=None, node=None, last=100_000, since=None):
    return numbers(await bids.read(ReadBids(job, node, None, last), since))


async def store_singly(bids, events):
    for one in events:
        bids.add([one])
        await history(bids, last=0)


async def test_history_is_filtered_and_has_what_was_just_added(bids):
    await store_singly(bids, [event(0, "a", "x"), event(1, "b", "x")])
    bids.add([event(2, "a", "y"), event(3, "x", "a")])
    assert await history(bids) == [0, 1, 2, 3]
    assert await history(bids, job="a") == [0, 2]
    assert await history(bids, node="x") == [0, 1]
    assert await history(bids, job="a", node="y") == [2]
    assert await history(bids, last=3) == [1, 2, 3]
    assert await history(bids, last=0) == []


async def test_a_follower_is_woken_by_its_own_events_alone(bids):
    async with running(bids.run):
        cursor = (await bids.read(ReadBids("a", None, None, 10, 0.01))).cursor
        following = asyncio.create_task(bids.read(ReadBids("a", None, cursor, 10, 30)))
        await store_singly(bids, [event(0, "b")])
        bids.add([event(1, "a")])
        page = await following
        assert numbers(page) == [1]
        assert numbers(await bids.read(ReadBids("a", None, page.cursor, 10, 0.01))) == []


async def test_a_clean_stop_stores_everything_in_batches_and_leaves_no_gap(bids, connection):
    async with running(bids.run):
        for number in range(2500):
            bids.add([event(number)])
    assert (await stream(connection, "bids").state()).last_seq == 5
    assert await history(await opened(connection)) == list(range(2500))


async def test_a_crash_leaves_a_gap_even_before_the_first_flush(bids, connection):
    async with running(bids.run):
        bids.add([event(0)])
    (await opened(connection)).add([event(1)])
    after = await opened(connection)
    after.add([event(2)])
    assert await history(after, job="j") == [0, "gap", 2]


async def test_overload_leaves_one_gap_where_events_were_dropped(bids):
    for _ in range(3):
        bids.add([event(0)] * (BUFFER_EVENTS - 1))
    await history(bids, last=0)
    bids.add([event(1)])
    assert await history(bids) == [*[0] * BUFFER_EVENTS, "gap", 1]


async def test_a_short_outage_loses_nothing(bids, nats_server, connection):
    async with running(bids.run):
        nats_server.kill()
        bids.add([event(0)])
        with pytest.raises(ClusterError):
            await history(bids)
        nats_server.start()
        await until(lambda: connection.client.is_connected)
        bids.add([event(1)])
    assert await history(bids) == [0, 1]


async def test_a_batch_whose_ack_was_lost_is_stored_once(bids, monkeypatch):
    lost = lose_next_ack(monkeypatch)
    async with running(bids.run):
        bids.add([event(0)])
        await until(lambda: lost)
    assert await history(bids) == [0]


async def test_an_event_that_cannot_be_stored_costs_only_itself(bids):
    bids.add([event(0), event(1, reason="\ud800"), event(2), event(2**70), event(4, reason="x" * 2**20)])
    bids.add([event(5, reason="\N{GRINNING FACE}" * 1000)] * 500)
    assert await history(bids) == [0, "gap", 2, "gap", "gap", *[5] * 500]


async def test_a_cursor_that_retention_has_passed_gives_a_gap(connection):
    bids = await opened(connection, keep_bids_bytes=2**20)
    cursor = (await bids.read(ReadBids(None, None, None, 0, 0))).cursor
    await store_singly(bids, [event(number, reason="x" * 400_000) for number in range(4)])
    page = await bids.read(ReadBids(None, None, cursor, 0, 0))
    assert numbers(page) == ["gap", 2, 3]
    assert numbers(await bids.read(ReadBids(None, None, page.cursor, 0, 0))) == []
    assert numbers(await bids.read(ReadBids(None, None, page.cursor + 100, 0, 0))) == ["gap", 2, 3]


async def test_a_search_stops_at_its_bound_and_says_so(bids, monkeypatch):
    await store_singly(bids, [event(0, "old")] + [event(1)] * 60)
    since = datetime.now(UTC)
    bids.add([event(2, "old")])
    assert await history(bids, job="old") == [0, 2]
    monkeypatch.setattr(bid_search, "SCAN_MESSAGES", 24)
    assert await history(bids, job="old") == ["gap", 2]
    assert await history(bids, job="old", since=since) == [2]
    page = await bids.read(ReadBids("old", None, 0, 0, 0))
    assert (numbers(page), page.cursor) == ([0], 24)
    assert numbers(await bids.read(ReadBids("old", None, page.cursor, 0, 30))) == [2]


async def test_bids_of_a_newer_format_are_refused_untouched(bids, connection):
    await stream(connection, "bids").publish(SUBJECTS.store("bids"), encode({"version": FORMAT + 1}))
    before = await everything(connection)
    with pytest.raises(ClusterError, match="Upgrade Bidwire"):
        await opened(connection, keep_bids_s=1)
    assert await everything(connection) == before


async def test_an_old_auction_is_found_by_its_time_behind_more_than_a_search_reads(bids, monkeypatch):
    monkeypatch.setattr(bid_search, "SCAN_MESSAGES", 1)
    monkeypatch.setattr(bid_search, "_STORING", timedelta())
    await store_singly(bids, [BidEvent(datetime.now(UTC), "bid", tasks=n, auction=str(n)) for n in range(3)])
    until = datetime.now(UTC).timestamp()
    await store_singly(bids, map(event, range(3 * bid_search.WINDOW)))
    assert numbers(await bids.read(ReadBids(auction="1"))) == ["gap"]
    assert numbers(await bids.read(ReadBids(auction="1", until=until))) == [1]

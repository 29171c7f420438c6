import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.store.bids.bid_store import BidStream
from bidwire_requester.store.space import Space
from bidwire_shared.errors import ClusterError
from tests.requester.store.rig import SUBJECTS, lead, stream

pytestmark = pytest.mark.anyio


async def open_bids(connection, **settings):
    await BidStream(connection, SUBJECTS, Config(**settings)).open()


async def limits(connection):
    config = (await stream(connection, "bids").info()).config
    return config["max_age"] / 1e9, config["max_bytes"]


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({"jetstream": None}, "has no JetStream"),
        (
            {"settings": "accounts { A { users [{user: a}] }, B { jetstream: on } }\nno_auth_user: a"},
            "has no JetStream",
        ),
        ({"settings": "max_payload: 64KB"}, "max_payload"),
    ],
)
async def test_a_server_that_cannot_hold_the_store_is_named_as_the_cause(
    custom_server, connect, server, words
):
    with pytest.raises(ClusterError, match=words):
        await lead(await connect(custom_server(**server)))


@pytest.mark.parametrize("used", [False, True])
async def test_three_replicas_on_one_server_are_refused(connection, used):
    if used:
        await lead(connection)
        await connection.unsubscribe(SUBJECTS.leader_ping)
    with pytest.raises(ClusterError, match="`replicas` is at most"):
        await lead(connection, replicas=3)
    assert (await lead(connection)).term.leader.epoch == 1 + used


async def test_changed_retention_reaches_an_existing_stream(connection):
    await open_bids(connection)
    assert await limits(connection) == (0, Config().keep_bids_bytes)
    await open_bids(connection, keep_bids_s=10**6, keep_bids_bytes=2**30)
    assert await limits(connection) == (10**6, 2**30)


async def test_on_a_small_server_the_other_streams_leave_room_for_the_journal(custom_server, connect):
    connection = await connect(custom_server(jetstream="max_file_store: 16MB"))
    leader = await lead(connection)
    await open_bids(connection)
    assert (await limits(connection))[1] <= 16 * 2**20 / 3
    space = Space(connection, SUBJECTS, Config())
    total, spare = await space.measure()
    assert 15 * 2**20 <= total <= 16 * 2**20 and spare <= total * 3 / 4
    await leader.append(*[b"x" * 500_000] * 10)
    assert (await space.measure()).spare_bytes <= spare - 5_000_000

import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.store.envelopes import FORMAT
from bidwire_requester.store.logs.log_store import BLOCK_TASKS, HEAD_BYTES, LogStore
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.wire import encode
from tests.requester.store.rig import SUBJECTS, everything, stream

pytestmark = pytest.mark.anyio


@pytest.fixture
async def logs(connection):
    store = LogStore(connection, SUBJECTS, Config())
    await store.open()
    return store


def chunk(job, index, data=b"hello\n", offset=0):
    return LogChunk(job, index, 1, "stdout", offset, data)


async def test_output_comes_back_by_job_and_task_and_from_a_cursor(logs):
    first = [chunk("a", 0), chunk("a", 1, bytes(range(256))), chunk("a", 999_999)]
    await logs.append([*first, chunk("b", 0)])
    chunks, cursor, more = await logs.read("a", None, 0)
    assert (chunks, more) == (first, False)
    assert (await logs.read("a", 1, 0))[0] == [first[1]]
    assert await logs.read("a", None, cursor) == ([], cursor, False)
    await logs.append([])
    await logs.append([chunk("a", 0, offset=6)])
    assert (await logs.read("a", None, cursor))[0] == [chunk("a", 0, offset=6)]


async def test_tasks_share_messages_and_one_is_read_without_the_others(logs, connection):
    await logs.append([chunk("big", index) for index in range(40 * BLOCK_TASKS)])
    assert (await stream(connection, "logs").state()).last_seq == 40
    sent = connection.client.stats["out_msgs"]
    assert (await logs.read("big", 5000, 0))[0] == [chunk("big", 5000)]
    assert await logs.read("quiet", None, 0) == ([], 0, False)
    assert connection.client.stats["out_msgs"] - sent == 4


async def test_much_output_is_split_and_paged_in_order(logs):
    written = [chunk("a", 0, bytes([number]) * 300_000, number * 300_000) for number in range(20)]
    await logs.append(written)
    read, cursor, more = [], 0, True
    while more:
        page, cursor, more = await logs.read("a", 0, cursor)
        assert sum(len(one.data) for one in page) < 2_400_000
        read += page
    assert [one.offset for one in read] == [0, HEAD_BYTES, *(one.offset for one in written[1:])]
    assert b"".join(one.data for one in read) == b"".join(one.data for one in written)


async def test_forgetting_a_job_leaves_the_others(logs):
    await logs.append([chunk("a", 0), chunk("a", 5000), chunk("ab", 0)])
    await logs.forget(["a", "never-printed"])
    assert (await logs.read("a", None, 0))[0] == []
    assert (await logs.read("ab", None, 0))[0] == [chunk("ab", 0)]


async def test_output_that_was_not_stored_is_an_error(logs, nats_server, connection):
    with pytest.raises(ClusterError):
        await logs.append([chunk("a", 0, b"x" * 2**21)])
    await logs.append([chunk("a", 0)])
    nats_server.kill()
    with pytest.raises(ClusterError):
        await logs.append([chunk("a", 0), chunk("b", 0)])


async def test_output_of_a_newer_format_is_refused_untouched(logs, connection):
    await stream(connection, "logs").publish(SUBJECTS.store("logs.a.0"), encode({"version": FORMAT + 1}))
    before = await everything(connection)
    with pytest.raises(ClusterError, match="Upgrade Bidwire"):
        await LogStore(connection, SUBJECTS, Config(keep_logs_s=1)).open()
    with pytest.raises(ClusterError, match="Upgrade Bidwire"):
        await logs.read("a", None, 0)
    assert await everything(connection) == before


async def test_reading_each_task_asks_the_server_for_each_message_once(logs, connection):
    for index in range(20):
        await logs.append([chunk("a", index)])
    sent = connection.client.stats["out_msgs"]
    for index in range(20):
        assert (await logs.read_short("a", index, {"stdout": 6, "stderr": 0}))[0] == [chunk("a", index)]
    assert connection.client.stats["out_msgs"] - sent == 20


async def test_a_read_that_is_repeated_gives_what_has_come_since_and_not_what_has_gone(logs):
    written = [chunk("a", 0, bytes(HEAD_BYTES)), chunk("a", 0, offset=HEAD_BYTES)]
    for count, one in enumerate(written, 1):
        await logs.append([one])
        assert (await logs.read("a", 0, 0))[0] == written[:count]
    await logs.jobs["a"].heads["0"].clear()
    assert (await logs.read("a", 0, 0))[0] == written[1:]

import contextlib
import random
from collections import defaultdict

import anyio
import msgspec
import pytest

from bidwire_node.keeper.link import log_path
from bidwire_node.keeper.protocol import Identity
from bidwire_node.logs import cursor, shipper
from bidwire_node.logs.shipper import LogShipper
from bidwire_shared.protocol.messages import LogBatch
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MAX_MESSAGE_BYTES

pytestmark = pytest.mark.anyio
NODE = "host.example"
MIB = 2**20


class Rig:
    """A shipper's folder, and a requester that stores what it is sent. A task's index is its seq."""

    def __init__(self, address, folder):
        self.address, self.folder = address, folder
        self.stored, self.batches, self.shipped = defaultdict(bytearray), [], []
        self.answer = lambda: b""
        self.connection = Connection(address)

    async def listen(self):
        await self.connection.subscribe(Subjects().up_logs(subject_id(NODE)), self._store)
        await self.connection.open()

    async def _store(self, message):
        chunks = msgspec.msgpack.decode(message.data, type=LogBatch).chunks
        self.batches.append((len(message.data), chunks))
        answer = self.answer()
        for chunk in chunks if answer == b"" else ():
            self.stored[chunk.index, chunk.stream][chunk.offset : chunk.offset + len(chunk.data)] = chunk.data
        if answer is not None:
            await self.connection.publish(message.reply, answer)

    @contextlib.asynccontextmanager
    async def shipping(self):
        self.shipper = LogShipper(self.address, NODE, self.folder, self.shipped.append)
        async with anyio.create_task_group() as group:
            group.start_soon(self.shipper.run)
            yield
            group.cancel_scope.cancel()

    def wrote(self, seq, stdout=b"", stderr=b"", final=True, told=None, job="j" * 64):
        for stream, data in (("stdout", stdout), ("stderr", stderr)):
            if data:
                log_path(self.folder, seq, stream).parent.mkdir(parents=True, exist_ok=True)
                log_path(self.folder, seq, stream).write_bytes(data)
        self.shipper.grew(seq, Identity(job, seq, 1), told or len(stdout), len(stderr), final)


@pytest.fixture
async def rig(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(shipper, "RETRY_S", 0.01)
    rig = Rig(Address(nats_server.url), tmp_path)
    await rig.listen()
    yield rig
    await rig.connection.close()


async def until(condition):
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.005)


async def test_output_arrives_as_it_grows_and_the_end_is_reported_once(rig):
    async with rig.shipping():
        rig.wrote(1, b"one", final=False)
        await until(lambda: rig.stored[1, "stdout"] == b"one")
        assert rig.shipped == []
        rig.wrote(1, b"one two", b"\xff")
        await until(lambda: rig.shipped)
    assert (rig.shipped, rig.stored) == ([1], {(1, "stdout"): b"one two", (1, "stderr"): b"\xff"})


async def test_a_flood_shares_its_batches_with_many_small_attempts(rig):
    flood = random.Random(1).randbytes(8 * MIB)
    async with rig.shipping():
        rig.wrote(0, flood)
        for seq in range(1, 601):
            rig.wrote(seq, b"out %d" % seq, b"err")
        await until(lambda: len(rig.shipped) == 601)
    assert rig.shipped[-1] == 0
    assert rig.stored[0, "stdout"] == flood
    assert all(rig.stored[seq, "stdout"] == b"out %d" % seq for seq in range(1, 601))
    assert {chunk.index for _, chunks in rig.batches[2:] for chunk in chunks} == {0}
    assert max(size for size, _ in rig.batches) <= MAX_MESSAGE_BYTES


async def test_a_batch_is_repeated_until_the_reply_is_empty(rig, monkeypatch):
    monkeypatch.setattr(shipper, "REPLY_S", 0.2)
    answers = iter([None, b"not now"])
    rig.answer = lambda: next(answers, b"")
    async with rig.shipping():
        rig.wrote(1, b"kept")
        await until(lambda: rig.shipped)
    assert rig.stored[1, "stdout"] == b"kept"


async def test_a_server_with_no_requester_has_stored_nothing(rig):
    await rig.connection.close()
    replies = []
    async with rig.shipping():
        on_reply = rig.shipper._on_reply

        async def overhear(message):
            replies.append(message)
            await on_reply(message)

        rig.shipper._on_reply = overhear
        rig.wrote(1, b"kept")
        await until(lambda: len(replies) > 1)
        assert rig.shipped == []
        await rig.listen()
        await until(lambda: rig.shipped)
    assert rig.stored[1, "stdout"] == b"kept"


async def test_an_outage_holds_up_only_attempts_with_output(rig, nats_server):
    rig.answer = lambda: None
    async with rig.shipping():
        rig.wrote(1, b"kept")
        await until(lambda: rig.batches)
        nats_server.kill()
        rig.wrote(2)
        await until(lambda: rig.shipped == [2])
        rig.answer = lambda: b""
        nats_server.start()
        await until(lambda: rig.shipped == [2, 1])
    assert rig.stored[1, "stdout"] == b"kept"


async def test_a_missing_short_or_unreadable_log_ends_where_it_is_lost(rig, monkeypatch):
    monkeypatch.setattr(cursor, "PATIENCE_S", 0.05)
    log_path(rig.folder, 3, "stdout").mkdir(parents=True)
    async with rig.shipping():
        rig.wrote(1, b"half", told=8, final=False)
        await until(lambda: rig.stored[1, "stdout"] == b"half")
        rig.wrote(1, b"half", told=8)
        rig.wrote(2, told=8)
        rig.wrote(3, told=8)
        await until(lambda: len(rig.shipped) == 3)
    assert [rig.stored[seq, "stdout"] for seq in (1, 2, 3)] == [b"half", b"", b""]


async def test_what_is_stored_is_freed_and_a_restarted_agent_goes_on_after_it(rig):
    output, path = random.Random(2).randbytes(7 * MIB), log_path(rig.folder, 1, "stdout")
    async with rig.shipping():
        rig.wrote(1, output, final=False)
        await until(lambda: len(rig.stored[1, "stdout"]) == len(output))
        await until(lambda: path.stat().st_blocks * 512 < 2 * MIB)
    rig.batches.clear()
    with path.open("ab") as log:
        log.write(b"end")
    for restarts in 1, 2:
        async with rig.shipping():
            rig.wrote(1, told=len(output) + 3)
            await until(lambda restarts=restarts: len(rig.shipped) == restarts)
    assert rig.stored[1, "stdout"] == output + b"end"
    assert rig.batches[0][1][0].offset > 5 * MIB

"""Retention against a real server, with a disk of any size."""

import time
from types import SimpleNamespace

import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.logs.log_retention import LogRetention
from bidwire_requester.store.logs.log_store import HEAD_BYTES, LogStore
from bidwire_requester.store.provision import provide
from bidwire_requester.store.space import Room
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.wire import encode
from tests.requester.store.conftest import connect, connection  # noqa: F401
from tests.requester.store.rig import SUBJECTS, stream

pytestmark = pytest.mark.anyio
MIB = 2**20


class Rig:
    def __init__(self, link):
        self.link, self.jobs, self.room = link, {}, Room(64 * MIB, 48 * MIB)

    async def measure(self):
        return self.room

    async def start(self, **settings):
        """As a new leader does, up to the end of its first check."""
        config = Config(**settings)
        self.store = LogStore(self.link, SUBJECTS, config)
        await self.store.open()
        context = StoreContext(self.link, SUBJECTS, config, self, self, None, self._journal)
        self.retention = LogRetention(self.store, context)
        await self.retention.check()

    async def _journal(self, record):
        if record.job in self.jobs:
            self.jobs[record.job].logs_removed = record.reason

    def job(self, name, owner="ann"):
        made = SimpleNamespace(id=name, owner=owner, order=len(self.jobs), logs_removed="", ended_at=None)
        return self.jobs.setdefault(name, made)

    async def print(self, job, size, tasks=(0,), owner="ann", name="stdout", start=0):
        self.job(job, owner)
        for offset in range(start, start + size, 100_000):
            data = bytes(min(100_000, start + size - offset))
            await self.store.append([LogChunk(job, task, 1, name, offset, data) for task in tasks])
            await self.retention.grew(len(data) * len(tasks))

    async def kept(self, job, task=0, name="stdout"):
        """The ranges of offsets."""
        spans, cursor, more = [], 0, True
        while more:
            chunks, cursor, more = await self.store.read(job, task, cursor)
            for chunk in (chunk for chunk in chunks if chunk.stream == name):
                start = spans.pop()[0] if spans and spans[-1][1] == chunk.offset else chunk.offset
                spans.append((start, chunk.offset + len(chunk.data)))
        return spans

    async def stored_bytes(self):
        return (await stream(self.link, "logs").state()).bytes


@pytest.fixture
async def rig(connection):  # noqa: F811
    return Rig(connection)


async def test_a_large_log_loses_its_middle_and_no_smaller_one_loses_anything(rig):
    await rig.start()
    await rig.print("other", MIB, owner="bob")
    await rig.print("job", 300_000, tasks=[1])
    await rig.print("job", 200_000, name="stderr")
    await rig.print("job", 20 * MIB)
    head, end = await rig.kept("job")
    assert (head, end[1]) == ((0, HEAD_BYTES), 20 * MIB)
    assert await rig.kept("other") == [(0, MIB)]
    assert await rig.kept("job", 1) == [(0, 300_000)]
    assert await rig.kept("job", name="stderr") == [(0, 200_000)]
    assert 6 * MIB < await rig.stored_bytes() < 9 * MIB
    assert "an eighth of the store's disk (8MiB)" in rig.jobs["job"].logs_removed
    assert not rig.jobs["other"].logs_removed


async def test_a_new_leader_knows_the_sizes_from_a_few_messages(rig):
    await rig.start()
    await rig.print("job", 12 * MIB)
    sizes, received = await rig.retention.sizes(), rig.link.client.stats["in_bytes"]
    await rig.start(keep_logs_bytes=2**30)
    assert await rig.retention.sizes() == sizes
    assert sizes["job"] == pytest.approx(await rig.stored_bytes(), rel=0.01)
    assert rig.link.client.stats["in_bytes"] - received < MIB


async def test_many_small_logs_cost_whoever_holds_most(rig):
    await rig.start(keep_logs_bytes=2 * MIB)
    await rig.print("bobs", 10_000, range(20), "bob")
    for number in range(30):
        await rig.print(f"anns{number}", 10_000, range(10))
    assert await rig.kept("bobs") == await rig.kept("anns29") == [(0, 10_000)]
    assert await rig.kept("anns0") == []
    assert "keep_logs_size (2MiB)" in rig.jobs["anns0"].logs_removed
    assert await rig.stored_bytes() < 2 * MIB


async def test_a_disk_that_something_else_filled_stops_the_growth_and_no_more(rig):
    await rig.start()
    await rig.print("sweep", 10_000, range(300))
    await rig.print("long", MIB)
    rig.room, before = Room(64 * MIB, 0), await rig.stored_bytes()
    await rig.retention.check()
    assert await rig.stored_bytes() == before
    assert rig.retention.takes_more
    await rig.print("flood", 10 * MIB)
    assert not rig.retention.takes_more
    assert await rig.stored_bytes() < before + 2 * MIB
    assert await rig.kept("sweep", 299) == [(0, 10_000)]
    assert "nearly full" in rig.jobs["flood"].logs_removed
    rig.room = Room(64 * MIB, 8 * MIB)
    await rig.retention.check()
    assert rig.retention.takes_more


async def test_only_a_setting_removes_for_age_and_then_only_the_old_part(rig, monkeypatch):
    await rig.start()
    with monkeypatch.context() as patch:
        long_ago = time.time() - 400 * 86400
        patch.setattr(time, "time", lambda: long_ago)
        await rig.print("job", 500_000)
    await rig.print("job", 500_000, start=500_000)
    await rig.start()
    assert await rig.kept("job") == [(0, 1_000_000)]
    await rig.start(keep_logs_s=86400)
    assert await rig.kept("job") == [(500_000, 1_000_000)]
    assert "keep_logs_for" in rig.jobs["job"].logs_removed


async def test_output_that_outlived_its_job_goes(rig):
    await rig.start()
    await rig.print("forgotten", 100_000)
    await rig.print("known", 5)
    del rig.jobs["forgotten"]
    await rig.start()
    assert (await rig.kept("forgotten"), await rig.kept("known")) == ([], [(0, 5)])


async def test_format_1_is_kept_whole_loses_its_limits_and_can_be_added_to(rig):
    old = stream(rig.link, "logs")
    await provide(old, 1, max_bytes=64 * MIB, max_age=7 * 86400 * 10**9)
    for offset in range(0, 10_000_000, 500_000):
        chunks = [LogChunk("old", 0, 1, "stdout", offset, bytes(500_000))]
        await old.publish(SUBJECTS.store("logs.old.0"), encode({"version": 1, "chunks": chunks}))
    rig.job("old")
    await rig.start()
    await rig.print("old", 5, start=10_000_000)
    received = rig.link.client.stats["in_bytes"]
    await rig.start()
    assert rig.link.client.stats["in_bytes"] - received < MIB
    assert await rig.kept("old") == [(0, 10_000_005)]
    assert (await rig.retention.sizes())["old"] == pytest.approx(10_000_000, rel=0.01)
    config = (await old.info()).config
    assert (config["max_bytes"], config["max_age"]) == (-1, 0)

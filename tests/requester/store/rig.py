"""What the store's tests share: a replica that is a list, and short ways to lead and to look."""

import asyncio
import contextlib

import anyio
import msgspec

from bidwire_requester.config.settings import Config
from bidwire_requester.store.jetstream import NO_ANSWER, JetStreamError, Stream
from bidwire_requester.store.journal.election import take_lead
from bidwire_requester.store.journal.term import Tuning
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.wire import encode
from tests.nats_cluster import until

SUBJECTS = Subjects()
# Nothing happens by the clock unless a test shortens it.
CALM = Tuning(heartbeat_s=1000, takeover_s=1000, vacant_s=0.05, poll_s=0.02)


def tuned(**changes):
    return msgspec.structs.replace(CALM, **changes)


class Records:
    def __init__(self):
        self.items = []
        self.loads = 0
        self.applied = 0

    def load(self, snapshot):
        self.items = msgspec.msgpack.decode(snapshot, type=list[bytes])
        self.loads += 1

    def apply(self, payload):
        self.items.append(payload)
        self.applied += 1


class Requester:
    """Starts to take the lead at once."""

    def __init__(self, connection, tuning=CALM, subjects=SUBJECTS, records=None, **config):
        self.records = records or Records()
        self.standing_by = asyncio.Event()
        self.term = None
        self.taking = asyncio.create_task(
            take_lead(connection, subjects, Config(**config), self.records, self.standing_by.set, tuning)
        )

    async def leads(self):
        self.term = await self.taking
        return self

    async def append(self, *payloads):
        for payload in payloads:
            await self.term.append(payload)
            self.records.items.append(payload)

    async def snapshot(self, state=None):
        """Write a snapshot, and wait until the tidying after it is done."""
        self.term.start_snapshot(state or encode(self.records.items))
        await until(lambda: self.term._snapshot is None)


async def lead(connection, *args, **options):
    return await Requester(connection, *args, **options).leads()


@contextlib.asynccontextmanager
async def running(function):
    async with anyio.create_task_group() as group:
        group.start_soon(function)
        await anyio.lowlevel.checkpoint()
        yield
        group.cancel_scope.cancel()


def stream(connection, name):
    subject = SUBJECTS.store(name) + (".>" if name in ("snapshots", "logs") else "")
    return Stream(connection, SUBJECTS.stream(name), subject)


async def everything(connection):
    """All that JetStream holds for Bidwire, to show that nothing was touched."""
    infos = [await stream(connection, name).info() for name in ("journal", "snapshots", "logs", "bids")]
    return [info and (info.config, info.state) for info in infos]


def lose_next_ack(monkeypatch, lands=True):
    """The next write gets no answer, as in an outage. Returns a list that then holds its arguments."""
    real, lost = Stream.publish, []

    async def publish(self, *args):
        if lost:
            return await real(self, *args)
        lost.append(args)
        if lands:
            await real(self, *args)
        raise JetStreamError("no answer", NO_ANSWER)

    monkeypatch.setattr(Stream, "publish", publish)
    return lost

"""A requester's `Transfers` on a real NATS server, with clients and nodes."""

import asyncio
import contextlib
import os
import random
import time

import pytest

from bidwire_requester.config.settings import Config
from bidwire_requester.server.transfers import Transfers
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job, Task
from bidwire_requester.state.records import ResultsFetched
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.jetstream import Stream
from bidwire_requester.store.space import Space
from bidwire_shared.errors import ClusterError
from bidwire_shared.files import transfer_link
from bidwire_shared.files.archive import Archive, Place
from bidwire_shared.files.folder_transfer import receive_folder, send_folder
from bidwire_shared.files.packing import Packed, pack_folder
from bidwire_shared.files.safe_paths import list_tree
from bidwire_shared.files.transfer_link import TransferLink
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection

SUBJECTS = Subjects()
MIB = 2**20


class Cut(Exception):
    pass


class Link(TransferLink):
    async def send(self, folder, result=None, progress=lambda _: None):
        await send_folder(self, folder, result, progress)
        return folder.sha256

    async def receive(self, file, target):
        await receive_folder(self, file, Place.at(target))


class Rig:
    """The node `a` runs task 0 of each job that `add_job` makes."""

    def __init__(self, server, folder):
        self.server, self.folder, self.address = server, folder, Address(server.url)
        self.state, self.serving = State(), None
        self.client, self.other = (
            Link(self.address, SUBJECTS.client_files(n), SUBJECTS.client_inbox(n), 30)
            for n in ("me", "other")
        )
        self.a, self.b = (Link(self.address, SUBJECTS.up_files(n), SUBJECTS.node_inbox(n)) for n in "ab")
        self.looking = Connection(self.address)
        self.stream = Stream(self.looking, SUBJECTS.stream("files"), SUBJECTS.store("files.>"))

    async def serve(self, **config):
        """Start a requester, in place of any that runs."""

        async def confirm():
            pass

        async def journal(record):
            self.state.record(record)

        async def run():
            connection = Connection(self.address)
            await connection.open(patient=True)
            settings = Config(store_folder=self.folder, **config)
            space = Space(connection, SUBJECTS, settings)
            context = StoreContext(connection, SUBJECTS, settings, self.state, space, confirm, journal)
            self.transfers = Transfers(context, connection, self._ran)
            try:
                await self.transfers.run()
            finally:
                await connection.close()

        await self.stop()
        self.serving = asyncio.create_task(run())

    async def stop(self):
        if self.serving:
            self.serving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self.serving

    async def aclose(self):
        await self.stop()
        for link in self.client, self.other, self.a, self.b:
            await link.aclose()
        await self.looking.close()

    def _ran(self, node, job, index, number, rank):
        return (node, index, number) == ("a", 0, 1) and job in self.state.jobs

    def add_job(self, name, *hashes, owner="me"):
        self.state.last_order = order = self.state.last_order + 1
        spec = JobSpec(inputs=tuple(Input("upload:/a", sha256, sha256=sha256) for sha256 in hashes))
        self.state.jobs[name] = Job(name, owner, spec, order, time.time(), {})
        self.state.live.setdefault("a", {})[order] = attempt = Attempt(name, 0, 1, "a", order)
        self.state.jobs[name].tasks[0] = Task("running", [attempt])
        return self.state.jobs[name]

    async def add_result(self, name, size, owner="me", fetched=False):
        job = self.add_job(name, owner=owner)
        await self.a.send(self.archive(size), Result(name, 0, 1))
        job.ended_at = time.time()
        self.state.record(ResultsFetched(name, [(0, 1)] if fetched else []))
        return job.tasks[0].attempts[0]

    def archive(self, size, seed=0, whole=False):
        """The last release sent every folder `whole`."""
        path = self.folder / f"{size}-{seed}"
        path.write_bytes(random.Random(seed).randbytes(size))
        listing = list_tree(self.folder, {"": path.name})
        return Packed(archive := Archive(listing), archive.sha256(), []) if whole else pack_folder(listing)

    async def read(self, link, file):
        target = self.folder / os.urandom(4).hex()
        await link.receive(file, target)
        return target.read_bytes()

    async def has(self, key):
        return await self.stream.last_on(SUBJECTS.store(f"files.{key}.whole")) is not None


@pytest.fixture
async def rig(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer_link, "_SILENCE_S", 0.5)
    monkeypatch.setattr(transfer_link, "_PAUSE_S", 0.01)
    async with contextlib.aclosing(Rig(nats_server, tmp_path)) as made:
        await made.looking.open()
        await made.serve()
        yield made


@contextlib.contextmanager
def refused(code):
    with pytest.raises(ClusterError) as caught:
        yield caught
    assert caught.value.code == code, caught.value.message


def cut_after(size):
    def progress(done):
        if done >= size:
            raise Cut

    return progress

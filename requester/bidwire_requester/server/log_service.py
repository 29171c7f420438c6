"""Takes the tasks' output from the nodes into the store, and serves it to clients."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup
from nats.aio.msg import Msg

from bidwire_requester.api import views
from bidwire_requester.machine import Requester
from bidwire_requester.server.watchers import Watchers, until
from bidwire_requester.state.entities import Job
from bidwire_requester.state.records import LogsRemoved
from bidwire_requester.store.log_retention import LogRetention
from bidwire_requester.store.log_subject import size_of
from bidwire_requester.store.logs import LogStore
from bidwire_requester.store.space import Space
from bidwire_requester.store.term import Deposed
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogBatch
from bidwire_shared.protocol.subjects import Subjects, sender_of, subject_id
from bidwire_shared.protocol.views import LogPage
from bidwire_shared.runtime.daemon_log import get_logger
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MALFORMED, clip

# Each node has one batch in flight, so this bounds the memory that output takes here.
_MAX_BATCHES = 32
_decode = msgspec.msgpack.Decoder(LogBatch).decode


class LogService:
    """`confirm` proves that this requester still leads. `journal` returns once its record is stored."""

    def __init__(
        self,
        store: Connection,
        public: Connection,
        subjects: Subjects,
        machine: Requester,
        space: Space,
        watchers: Watchers,
        confirm: Callable[[], Awaitable[None]],
        journal: Callable[[LogsRemoved], Awaitable[None]],
    ) -> None:
        self._public, self._subjects, self._machine = public, subjects, machine
        self._space, self._watchers, self._confirm = space, watchers, confirm
        cluster = machine.cluster
        self._store = LogStore(store, subjects, cluster.config)
        self._retention = LogRetention(self._store, cluster.state, cluster.config, space, journal)
        self._batches = 0

    async def open(self) -> None:
        await self._store.open()

    async def run(self) -> NoReturn:
        async with anyio.create_task_group() as tasks:
            await self._public.subscribe(self._subjects.up_logs("*"), partial(self._receive, tasks))
            await self._retention.run()
        raise AssertionError("the task group swallows no error")

    async def sizes(self) -> dict[str, int]:
        """How many bytes each job's output takes in the store, by the job's id."""
        return await self._retention.sizes()

    async def forget(self, jobs: list[str]) -> None:
        # After a failure, retention finds what is left.
        with contextlib.suppress(ClusterError):
            await self._store.forget([subject_id(job) for job in jobs])

    async def read(self, job: Job, request: api.ReadLogs) -> LogPage:
        deadline, cursor = time.monotonic() + request.wait_s, request.cursor
        tasks = None if request.task is None else ((request.task, request.task + 1),)
        while True:
            with self._watchers.watching([job]) as changed:
                # Output is stored before its task ends, so what has ended by now is all there.
                ended = views.has_ended(self._machine.cluster, job, tasks)
                chunks, cursor, more = await self._store.read(job.id, request.task, cursor)
                if chunks or more or ended or time.monotonic() >= deadline:
                    return LogPage(chunks, cursor, more, ended and not more, job.logs_removed or None)
                await until(changed, deadline)

    async def _receive(self, tasks: TaskGroup, message: Msg) -> None:
        sender = sender_of(message.subject)
        if not message.reply.startswith(f"{self._subjects.node_inbox(sender)}."):
            return _dropped(message, "its reply subject is not in its sender's inbox")
        if self._batches >= _MAX_BATCHES or not self._retention.takes_more:
            return await self._public.publish(message.reply, b"busy")
        try:
            batch = _decode(message.data)
        except MALFORMED as error:
            return _dropped(message, str(error))
        self._batches += 1
        tasks.start_soon(self._take, sender, batch, message.reply)
        return None

    async def _take(self, sender: str, batch: LogBatch, reply: str) -> None:
        chunks = [
            chunk for chunk in batch.chunks if self._machine.ran(sender, chunk.job, chunk.index, chunk.number)
        ]
        answer = b""
        try:
            if len(chunks) < len(batch.chunks):
                # The node drops what is acknowledged, and these may be attempts that a successor awarded.
                await self._confirm()
            await self._store.append(chunks)
            self._watchers.notify({chunk.job for chunk in chunks})
            await self._retention.grew(sum(map(size_of, chunks)))
        except Deposed:
            return
        except ClusterError as error:
            self._space.note_failure(error)
            answer = b"not stored"
        finally:
            self._batches -= 1
        await self._public.publish(reply, answer)


def _dropped(message: Msg, why: str) -> None:
    get_logger().warning("dropped a malformed message", subject=message.subject, error=clip(why))

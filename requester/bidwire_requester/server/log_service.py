"""Takes the tasks' output and measured use from the nodes into the store, and serves it to clients."""

import time
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskGroup
from nats.aio.msg import Msg

from bidwire_requester.api import views
from bidwire_requester.api.use import take_report
from bidwire_requester.server.watchers import Watchers
from bidwire_requester.state.entities import Job
from bidwire_requester.state_machine import Requester
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.journal.term import Deposed
from bidwire_requester.store.logs.log_retention import LogRetention
from bidwire_requester.store.logs.log_store import HEAD_BYTES, LogStore
from bidwire_requester.store.logs.log_subject import size_of
from bidwire_requester.store.series import SeriesStore
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogBatch, UseReport
from bidwire_shared.protocol.subjects import sender_of
from bidwire_shared.protocol.views import LogPage
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.incoming import decoded, replies_to

# Each node has one batch in flight, so this bounds the memory that output takes here.
_MAX_BATCHES = 32
_decode = msgspec.msgpack.Decoder(LogBatch).decode


class LogService:
    def __init__(
        self, context: StoreContext, public: Connection, machine: Requester, watchers: Watchers
    ) -> None:
        self._context, self._public, self._machine, self._watchers = context, public, machine, watchers
        self._subjects = context.subjects
        self.store = LogStore(context.connection, context.subjects, context.config)
        self.retention = LogRetention(self.store, context)
        self.series = SeriesStore(context.connection, context.subjects, context.config)
        self._batches = 0

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            await self._public.subscribe(self._subjects.up_logs("*"), partial(self._receive, tasks))
            await self.retention.run()

    async def read(self, job: Job, request: api.ReadLogs) -> LogPage:
        deadline, cursor = time.monotonic() + request.wait_s, request.cursor
        tasks = None if request.task is None else ((request.task, request.task + 1),)
        while True:
            with self._watchers.watching([job], deadline) as changed:
                # Output is stored before its task ends, so what has ended by now is all there.
                ended = views.has_ended(self._machine.cluster, job, tasks)
                if ended and not cursor and request.task is not None and (sizes := _short(job, request.task)):
                    chunks, cursor, more = await self.store.read_short(job.id, request.task, sizes)
                else:
                    chunks, cursor, more = await self.store.read(job.id, request.task, cursor)
                if chunks or more or ended or time.monotonic() >= deadline:
                    return LogPage(chunks, cursor, more, ended and not more, job.logs_removed or None)
                await changed.wait()

    async def seek(self, job: Job, request: api.SeekLogs) -> int:
        if request.rest_of is None:
            return await self.store.end()
        return await self.store.cursor_before_last(job.id, request.rest_of, request.last_bytes)

    async def read_part(self, job: Job, request: api.ReadLogPart) -> LogPage:
        part, cursor, until = request.part, request.cursor, request.until
        if isinstance(part, api.LogStream):
            chunks, cursor, more = await self.store.read_rest(job.id, part, cursor, until)
        elif isinstance(part, api.LogEnds):
            chunks, cursor, more = await self.store.read_ends(job.id, part, cursor, until)
        else:
            tasks = range(part.first, part.first + part.count)
            chunks, cursor, more = await self.store.read_heads(job.id, tasks, cursor, until)
        return LogPage(chunks, cursor, more, False, job.logs_removed or None)

    async def _receive(self, tasks: TaskGroup, message: Msg) -> None:
        sender = sender_of(message.subject)
        if not replies_to(message, self._subjects.node_inbox(sender)):
            return
        if self._batches >= _MAX_BATCHES or not self.retention.takes_more:
            await self._public.publish(message.reply, b"busy")
        elif batch := decoded(message, _decode):
            self._batches += 1
            tasks.start_soon(self._take, sender, batch, message.reply)

    async def _take(self, sender: str, batch: LogBatch, reply: str) -> None:
        chunks = [
            it for it in batch.chunks if self._machine.ran(sender, it.job, it.index, it.number, it.rank)
        ]
        answer = b""
        try:
            if batch.use and not await self._take_use(sender, batch.use):
                answer = b"not stored"
            if len(chunks) < len(batch.chunks):
                # The node drops what is acknowledged, and these may be attempts that a successor awarded.
                await self._context.confirm()
            await self.store.append(chunks)
            self._watchers.notify({chunk.job for chunk in chunks})
            await self.retention.grew(sum(map(size_of, chunks)))
        except Deposed:
            return
        except ClusterError as error:
            self._context.space.note_failure(error)
            answer = b"not stored"
        finally:
            self._batches -= 1
        await self._public.publish(reply, answer)

    async def _take_use(self, sender: str, report: UseReport) -> bool:
        """A failure here holds up no output, and so is not noted as the store's."""
        take_report(self._machine.cluster, sender, report)
        ran = partial(self._machine.ran, sender)
        try:
            await self.series.put(
                [it for it in report.histories if ran(it.job, it.index, it.number, it.rank)]
            )
        except ClusterError:
            return False
        return True


def _short(job: Job, index: int) -> dict[str, int] | None:
    """The sizes of an ended task's streams, if it ran once, on one node, and printed a little."""
    attempts = job.tasks[index].attempts if index in job.tasks else []
    if len(attempts) != 1 or job.spec.nodes > 1:
        return None
    sizes = {"stdout": attempts[0].stdout_bytes, "stderr": attempts[0].stderr_bytes}
    return sizes if 0 < max(sizes.values()) <= HEAD_BYTES else None

"""Serves the nodes' and clients' requests to store and read files, and says who may do which."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup
from nats.aio.msg import Msg

from requester.config import Config
from requester.durable.records import ResultPublished, StoreRecord
from requester.durable.state import State
from requester.store.file_intake import IDLE_S, Intake
from requester.store.files import FileStore, result_key, upload_key
from requester.store.term import Deposed
from shared.connection import Connection
from shared.errors import ClusterError
from shared.logs import get_logger
from shared.subjects import Subjects, sender_of, subject_id
from shared.transfer import Answer, CheckSize, FileRequest, Get, Put, Report, Result, Upload, chunk_size
from shared.wire import MALFORMED, clip, encode

# Each request in hand may hold a chunk, so these bound the memory that files take here.
_MAX_REQUESTS = 96
_MAX_REQUESTS_EACH = 32
_BUSY = encode(Answer(code="busy", message="the requester is busy with other files"))
_decode = msgspec.msgpack.Decoder(FileRequest).decode
_log = get_logger()


class Transfers:
    """`ran` says whether an attempt was a sender's. `confirm` proves that this requester still leads."""

    def __init__(
        self,
        store: Connection,
        public: Connection,
        subjects: Subjects,
        config: Config,
        state: State,
        ran: Callable[[str, str, int, int], bool],
        confirm: Callable[[], Awaitable[None]],
        journal: Callable[[StoreRecord], Awaitable[None]],
    ) -> None:
        self._journal = journal
        self._public, self._subjects, self._config = public, subjects, config
        self._state, self._ran, self._confirm = state, ran, confirm
        self._store = FileStore(store, subjects, config)
        self._intake = Intake(self._store, state, config, confirm)
        self._in_hand: Counter[str] = Counter()
        self._node_names: dict[str, str] = {}

    async def run(self) -> NoReturn:
        async with anyio.create_task_group() as tasks:
            await self._public.subscribe(self._subjects.up_files("*"), partial(self._receive, tasks, True))
            await self._public.subscribe(
                self._subjects.client_files("*"), partial(self._receive, tasks, False)
            )
            while True:
                await anyio.sleep(min(max(self._config.keep_files_s / 10, 0.5), 5 * IDLE_S))
                try:
                    await self._intake.retention.sweep()
                except ClusterError as error:
                    _log.warning("cannot remove old files yet", cause=error.message)
        raise AssertionError("the task group swallows no error")

    async def forget(self, jobs: list[str]) -> None:
        """Remove these jobs' results. What an outage leaves behind goes with its age."""
        with contextlib.suppress(ClusterError):
            if await self._store.used():
                for job in jobs:
                    await self._store.forget(job)

    async def _receive(self, tasks: TaskGroup, from_node: bool, message: Msg) -> None:
        sender = sender_of(message.subject)
        inbox = self._subjects.node_inbox(sender) if from_node else self._subjects.client_inbox(sender)
        if not message.reply.startswith(f"{inbox}."):
            return _dropped(message, "its reply subject is not in its sender's inbox")
        if self._in_hand.total() >= _MAX_REQUESTS or self._in_hand[inbox] >= _MAX_REQUESTS_EACH:
            return await self._public.publish(message.reply, _BUSY)
        try:
            request = _decode(message.data)
        except MALFORMED as error:
            return _dropped(message, str(error))
        if isinstance(request, Put) and len(request.data) not in (0, chunk_size(request.size, request.chunk)):
            return _dropped(message, "its chunk has the wrong length")
        self._in_hand[inbox] += 1
        tasks.start_soon(self._serve, inbox, sender if from_node else None, request, message.reply)
        return None

    async def _serve(self, inbox: str, node: str | None, request: FileRequest, reply: str) -> None:
        try:
            try:
                answer = await self._answer(inbox, node, request)
            except Deposed:
                return
            except ClusterError as error:
                answer = Answer(code=error.code, message=clip(error.message))
            await self._public.publish(reply, encode(answer))
        finally:
            self._in_hand -= Counter([inbox])

    async def _answer(self, inbox: str, node: str | None, request: FileRequest) -> Answer:
        if isinstance(request, CheckSize):
            await self._intake.check_size(request.size)
            return Answer()
        if isinstance(request, Report):
            result = request.result
            if node is None or not self._ran(node, result.job, result.index, result.number):
                await self._confirm()
                raise ClusterError("a node reports only the results of its own attempts", "forbidden")
            await self._journal(ResultPublished(result.job, result.index, result.number))
            return Answer()
        if refusal := self._refusal(node, request):
            # A successor may have awarded the attempt.
            await self._confirm()
            raise ClusterError(refusal, "forbidden")
        if isinstance(request, Put):
            return Answer(stored=await self._intake.put(inbox, request))
        return await self._get(request)

    def _refusal(self, node: str | None, request: Put | Get) -> str | None:
        if isinstance(request, Put):
            result = request.result
            if node is None:
                return "only nodes store results" if result else None
            if result and self._ran(node, result.job, result.index, result.number):
                return None
            return "a node stores only the results of its own attempts"
        if node is None:
            return None if isinstance(request.file, Result) else "only nodes read uploads"
        if isinstance(request.file, Upload) and self._needs(node, request.file):
            return None
        return "a node reads only the uploads of jobs that it is running"

    def _needs(self, node: str, upload: Upload) -> bool:
        job, live = self._state.jobs.get(upload.job), self._state.live
        if not job or not any(i.storage == "upload" and i.sha256 == upload.sha256 for i in job.spec.inputs):
            return False
        if node not in self._node_names:
            self._node_names = {subject_id(name): name for name in live}
        attempts = live.get(self._node_names.get(node, ""), {})
        return any(attempt.job == job.id for attempt in attempts.values())

    async def _get(self, request: Get) -> Answer:
        file = request.file
        key = (
            upload_key(file.sha256)
            if isinstance(file, Upload)
            else result_key(file.job, file.index, file.number)
        )
        if filed := await self._store.find(key):
            record = filed.record
            if not record.draft:
                return Answer(size=record.size, sha256=record.sha256, data=record.data)
            if chunk := await self._store.chunk(record, request.chunk, request.after):
                return Answer(size=record.size, sha256=record.sha256, data=chunk.data, position=chunk.seq)
        raise ClusterError("the cluster no longer has it", "expired")


def _dropped(message: Msg, why: str) -> None:
    _log.warning("dropped a malformed message", subject=message.subject, error=clip(why))

"""Serves the nodes' and clients' requests to store and read files."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskGroup
from nats.aio.msg import Msg

from bidwire_requester.server.checkpoints import Checkpoints
from bidwire_requester.server.file_access import FileAccess
from bidwire_requester.server.job_inputs import list_accepted
from bidwire_requester.state.records import ResultPublished
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.files.file_intake import IDLE_S, Intake
from bidwire_requester.store.files.file_store import Filed, FileStore, footprint, part_key, result_key
from bidwire_requester.store.files.part_reader import PartReader
from bidwire_requester.store.journal.term import Deposed
from bidwire_shared.errors import ClusterError
from bidwire_shared.files.index import Part
from bidwire_shared.protocol.subjects import sender_of
from bidwire_shared.protocol.transfer import (
    NO_ROOM,
    Answer,
    CheckSize,
    FileRequest,
    Get,
    GetPart,
    ListAccepted,
    NotSaved,
    OfferParts,
    Put,
    PutPart,
    Report,
    Result,
    Saved,
    Upload,
    chunk_count,
    chunk_size,
)
from bidwire_shared.runtime.buffers import reuse_buffers
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.incoming import decoded, drop, replies_to
from bidwire_shared.wire import clip, encode

# Each request in hand may hold a chunk, so these bound the memory that files take here. The senders share
# `_SHARED_REQUESTS` equally. The rest is for newcomers, until those who had more have been answered.
_SHARED_REQUESTS = 96
_MAX_REQUESTS = 192
_MAX_REQUESTS_EACH = 32
# Results that come in quick succession wait up to this long, to share a write of the journal.
_GATHER_S = 0.008
_BUSY = encode(Answer(code="busy", message="the requester is busy with other files"))
_decode = msgspec.msgpack.Decoder(FileRequest).decode


class Transfers:
    """`ran` says whether an attempt was a sender's. `relay` takes a client's message if it is a stream's."""

    def __init__(
        self,
        context: StoreContext,
        public: Connection,
        ran: Callable[[str, str, int, int, int], bool],
        relay: Callable[[Msg], Awaitable[bool]] | None = None,
    ) -> None:
        self._context, self._public, self._relay = context, public, relay
        self.access = FileAccess(context.state, ran)
        self._subjects, self._config, self._state = context.subjects, context.config, context.state
        self._store = FileStore(context)
        self._intake = Intake(self._store, context)
        self._part_reader = PartReader(self._store, self._find)
        self.retention = self._intake.retention
        self._checkpoints = Checkpoints(context, self._store, self.retention)
        self._in_hand: Counter[str] = Counter()
        self._published_at = -math.inf
        # For each job, its results that wait on their nodes for room, and why.
        self._held: dict[str, dict[Result, str]] = {}

    async def run(self) -> None:
        reuse_buffers()
        age_s = min(self._config.keep_files_s, self._config.keep_unfetched_s)
        async with anyio.create_task_group() as tasks:
            await self._public.subscribe(self._subjects.up_files("*"), partial(self._receive, tasks, True))
            await self._public.subscribe(
                self._subjects.client_files("*"), partial(self._receive, tasks, False)
            )
            tasks.start_soon(self._migrate)
            tasks.start_soon(self._checkpoints.remove_replaced)
            while True:
                await anyio.sleep(min(max(age_s / 10, 0.5), IDLE_S))
                self.access.forget_idle_admins()
                self._held = {
                    job: held for job, held in self._held.items() if held and job in self._state.jobs
                }
                try:
                    await self.retention.drop_unfinished()
                    if age_s < math.inf:
                        await self.retention.sweep()
                except ClusterError as error:
                    log.warning("cannot remove old files yet", cause=error.message)

    async def _migrate(self) -> None:
        while True:
            try:
                # JetStream makes a stream only while all its servers are up, which a failover may not see.
                if self._config.replicas > 1:
                    await self._store.provide()
                return await self.retention.record_owners()
            except ClusterError as error:
                log.warning("cannot yet prepare the store of files", cause=error.message)
            await anyio.sleep(IDLE_S)

    def why_held(self, job: str) -> str | None:
        """Why results of this job are still on their nodes, if that is for lack of room."""
        if not (held := self._held.get(job)):
            return None
        result, why = next(reversed(held.items()))
        which = (
            f"{len(held):,} results wait on their nodes" if len(held) > 1 else "a result waits on its node"
        )
        return f"{which} (task {result.index}): {why}"

    async def why_no_room(self, size: int) -> str | None:
        """Why a result of this size could not be stored now."""
        try:
            await self.retention.check_size(size)
            if (lacking := await self._intake.lacking_bytes(footprint(size))) > 0:
                await self.retention.choose(lacking)
        except ClusterError as error:
            return error.message if error.code in NO_ROOM else None
        return None

    async def _receive(self, tasks: TaskGroup, from_node: bool, message: Msg) -> None:
        if self._relay and not from_node and await self._relay(message):
            return
        sender = sender_of(message.subject)
        inbox = self._subjects.node_inbox(sender) if from_node else self._subjects.client_inbox(sender)
        if not replies_to(message, inbox):
            return
        share = min(_SHARED_REQUESTS / (len(self._in_hand) or 1), _MAX_REQUESTS_EACH)
        if self._in_hand[inbox] >= share or self._in_hand.total() >= _MAX_REQUESTS:
            await self._public.publish(message.reply, _BUSY)
            return
        request = decoded(message, _decode)
        if isinstance(request, Put) and len(request.data) not in (0, chunk_size(request.size, request.chunk)):
            drop(message, "its chunk has the wrong length")
        elif request:
            self._in_hand[inbox] += 1
            tasks.start_soon(self._serve, inbox, sender, from_node, request, message.reply)

    async def _serve(
        self, inbox: str, sender: str, from_node: bool, request: FileRequest, reply: str
    ) -> None:
        try:
            answer = await self._answer(sender, from_node, request)
            await self._public.publish(reply, encode(answer))
        except Deposed:
            return
        except ClusterError as error:
            await self._public.publish(reply, encode(Answer(code=error.code, message=clip(error.message))))
        finally:
            self._in_hand -= Counter([inbox])

    async def _answer(self, sender: str, from_node: bool, request: FileRequest) -> Answer:
        if isinstance(request, CheckSize):
            await self.retention.check_size(request.size)
            return Answer()
        if isinstance(request, Get):
            refusal = self.access.refuse_read(sender, from_node, request.file)
        elif isinstance(request, ListAccepted):
            refusal = self.access.refuse_list(sender, from_node, request.reader)
        else:
            refusal = self.access.refuse_write(sender, from_node, request.result)
        if refusal:
            # A successor may have awarded the attempt.
            await self._context.confirm()
            raise refusal
        if isinstance(request, Get):
            return await self._get(request)
        if isinstance(request, ListAccepted):
            return Answer(accepted=list_accepted(self._state, request))
        if isinstance(request, OfferParts):
            return Answer(round=await self._checkpoints.hear(request))
        if isinstance(request, Saved | NotSaved):
            await self._checkpoints.note(request)
            return Answer()
        if request.result and request.result.save and isinstance(request, Put):
            await self._checkpoints.check(request.result)
            return await self._intake.put(sender, self._state.jobs[request.result.job].owner, request)
        if isinstance(request, Report):
            await self._note_published(request.result)
            return Answer()
        if request.result:
            return await self._put_result(sender, request, request.result)
        return await self._intake.put(sender, sender, request)

    async def _put_result(self, sender: str, put: Put, result: Result) -> Answer:
        try:
            answer = await self._intake.put(sender, self._state.jobs[result.job].owner, put)
        except ClusterError as error:
            if error.code in NO_ROOM:
                self._held.setdefault(result.job, {})[result] = error.message
            raise
        self._held.get(result.job, {}).pop(result, None)
        if answer.stored == chunk_count(put.size) and not isinstance(put, PutPart):
            await self._note_published(result)
        return answer

    async def _note_published(self, result: Result) -> None:
        """The node may remove its copy on our answer, or die before it reports the attempt's end."""
        earlier, self._published_at = self._published_at, time.monotonic()
        if self._published_at < earlier + _GATHER_S:
            await anyio.sleep(-self._published_at % _GATHER_S)
        await self._context.journal(ResultPublished(result.job, result.index, result.number, result.rank))
        if result.job not in self._state.jobs:
            raise self.access.not_its_own(result)

    async def _find(self, file: Upload | Result) -> Filed | None:
        if isinstance(file, Result):
            return await self._store.find(result_key(file))
        job = self._state.jobs.get(file.job)
        return await self._store.find_upload(job.owner, file.sha256) if job else None

    async def _get(self, request: Get) -> Answer:
        file = request.file
        if isinstance(file, Result) and file.save:
            self._checkpoints.note_read(file)
        if isinstance(request, GetPart):
            key = part_key(self._state.jobs[file.job].owner, Part(request.sha256, request.size))
            filed = await self._part_reader.find(file, key, request.chunk)
        else:
            filed = await self._find(file)
        if filed:
            record = filed.record
            if not record.draft:
                return Answer(size=record.size, sha256=record.sha256, data=record.data)
            if chunk := await self._store.chunk(record, request.chunk, request.after, to_serve=True):
                return Answer(size=record.size, sha256=record.sha256, data=chunk.data, position=chunk.seq)
        raise ClusterError(f"the cluster no longer has it: {self._why_gone(file)}", "expired")

    def _why_gone(self, file: Upload | Result) -> str:
        if isinstance(file, Upload):
            return "an upload is only for its sender's jobs, and may go once they end. Submit the job again"
        job = self._state.jobs.get(file.job)
        if job and file.save:
            saved = job.tasks[file.index].checkpoint if file.index in job.tasks else None
            return (saved and saved.removed) or "a later save has replaced it"
        if (attempt := job and job.part(file.index, file.number, file.rank)) and attempt.result_removed:
            return attempt.result_removed
        forgotten = self._state.forgotten.get(file.job)
        return forgotten.reason if forgotten else "it expired under an earlier version of Bidwire"

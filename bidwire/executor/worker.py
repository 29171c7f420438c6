"""The client's end of one worker: its job, its stream, and what it prints."""

import asyncio
import codecs
import contextlib
import math
import pickle
from collections import defaultdict
from collections.abc import Callable

from bidwire.client.async_client import AsyncJob
from bidwire.client.streams import OUTAGES, AsyncStream
from bidwire.executor.remote.calls import LENGTH, Answer, Batch, framed
from bidwire.executor.worker_job import LINK_COMMAND
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.model.job import ENDED_STATES
from bidwire_shared.protocol.streams import STREAM_LOST, TASK_ENDED, Command

# They say nothing against the next worker.
_MISHAPS = (STREAM_LOST, "node_lost", "node_silent", *OUTAGES)
# For the node's report of an end, and for the last of the output.
_REPORT_S = 5.0
_LAST_WORDS = 1000


class WorkerGone(Exception):
    """After a `mishap`, such as a lost node or a preemption, another worker may well do better."""

    def __init__(self, cause: str, mishap: bool) -> None:
        super().__init__(cause)
        self.mishap = mishap


class Worker:
    """Its calls raise `BidwireError` once it has gone, and then `why_gone` finds the cause.

    `show` gets what it prints, as the stream's name and the text.
    """

    def __init__(self, job: AsyncJob, show: Callable[[str, str], None]) -> None:
        self.job = job
        self.name = f"job {job.id}"
        self._stream: AsyncStream | None = None
        self._unread = bytearray()
        self._last_words = ""
        self._has_answered = self._has_ended = False
        self._printing = asyncio.create_task(self._print(show))

    async def connect(self) -> None:
        """Waits for as long as the job is queued or prepared."""
        self._stream = await self.job.client._stream(self.job, None, 0, Command(LINK_COMMAND, True), math.inf)
        self.name = f"job {self.job.id} on {self._stream.route.node}"

    async def write(self, data: bytes) -> None:
        assert self._stream
        await self._stream.write(data)

    async def send(self, batch: Batch) -> None:
        for part in framed(batch):
            await self.write(part)

    async def receive(self) -> Answer:
        """All that is ever unpickled comes from here: the output of a command in this client's own job.

        It loses nothing if it is cancelled.
        """
        await self._fill(LENGTH.size)
        await self._fill(end := LENGTH.size + LENGTH.unpack_from(self._unread)[0])
        data, self._unread = self._unread, self._unread[end:]
        self._has_answered = True
        return Answer(*pickle.loads(memoryview(data)[LENGTH.size : end]))

    async def _fill(self, size: int) -> None:
        assert self._stream
        while len(self._unread) < size:
            if not (piece := await self._stream.read()):
                raise ClusterError("its stream has ended", TASK_ENDED)
            if piece.stream == "stdout":
                self._unread += piece.data

    async def why_gone(self, error: BidwireError) -> WorkerGone:
        if error.code in _MISHAPS:
            return WorkerGone(f"{self.name}: {error}", mishap=True)
        with contextlib.suppress(BidwireError, TimeoutError):
            async with asyncio.timeout(_REPORT_S), contextlib.aclosing(self.job.watch()) as statuses:
                async for status in statuses:
                    self._has_ended = status.state in ENDED_STATES
                    if self._has_ended:
                        await asyncio.wait([self._printing], timeout=1)
                    ended = [a for task in status.tasks for a in task.attempts if a.state != "running"]
                    if ended and ended[-1].state in ("lost", "preempted"):
                        return WorkerGone(f"{self.name} was {ended[-1].state}", mishap=True)
                    if status.state == "failed":
                        said = self._last_words.strip().rpartition("\n")[2]
                        cause = f"job {status.id} failed: {status.reason}" + (f": {said}" if said else "")
                        return WorkerGone(cause, mishap=False)
                    if status.state == "cancelled":
                        return WorkerGone(f"{self.name} was cancelled", mishap=False)
                    if ended:
                        return WorkerGone(f"{self.name} has exited", mishap=not self._stream)
        return WorkerGone(f"{self.name}: {error}", mishap=error.code == TASK_ENDED)

    async def retire(self, grace_s: float) -> None:
        """Let it exit as a program does, unless a thread of the user's keeps it."""
        assert self._stream
        with contextlib.suppress(BidwireError, TimeoutError):
            async with asyncio.timeout(grace_s + _REPORT_S):
                await self._stream.write_eof()
                await self.job.wait()
                self._has_ended = True

    async def close(self) -> None:
        """End it now. If the cluster cannot be told, the task ends for want of its client.

        One that has never answered gets the stop signal, since it may have a socket to remove.
        """
        try:
            with contextlib.suppress(BidwireError, TimeoutError):
                async with asyncio.timeout(_REPORT_S):
                    try:
                        if not self._has_ended:
                            await self.job.cancel(force=self._has_answered)
                    finally:
                        if self._stream:
                            await self._stream.close()
                    if self._has_ended:
                        await self._printing
        finally:
            self._printing.cancel()

    async def _print(self, show: Callable[[str, str], None]) -> None:
        decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        with contextlib.suppress(BidwireError):
            async for piece in self.job.logs(follow=True):
                show(piece.stream, text := decoders[piece.stream].decode(piece.data))
                if piece.stream == "stderr":
                    self._last_words = (self._last_words + text)[-_LAST_WORDS:]

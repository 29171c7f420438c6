"""The client's end of a stream to a running task."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace
from nats.aio.msg import Msg

from bidwire.client.arguments import whole_number
from bidwire.client.channel import Channel
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.model.job import MAX_TERMINAL_SIDE, Terminal
from bidwire_shared.protocol import api
from bidwire_shared.protocol.streams import (
    BEAT_S,
    CHUNK_BYTES,
    CLIENT_PATIENCE,
    NOT_STARTED,
    Data,
    End,
    Eof,
    Item,
    Opened,
    Resize,
    Route,
    Target,
)
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.transport.stream_link import StreamLink

OUTAGES = ("unreachable", "no_answer")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0
# After so many silent beats, the requester may have lost the route, or may know the cause.
_ASK_AFTER = 3
_CLOSED = End(None, "closed", "the stream is closed")


class StreamPiece(Struct, frozen=True):
    """A terminal and a port have only `stdout`."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class StreamResult(Struct, frozen=True):
    """A port, and a task's input, have no `exit_code`."""

    exit_code: int | None
    stdout: bytes
    stderr: bytes


class AsyncStream:
    """Bytes to and from a task. Each direction waits for its reader, so read while you write a lot.

    Its calls raise `ClusterError` with the cause once it has broken.
    """

    route: Route

    def __init__(self, channel: Channel, on_close: Callable[["AsyncStream"], None]) -> None:
        self.exit_code: int | None = None
        # How far it has read in a task's own terminal.
        self.offset = 0
        self._channel, self._on_close = channel, on_close
        subjects, self._id = Subjects(channel.address.prefix), os.urandom(16).hex()
        self._inbox = subjects.client_stream(channel.client_id, self._id)
        self._link = StreamLink(
            partial(channel.connection.send, subjects.client_files(channel.client_id), reply=self._inbox)
        )
        self._tasks: list[asyncio.Task[None]] = []
        self._end: End | None = None
        self._unread = b""
        self._trouble = ""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def read(self) -> StreamPiece | None:
        """None once no more comes."""
        while not self._end:
            item = await self._receive()
            if isinstance(item, Data):
                self.offset += len(item.data)
                return StreamPiece("stderr" if item.stderr else "stdout", item.data)
            if isinstance(item, Eof):
                return None
        if self._end.code:
            raise ClusterError(self._end.message, self._end.code)
        said, self._unread = self._unread, b""
        return StreamPiece("stderr", said) if said else None

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            await self._link.send(Data(bytes(data[start : start + CHUNK_BYTES])))

    async def write_eof(self) -> None:
        await self._link.send(Eof())

    async def resize(self, columns: int, rows: int) -> None:
        columns, rows = (whole_number("a terminal's side", n, 1, MAX_TERMINAL_SIDE) for n in (columns, rows))
        await self._link.send(Resize(Terminal(columns, rows)))

    async def wait(self) -> int | None:
        """Until its end, and drop what is not yet read. Gives `exit_code`."""
        while await self.read() or not self._end:
            pass
        return self.exit_code

    async def communicate(self, input: bytes = b"") -> StreamResult:
        """Write `input` and its end, read all, and close."""

        async def write_all() -> None:
            # A command need not read it all, and if the stream has broken, reading says so.
            with contextlib.suppress(ClusterError):
                await self.write(input)
                await self.write_eof()

        writing, read = asyncio.create_task(write_all()), {"stdout": bytearray(), "stderr": bytearray()}
        try:
            while piece := await self.read():
                read[piece.stream] += piece.data
            return StreamResult(await self.wait(), bytes(read["stdout"]), bytes(read["stderr"]))
        finally:
            writing.cancel()
            await self.close()

    async def close(self) -> None:
        """At once, so `wait` first if all that was written must arrive. A command gets SIGHUP."""
        self._link.reset(_CLOSED)
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        self._on_close(self)
        await self._channel.connection.unsubscribe(self._inbox)

    async def _open(self, job: str, task: int | None, rank: int, target: Target, wait_s: float) -> None:
        """Get a route, and wait up to `wait_s` for the task to start. The node acts only at `_begin`."""
        request, pause_s = api.OpenStream(self._id, job, target, task, rank), _FIRST_PAUSE_S
        deadline = time.monotonic() + wait_s
        while True:
            try:
                self.route = await self._channel.ask(request, Route, patient=pause_s > _FIRST_PAUSE_S)
                break
            except ClusterError as error:
                if error.code != NOT_STARTED or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(pause_s)
            pause_s = min(1.3 * pause_s, _LONGEST_PAUSE_S)
        self._again = replace(request, job=self.route.job, task=self.route.task, attempt=self.route.attempt)

    async def _begin(self) -> None:
        await self._channel.connection.subscribe(self._inbox, self._hear)
        self._link.beat()
        self._tasks = [asyncio.create_task(run()) for run in (self._beat, self._keep_route)]
        if isinstance(first := await self._receive(), Opened):
            self.offset = first.offset
        elif self._end and self._end.code:
            raise ClusterError(self._end.message, self._end.code)

    async def _receive(self) -> Item:
        if isinstance(item := await self._link.receive(), End):
            self._end, self.exit_code = item, item.exit_code
            # Why a command could not start, where a shell would have said it.
            self._unread = f"bidwire: {item.message}\n".encode() if item.message else b""
            await self.close()
        return item

    async def _hear(self, message: Msg) -> None:
        self._link.hear(message.data)

    async def _beat(self) -> None:
        while not self._link.failure:
            await asyncio.sleep(BEAT_S)
            self._link.beat()
            if self._link.silence > CLIENT_PATIENCE:
                silent = f"the node {self.route.node} has not answered for {CLIENT_PATIENCE * BEAT_S:g}s"
                self._link.reset(End(None, "no_answer", self._trouble or silent))

    async def _keep_route(self) -> None:
        while not self._link.failure:
            await asyncio.sleep(BEAT_S)
            self._trouble = self._trouble if self._link.silence >= _ASK_AFTER else ""
            if self._link.silence >= _ASK_AFTER:
                try:
                    await self._channel.ask(self._again, Route)
                    self._trouble = ""
                except BidwireError as error:
                    self._trouble = error.message
                    if error.code not in OUTAGES:
                        self._link.reset(End(None, error.code, error.message))

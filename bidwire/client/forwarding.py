"""Serves a task's port on this machine's loopback, with one stream for each connection."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Self

from bidwire.client.streams import AsyncStream
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.protocol.streams import CHUNK_BYTES, Route
from bidwire_shared.protocol.views import JobStatus
from bidwire_shared.runtime.descriptors import reset_on_close

LOOPBACK = "127.0.0.1"
# After the task's end, for what is still on its way.
_LAST_DATA_S = 10.0
# A server may end a connection in this way, and the program at this end is the one to judge that.
_ORDINARY = ("port_broke", "closed")


class AsyncForward:
    """It listens on `port` of 127.0.0.1 until it is closed."""

    route: Route

    def __init__(
        self, port: int, on_error: Callable[[str], None], on_close: Callable[["AsyncForward"], None]
    ) -> None:
        try:
            self._listener = socket.create_server((LOOPBACK, port))
        except OSError as error:
            why = str(error.strerror).partition(" (")[0]
            message = f"cannot listen on port {port} here ({why}): choose another, or 0 for any free one"
            raise InputError(message, "port_taken") from None
        self.port: int = self._listener.getsockname()[1]
        self._on_error, self._on_close = on_error, on_close
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def wait(self) -> JobStatus:
        """Until the task has ended, and then close."""
        status = await self._task_ended()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_LAST_DATA_S)
        await self.close()
        return status

    async def close(self) -> None:
        self._on_close(self)
        (self._server or self._listener).close()
        for connection in self._connections:
            connection.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    async def _serve(
        self,
        route: Route,
        connect: Callable[[], Awaitable[AsyncStream]],
        task_ended: Callable[[], Awaitable[JobStatus]],
    ) -> None:
        self.route, self._connect, self._task_ended = route, connect, task_ended
        self._server = await asyncio.start_server(self._accept, sock=self._listener)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer, complete = writer.get_extra_info("socket"), False
        try:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with await self._connect() as stream:
                sending = asyncio.create_task(_send(reader, stream))
                try:
                    while piece := await stream.read():
                        writer.write(piece.data)
                        await writer.drain()
                    writer.write_eof()
                    complete = True
                    await stream.wait()
                finally:
                    sending.cancel()
        except BidwireError as error:
            if error.code not in _ORDINARY:
                self._on_error(error.message)
        except (OSError, RuntimeError):  # The program here has gone. uvloop says that with the second.
            pass
        finally:
            if complete:
                writer.close()
            else:
                reset_on_close(peer, True)
                writer.transport.abort()


async def _send(reader: asyncio.StreamReader, stream: AsyncStream) -> None:
    with contextlib.suppress(BidwireError):  # Reading reports it.
        try:
            while data := await reader.read(CHUNK_BYTES):
                await stream.write(data)
            await stream.write_eof()
        except OSError:
            await stream.close()

"""nats-py's client, with a check of who answers and a shorter way for each message.

nats-py passes a message through a queue and a task on its way in, and again on its way out. A short job is
a dozen messages, and those turns of the loop cost as much as scheduling it.
"""

import asyncio
import contextlib
import inspect
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

import nats.aio.client
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from bidwire_shared.runtime.ticks import next_tick

# A plain function is called as the message is read. A coroutine has a queue and a task of its own.
Handler = Callable[[Msg], Awaitable[None] | None]

_NO_RESPONDERS = "503"
# nats-py has no setting for it. At its 32 KiB, one chunk of a file stops and starts the reading many times.
nats.aio.client.DEFAULT_BUFFER_SIZE = 2**19


def has_no_responders(message: Msg) -> bool:
    return message.headers is not None and message.headers.get("Status") == _NO_RESPONDERS


class NatsClient(Client):
    # For a server that proves itself as this user's own process, and so needs no TLS.
    is_own_server: Callable[[], bool] | None = None
    ends = "", ""

    def __init__(self) -> None:
        super().__init__()
        self._plain_handlers: WeakKeyDictionary[Subscription, Handler] = WeakKeyDictionary()
        self._will_write = False
        self._reply_prefix = ""
        self._reply_numbers = itertools.count()
        self._replies: dict[str, asyncio.Future[Msg | None]] = {}

    @property
    def unsent_bytes(self) -> int:
        writer = self._writer
        return self._pending_data_size + (writer.transport.get_write_buffer_size() if writer else 0)

    async def listen(self, subject: str, handler: Handler) -> Subscription:
        if inspect.iscoroutinefunction(handler):
            return await self.subscribe(subject, cb=handler)
        subscription = await self.subscribe(subject)
        self._plain_handlers[subscription] = handler
        return subscription

    def send(self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None) -> None:
        """Like `publish`. What is sent in one turn of the loop leaves in one write."""
        if not self.is_connected:
            raise errors.ConnectionClosedError
        if len(data) > self._max_payload:
            raise errors.MaxPayloadError
        if len(f"{subject}{reply}.".split()) != 1 or subject[:1].isspace():
            raise errors.BadSubjectError
        if headers:
            lines = "".join(f"{key}: {' '.join(value.split())}\r\n" for key, value in headers.items())
            block = f"NATS/1.0\r\n{lines}\r\n".encode()
            start = f"HPUB {subject} {reply} {len(block)} {len(block) + len(data)}\r\n".encode() + block
        else:
            start = f"PUB {subject} {reply} {len(data)}\r\n".encode()
        self.stats["out_msgs"] += 1
        self._pending += start, data, b"\r\n"
        self._pending_data_size += len(start) + len(data) + 2
        self._write_soon()

    async def ask(
        self, subject: str, data: bytes, timeout_s: float, headers: dict[str, str] | None = None
    ) -> Msg:
        """Like `request`."""
        if not self._reply_prefix:
            prefix = f"{self._inbox_prefix.decode()}.{os.urandom(12).hex()}"
            await self.listen(f"{prefix}.*", self._on_reply)
            self._reply_prefix = prefix
        reply, loop = f"{self._reply_prefix}.{next(self._reply_numbers)}", asyncio.get_running_loop()
        self.send(subject, data, reply, headers)
        answered: asyncio.Future[Msg | None] = loop.create_future()
        self._replies[reply] = answered
        timer = loop.call_later(timeout_s, self._settle, reply, None)
        try:
            answer = await answered
        finally:
            timer.cancel()
            del self._replies[reply]
        if answer is None:
            raise errors.TimeoutError
        if has_no_responders(answer):
            raise errors.NoRespondersError
        return answer

    def _on_reply(self, message: Msg) -> None:
        self._settle(message.subject, message)

    def _settle(self, reply: str, answer: Msg | None) -> None:
        if (answered := self._replies.get(reply)) and not answered.done():
            answered.set_result(answer)

    @property
    def _writer(self) -> asyncio.StreamWriter | None:
        return getattr(self._transport, "_io_writer", None)

    def _write_soon(self) -> None:
        if not self._will_write:
            self._will_write = True
            asyncio.get_running_loop().call_soon(self._write)

    def _write(self) -> None:
        data, self._pending, self._pending_data_size = b"".join(self._pending), [], 0
        self._will_write = False
        if data and (writer := self._writer):
            # uvloop refuses to write to a closed socket. The reading side reports that loss.
            with contextlib.suppress(RuntimeError):
                writer.write(data)

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        self._write_soon()

    async def _ping_interval(self) -> None:
        """In step with the machine's other connections, so that the server wakes once for them all."""
        await next_tick(self.options["ping_interval"])
        await super()._ping_interval()

    async def _process_connect_init(self) -> None:
        """The socket is connected by now, and nothing has been sent on it."""
        if writer := self._writer:
            own, server = (writer.get_extra_info(end) or [""] for end in ("sockname", "peername"))
            self.ends = own[0], server[0]
        if self.is_own_server:
            if not self.is_own_server():
                raise ConnectionRefusedError
            self._tls_required = False  # The server may still insist.
        await super()._process_connect_init()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        """The server passes on any bytes as a reply subject or as headers, and nats-py would stop reading."""
        subscription = self._subs.get(sid)
        try:
            if not (handler := subscription and self._plain_handlers.get(subscription)):
                return await super()._process_msg(sid, subject, reply, data, headers)
            parsed = await self._process_headers(headers) if headers else None
            message = Msg(self, subject.decode(), reply.decode(), data, parsed)
        except (UnicodeDecodeError, IndexError):
            return await self._error_cb(errors.Error(f"dropped a malformed message on {subject!r}"))
        try:
            handler(message)
        except Exception as error:
            await self._error_cb(error)

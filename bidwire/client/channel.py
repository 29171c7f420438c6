"""Carries requests to the requester, and sends each again until it is answered."""

import asyncio
import itertools
import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
from nats.aio.msg import Msg

from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.protocol.api import Failure, Part, Piece, Request
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.nats_client import has_no_responders
from bidwire_shared.wire import MALFORMED, MAX_MESSAGE_BYTES, encode

Answer = TypeVar("Answer")

_SILENCE_S = 2.5
_PAUSE_S = 0.2
# A shorter outage is not worth a word.
_NOTICE_S = 1.0
_PASSING_FAILURES = ("unavailable", "busy")
_decode_part = msgspec.msgpack.Decoder(Part).decode


class _Call:
    """One request. Each sending has a reply subject of its own, so that two answers' parts never mix."""

    woken: asyncio.Future[None]
    deadline: float
    answer: bytes | None = None
    failure: Failure | None = None
    unheard = False

    def __init__(self) -> None:
        self.parts: dict[str, dict[int, bytes]] = {}

    def wake(self) -> None:
        if not self.woken.done():
            self.woken.set_result(None)


class Channel:
    """Connects at the first request. It is `attached` once the requester has answered one."""

    def __init__(self, address: Address, patience_s: float, on_outage: Callable[[str], None]) -> None:
        self.address = address
        self.attached = False
        self.patience_s = patience_s
        self._on_outage = on_outage
        self._subjects = Subjects(address.prefix)
        address.check()
        self.client_id = subject_id(address.name or user_name())
        self._api = (self._subjects.admin if address.admin else self._subjects.api)(self.client_id)
        self._inbox = f"{self._subjects.client_inbox(self.client_id)}.{os.urandom(8).hex()}"
        self.connection = Connection(address, self._inbox, self._send_all_again, self._on_trouble)
        self._opening = asyncio.Lock()
        self._open = self._closed = self._in_outage = False
        self._numbers = itertools.count()
        self._calls: dict[str, _Call] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    async def open(self) -> None:
        async with self._opening:
            if not self._open:
                await self.connection.open()
                self._open = True
                await self.connection.subscribe(f"{self._inbox}.*", self._on_reply)
                await self.connection.subscribe(self._subjects.leader_announcement, self._on_new_leader)

    async def close(self) -> None:
        self._closed = True
        self._set_alarm(math.inf)
        self._send_all_again()
        await self.connection.close()

    async def ask(
        self, request: Request, view: type[Answer], *, wait_s: float = 0, patient: bool = False
    ) -> Answer:
        """`wait_s` is how long the requester may hold the request. A `patient` call outlasts any outage."""
        call = _Call()
        try:
            data = await self._repeat(call, encode(request), wait_s, patient and self.attached)
        finally:
            for reply in call.parts:
                del self._calls[reply]
        try:
            return msgspec.msgpack.decode(data, type=view)
        except MALFORMED as error:
            raise ClusterError(
                f"cannot read the answer of the cluster at {self.address} ({error}): "
                "install the version of Bidwire that it runs",
                "bad_answer",
            ) from None

    async def _repeat(self, call: _Call, data: bytes, wait_s: float, patient: bool) -> bytes:
        troubled_since = math.inf
        maybe_heard = False
        while not self._closed:
            if not self._open:
                await self.open()
            sent_at = time.monotonic()
            await self._send(call, data, wait_s + _SILENCE_S)
            if call.answer is not None:
                self.attached, self._in_outage = True, False
                return call.answer
            if self.connection.refusal:
                raise self.connection.refusal
            if call.failure and call.failure.by_caller:
                raise InputError(call.failure.message, call.failure.code)
            if call.failure and call.failure.code not in _PASSING_FAILURES:
                raise ClusterError(call.failure.message, call.failure.code)

            now = time.monotonic()
            troubled_since = min(troubled_since, sent_at + wait_s, now)
            maybe_heard |= not call.unheard
            trouble = self._describe_trouble(call)
            if patient:
                if now - troubled_since >= _NOTICE_S and not self._in_outage:
                    self._in_outage = True
                    self._on_outage(trouble)
            # A requester that is there but silent may only be busy.
            elif now - troubled_since >= self.patience_s * (1 if call.unheard else 2):
                raise ClusterError(trouble, "no_answer" if maybe_heard else "unreachable")
            if call.unheard or call.failure:
                await asyncio.sleep(_PAUSE_S)
        raise ClusterError("this client is closed: make a new one", "closed")

    async def _send(self, call: _Call, data: bytes, timeout_s: float) -> None:
        """Send once, and return on an answer, on silence, or when sending again is worthwhile."""
        call.failure, call.unheard = None, not self.connection.client.is_connected
        if call.unheard or call.answer is not None or self.connection.refusal:
            return
        if len(call.parts) > 8:  # An outage may last for days.
            oldest = next(iter(call.parts))
            del call.parts[oldest], self._calls[oldest]
        reply = f"{self._inbox}.{next(self._numbers)}"
        call.parts[reply], self._calls[reply] = {}, call
        call.woken, call.deadline = asyncio.Future(), math.inf
        for piece in _pieces(data):
            await self.connection.publish(self._api, piece, reply)
        call.deadline = time.monotonic() + timeout_s
        if call.deadline < self._alarm_at:
            self._set_alarm(call.deadline)
        await call.woken

    def _set_alarm(self, moment: float) -> None:
        """One timer serves all calls: setting and cancelling one for each is a good part of a call's cost."""
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, moment
        if moment < math.inf:
            self._alarm = asyncio.get_running_loop().call_later(moment - time.monotonic(), self._wake_overdue)

    def _wake_overdue(self) -> None:
        now, earliest = time.monotonic(), math.inf
        for call in self._calls.values():
            if call.deadline <= now:
                call.wake()
            else:
                earliest = min(earliest, call.deadline)
        self._set_alarm(earliest)

    def _describe_trouble(self, call: _Call) -> str:
        if not self.connection.client.is_connected:
            return f"cannot reach the cluster at {self.address}"
        if call.failure:
            return f"the cluster at {self.address} is unavailable: {call.failure.message}"
        if call.unheard:
            return (
                f"NATS at {self.address} has no requester for the prefix {self.address.prefix!r}; "
                "`bidwire requester` starts one"
            )
        return f"the requester at {self.address} does not answer"

    def _on_reply(self, message: Msg) -> None:
        call = self._calls.get(message.subject)
        if call is None:
            return
        if has_no_responders(message):
            call.unheard = True
            call.wake()
            return
        try:
            part = _decode_part(message.data)
            parts = call.parts[message.subject]
            parts[part.index] = part.data
            if len(parts) < part.count:
                return
            data = part.data if part.count == 1 else b"".join(parts[index] for index in sorted(parts))
            if part.failed:
                call.failure = msgspec.msgpack.decode(data, type=Failure)
            else:
                call.answer = data
        except MALFORMED:
            return  # It counts as silence.
        call.wake()

    def _on_new_leader(self, _: Msg) -> None:
        self._send_all_again()

    def _on_trouble(self, _: str) -> None:
        if self.connection.refusal:
            self._send_all_again()

    def _send_all_again(self) -> None:
        for call in self._calls.values():
            call.wake()


def _pieces(data: bytes) -> list[bytes]:
    if len(data) <= MAX_MESSAGE_BYTES:
        return [data]
    starts = range(0, len(data), MAX_MESSAGE_BYTES)
    return [encode(Piece(i, len(starts), data[at : at + MAX_MESSAGE_BYTES])) for i, at in enumerate(starts)]

"""The few JetStream calls that the stores need, as plain requests on the current client.

There are no consumers. Messages are read by sequence from the stream's leader, so a read has no state
on the server that an outage could lose, and cannot skip a message unnoticed.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import anyio
import msgspec
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from bidwire_shared.errors import ClusterError, bare_errors
from bidwire_shared.transport.connection import Connection

_T = TypeVar("_T")
_R = TypeVar("_R")

# JetStream's own error numbers, and two for the lack of an answer.
NO_ANSWER = -1
NO_RESPONDERS = -2
NO_MESSAGE = 10037
NO_STREAM = 10059
NO_STORAGE = {10002, 10023, 10047}
_LACKING = ("insufficient resources", "insufficient storage")
_NOT_DELETED = {10043, 10057}

# This many of the largest replies stay well below the 64 MB that a server holds for one client.
WINDOW = 24
_REQUEST_S = 2.0
# For calls whose work grows with the stream.
_LONG_REQUEST_S = 30.0


class JetStreamError(ClusterError):
    """JetStream refused a request or did not answer it. A write without an answer may still land."""

    def __init__(self, cause: str, number: int) -> None:
        super().__init__(f"JetStream: {cause}")
        self.cause = cause
        self.number = number

    @property
    def is_lack_of_space(self) -> bool:
        """A server whose disk fills up says nothing, so this is only about its own limit."""
        # A cluster of servers gives its lack of storage as one reason among others for finding no peer.
        return self.number in NO_STORAGE or any(word in self.cause for word in _LACKING)


class Stored(msgspec.Struct, frozen=True):
    seq: int
    data: bytes = b""
    subject: str = ""


class StreamState(msgspec.Struct, frozen=True):
    """`subjects` is filled only on request."""

    first_seq: int = 0
    last_seq: int = 0
    bytes: int = 0
    subjects: dict[str, int] = {}


class _Refusal(msgspec.Struct, frozen=True):
    err_code: int = 0
    description: str = ""


class _Cluster(msgspec.Struct, frozen=True):
    leader: str = ""


class Reply(msgspec.Struct, frozen=True):
    """The parts of any of JetStream's replies that matter here."""

    error: _Refusal | None = None
    seq: int = 0
    message: Stored | None = None
    config: dict[str, Any] = {}
    state: StreamState = StreamState()
    cluster: _Cluster | None = None
    storage: int = 0
    reserved_storage: int = 0


_decode_reply = msgspec.json.Decoder(Reply).decode


async def request(
    connection: Connection,
    subject: str,
    data: bytes = b"",
    headers: dict[str, str] | None = None,
    timeout_s: float = _REQUEST_S,
) -> Reply:
    try:
        reply = _decode_reply((await connection.client.ask(subject, data, timeout_s, headers)).data)
    except NoRespondersError:
        raise JetStreamError(f"nothing at {connection.address} serves {subject}", NO_RESPONDERS) from None
    except (NatsError, OSError, msgspec.DecodeError) as error:
        raise JetStreamError(f"no answer from {connection.address} ({error})", NO_ANSWER) from None
    if reply.error:
        raise JetStreamError(reply.error.description, reply.error.err_code)
    return reply


async def unless(call: Awaitable[_R], *numbers: int) -> _R | None:
    """The call's result, or None if JetStream refuses it with one of these numbers."""
    try:
        return await call
    except JetStreamError as error:
        if error.number in numbers:
            return None
        raise


async def concurrently(call: Callable[[_T], Awaitable[_R]], items: Sequence[_T]) -> list[_R]:
    """Call for each item, `WINDOW` at a time. The first failure is raised by itself, not in a group."""
    if len(items) == 1:
        return [await call(items[0])]
    results: dict[int, _R] = {}
    waiting = enumerate(items)

    async def work() -> None:
        for position, item in waiting:
            results[position] = await call(item)

    with bare_errors():
        async with anyio.create_task_group() as group:
            for _ in range(min(WINDOW, len(items))):
                group.start_soon(work)
    return [results[position] for position in range(len(items))]


class Stream:
    """One stream, which need not exist yet. Each call is tried once, and may raise `JetStreamError`."""

    def __init__(self, connection: Connection, name: str, subject: str) -> None:
        self.connection = connection
        self.name = name
        self.subject = subject

    async def call(self, verb: str, body: dict[str, Any], timeout_s: float = _REQUEST_S) -> Reply:
        subject = f"$JS.API.STREAM.{verb}.{self.name}"
        return await request(self.connection, subject, msgspec.json.encode(body), None, timeout_s)

    async def info(self, with_subjects: bool = False) -> Reply | None:
        """None if there is no such stream."""
        query = {"subjects_filter": self.subject} if with_subjects else {}
        reply = await unless(self.call("INFO", query), NO_STREAM)
        self._check_leader(reply)
        return reply

    def _check_leader(self, reply: Reply | None) -> None:
        if reply and reply.cluster and not reply.cluster.leader:
            # A replica answers when there is no leader, and its figures may be old.
            raise JetStreamError(f"the stream {self.name} has no leader", NO_ANSWER)

    async def state(self, with_subjects: bool = False) -> StreamState:
        """A stream that does not exist is empty."""
        info = await self.info(with_subjects)
        return info.state if info else StreamState()

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        """Store a message, and return its sequence."""
        return (await request(self.connection, subject, data, headers)).seq

    async def get(self, seq: int) -> Stored | None:
        return await self._find({"seq": seq})

    async def next_on(self, subject: str, after: int) -> Stored | None:
        return await self._find({"seq": after + 1, "next_by_subj": subject})

    async def last_on(self, subject: str) -> Stored | None:
        return await self._find({"last_by_subj": subject})

    async def glance(self, subject: str, after: int | None) -> Stored | None:
        """Like `next_on`, or else `last_on`, at half the cost for a large message, which is not sent as JSON.

        Any replica may answer, and the stream must have `allow_direct`. So None proves nothing.
        """
        query = {"last_by_subj": subject} if after is None else {"seq": after + 1, "next_by_subj": subject}
        try:
            found = await self.connection.client.ask(
                f"$JS.API.DIRECT.GET.{self.name}", msgspec.json.encode(query), _REQUEST_S
            )
        except (NatsError, OSError):
            return None
        seq = (found.headers or {}).get("Nats-Sequence")
        return Stored(int(seq), found.data, subject) if seq else None

    async def subjects(self, pattern: str) -> set[str]:
        """Those that have a message. It may miss one if others are removed meanwhile."""
        found: set[str] = set()
        while True:
            query = {"subjects_filter": pattern, "offset": len(found)}
            reply = await unless(self.call("INFO", query, _LONG_REQUEST_S), NO_STREAM)
            self._check_leader(reply)
            if not reply or found.issuperset(reply.state.subjects):
                return found
            found.update(reply.state.subjects)

    async def purge(self, subject: str, through: int = 0, is_large: bool = False) -> None:
        """With `through`, what was stored after that sequence stays."""
        query = {"filter": subject} | ({"seq": through + 1} if through else {})
        await self.call("PURGE", query, _LONG_REQUEST_S if is_large else _REQUEST_S)

    async def delete(self, seq: int) -> None:
        try:
            await self.call("MSG.DELETE", {"seq": seq, "no_erase": True})
        except JetStreamError as error:
            if error.number not in _NOT_DELETED or await self.get(seq):
                raise

    async def trim(self, through: int) -> None:
        # Asked to purge up to sequence 1, a server purges everything.
        if through > 0:
            await self.call("PURGE", {"seq": through + 1})

    async def _find(self, query: dict[str, Any]) -> Stored | None:
        reply = await unless(self.call("MSG.GET", query), NO_MESSAGE)
        return reply.message if reply else None

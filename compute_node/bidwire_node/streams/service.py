"""Serves the streams for which the requester sends tickets, on a connection of its own."""

import asyncio
import contextlib
import resource
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup
from nats.aio.msg import Msg

from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.protocol import Container, Identity
from bidwire_node.settings import NodeSettings
from bidwire_node.streams.containers import Inside, look_inside
from bidwire_node.streams.ports import serve_port
from bidwire_node.streams.processes import serve_process
from bidwire_shared.errors import ClusterError, bare_errors
from bidwire_shared.protocol.streams import (
    BEAT_S,
    NODE_PATIENCE,
    STREAM_LOST,
    TASK_ENDED,
    UNSUPPORTED,
    Console,
    End,
    Port,
    Ticket,
)
from bidwire_shared.protocol.subjects import TICKET, Subjects, stream_key_of, subject_id
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.ticks import next_tick
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.incoming import decoded
from bidwire_shared.transport.stream_link import StreamLink, is_reset
from bidwire_shared.wire import clip

# For each client. With the window, it bounds the memory that one can take here.
MAX_STREAMS = 128
# A stream takes up to this many of the agent's descriptors, and must leave it some for its other work.
_FILES_EACH, _SPARE_FILES = 4, 192
_CONTAINER_POLL_S = 0.1
_CLOSED = End(None, "closed", "the stream has ended")
_decode_ticket = msgspec.msgpack.Decoder(Ticket).decode


@dataclass(slots=True)
class _Stream:
    ticket: Ticket
    link: StreamLink
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    task_ended: asyncio.Future[None] = field(default_factory=asyncio.Future)


class StreamService:
    """`running` gives an attempt's identity while it runs. `obstacle` says why the keeper is of no use."""

    def __init__(
        self,
        address: Address,
        settings: NodeSettings,
        running: Callable[[int], Identity | None],
        obstacle: Callable[[], str | None],
    ) -> None:
        self._settings, self._running, self._obstacle = settings, running, obstacle
        self._subjects, self._node = Subjects(address.prefix), subject_id(settings.name)
        self._connection = Connection(address, self._subjects.node_inbox(self._node))
        self._streams: dict[str, _Stream] = {}
        self._containers: dict[int, Inside] = {}
        self._visited: set[int] = set()

    async def open(self, tasks: TaskGroup) -> None:
        subject = self._subjects.down_stream(self._node, ">")
        await self._connection.subscribe(subject, partial(self._receive, tasks))
        await self._connection.open()

    async def run(self) -> NoReturn:
        while True:
            await next_tick(BEAT_S)
            self._containers = {seq: its for seq, its in self._containers.items() if self._running(seq)}
            for stream in self._streams.values():
                stream.link.beat()
                if stream.link.silence > NODE_PATIENCE:
                    stream.scope.cancel()
                elif not stream.task_ended.done() and not self._running(stream.ticket.seq):
                    stream.task_ended.set_result(None)

    async def close(self) -> None:
        for stream in self._streams.values():
            stream.link.reset(self._lost())
        await self._connection.close()

    def take_visited(self) -> set[int]:
        """The attempts that have had a client since the last call."""
        visited, self._visited = self._visited, set()
        return visited | {stream.ticket.seq for stream in self._streams.values()}

    def _lost(self) -> End:
        why = "its agent restarted, or it heard nothing from here for too long"
        return End(None, STREAM_LOST, f"the node {self._settings.name} has dropped the stream: {why}")

    def _link(self, key: str) -> StreamLink:
        return StreamLink(partial(self._connection.send, self._subjects.up_stream(self._node, key)))

    async def _receive(self, tasks: TaskGroup, message: Msg) -> None:
        stream = self._streams.get(key := stream_key_of(message.subject))
        if message.subject == self._subjects.down_stream(self._node, f"{key}.{TICKET}"):
            if not stream and (ticket := decoded(message, _decode_ticket)):
                self._streams[key] = _Stream(ticket, self._link(key))
                tasks.start_soon(self._serve, key, self._streams[key])
        elif stream:
            stream.link.hear(message.data)
            if stream.link.failure:
                stream.scope.cancel()
        elif not is_reset(message.data):
            self._link(key).reset(self._lost())

    async def _serve(self, key: str, stream: _Stream) -> None:
        link, why = stream.link, self._lost()
        try:
            with stream.scope, contextlib.suppress(ClusterError):
                # A ticket may come again after a restart. A client speaks only once it will ask for no other.
                await link.until_heard()
                await link.send(await self._outcome(key, stream))
                await link.until_delivered()
                why = _CLOSED
        finally:
            link.reset(why)
            self._visited.add(self._streams.pop(key).ticket.seq)

    async def _outcome(self, key: str, stream: _Stream) -> End:
        try:
            with bare_errors():
                return await self._join(key, stream)
        except ClusterError as error:
            return End(None, error.code, clip(error.message))
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("a stream failed")
            return End(None, "system", clip(f"its node cannot reach {stream.ticket.task}: {cause(error)}"))

    async def _join(self, key: str, stream: _Stream) -> End:
        ticket, target = stream.ticket, stream.ticket.target
        self._check_room(key.partition(".")[0])
        if why := self._obstacle():
            raise ClusterError(f"the node of {ticket.task} serves no stream, for {why}", UNSUPPORTED)
        staged, inside = self._identity(ticket).staged, None
        if staged and staged.container and not isinstance(target, Console):
            inside = await self._inside(ticket, staged.container)
        if isinstance(target, Port):
            return await serve_port(stream.link, ticket.task, target.number, inside, stream.task_ended)
        return await serve_process(stream.link, self._settings.state_dir, ticket, target)

    def _check_room(self, client: str) -> None:
        node, files = self._settings.name, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        heard = [key for key, stream in self._streams.items() if stream.link.heard]
        if sum(key.startswith(f"{client}.") for key in heard) > MAX_STREAMS:
            limit = f"you are at the limit of {MAX_STREAMS} streams to the node {node}"
            raise ClusterError(f"{limit}: close some", "too_many")
        if 0 <= files < _FILES_EACH * len(heard) + _SPARE_FILES:
            limit = f"the node {node} may open only {files} files, which is too few for another stream"
            raise ClusterError(f"{limit}: close some, or raise its `ulimit -n`", "too_many")

    def _identity(self, ticket: Ticket) -> Identity:
        if not (identity := self._running(ticket.seq)):
            raise ClusterError(f"{ticket.task} has ended", TASK_ENDED)
        return identity

    async def _inside(self, ticket: Ticket, container: Container) -> Inside:
        """A task counts as started while its runtime is still making the container."""
        while not (inside := self._containers.get(ticket.seq) or await look_inside(container)):
            await anyio.sleep(_CONTAINER_POLL_S)
            self._identity(ticket)
        self._containers[ticket.seq] = inside
        return inside

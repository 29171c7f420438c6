"""Passes the frames of streams between clients and nodes, which may not speak to each other.

It keeps no data, only routes, and those only in memory. A client that hears nothing asks for its route again,
so a stream outlasts a restart or a failover.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn, cast

import anyio
from nats.aio.msg import Msg

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.streams import Admission, admit
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state_machine import Call
from bidwire_shared.protocol import api
from bidwire_shared.protocol.streams import Port, Route
from bidwire_shared.protocol.subjects import TICKET, Subjects, sender_of, stream_key_of, subject_id
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import encode

# A route goes once its client has been silent for a whole period.
_SWEEP_S = 60.0


@dataclass(slots=True)
class _Route:
    node: str
    to_client: str
    to_node: str
    # The client, the attempt and the port, for a stream to one.
    forward: tuple[str, Route, int] | None
    used: bool = True


class StreamRelay:
    """`run_call` gives a command's answer, once the journal has what it changed."""

    def __init__(
        self,
        cluster: SchedulerState,
        subjects: Subjects,
        connection: Connection,
        run_call: Callable[[Call], Awaitable[object]],
    ) -> None:
        self._cluster, self._subjects, self._connection = cluster, subjects, connection
        self._run_call = run_call
        self._routes: dict[str, _Route] = {}
        # A browser makes many connections, and one entry in the audit stands for them while any is in use.
        self._audited: set[tuple[str, Route, int] | None] = set()

    async def run(self) -> NoReturn:
        await self._connection.subscribe(self._subjects.up_stream("*", "*.*"), self._from_node)
        while True:
            await anyio.sleep(_SWEEP_S)
            self._routes = {key: route for key, route in self._routes.items() if route.used}
            self._audited &= {route.forward for route in self._routes.values()}
            for route in self._routes.values():
                route.used = False

    async def open(self, caller: Caller, request: api.OpenStream) -> Route:
        """A node acts only on a ticket, and gets that only once the audit's entry is stored."""
        route, ticket = admit(self._cluster, caller, request)
        key, target, is_new = f"{caller.client}.{request.id}", request.target, request.attempt is None
        forward = (caller.client, route, target.number) if isinstance(target, Port) else None
        if is_new and forward not in self._audited:
            call = Call(None, caller.client, request, caller.admin)
            route, ticket = cast(Admission, await self._run_call(call))
            self._audited |= {forward} - {None}
        node = subject_id(route.node)
        to_client = self._subjects.client_stream(caller.client, request.id)
        self._routes[key] = _Route(node, to_client, self._subjects.down_stream(node, key), forward)
        if is_new:
            await self._connection.publish(
                self._subjects.down_stream(node, f"{key}.{TICKET}"), encode(ticket)
            )
        return route

    async def take(self, message: Msg) -> bool:
        """Of what clients send on their subject for files, the frames. Their reply subject tells them."""
        client, stream = sender_of(message.subject), message.reply.rpartition(".")[2]
        if message.reply != self._subjects.client_stream(client, stream):
            return False
        if route := self._routes.get(f"{client}.{stream}"):
            route.used = True
            await self._connection.publish(route.to_node, message.data)
        return True

    async def _from_node(self, message: Msg) -> None:
        route = self._routes.get(stream_key_of(message.subject))
        if route and route.node == sender_of(message.subject):
            await self._connection.publish(route.to_client, message.data)

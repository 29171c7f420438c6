"""Holds a free port for each member of a task across nodes until it starts, and checks the way to rank 0.

Rank 0's port greets whoever connects with the attempt's name. So a member knows that it has reached that
node and no other, and both learn which of their addresses lead to each other.
"""

import asyncio
import contextlib
import errno
import ipaddress
import os
import random
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import anyio

from bidwire_node.events import Launch, Route
from bidwire_node.keeper.protocol import NODE_FAILED, StartError
from bidwire_shared.protocol.messages import Contact

# Below those that the kernel gives out by itself, so that none takes it before the task listens there.
PORTS = range(20000, 30000)
_PORT_TRIES = 100
REACH_S = 10.0
_AGAIN_S = 0.5


@dataclass(slots=True)
class _Port:
    """`reached_at` is the address of ours at which the first other member arrived."""

    socket: socket.socket
    server: asyncio.Server | None = None
    reached: anyio.Event = field(default_factory=anyio.Event)
    reached_at: str = ""


class Ports:
    """`address` is the node's `--address`. `ends` gives the two addresses of its connection to NATS."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.ends: Callable[[], tuple[str, str]] = lambda: ("", "")
        self._ports: dict[int, _Port] = {}

    async def open(self, launch: Launch) -> Contact:
        """Raises `OSError`. Call `close` even then."""
        port = self._ports[launch.seq] = _Port(_bound_socket())
        number, secret = port.socket.getsockname()[1], ""
        if not launch.grant.rank:
            greet = partial(_greet, port, _greeting(launch))
            port.server, secret = await asyncio.start_server(greet, sock=port.socket), secrets.token_hex(16)
        own, server = ("" if _is_loopback(end) else end for end in self.ends())
        return Contact(number, self._address or own, server, secret)

    def close(self, seq: int) -> None:
        if port := self._ports.pop(seq, None):
            (port.server or port.socket).close()

    async def route(self, launch: Launch) -> Route:
        """Raises `StartError`. Rank 0 waits for another member, which fails the attempt if it cannot come."""
        if launch.grant.rank:
            own, rank_0 = await _reach(launch)
        else:
            port = self._ports[launch.seq]
            await port.reached.wait()
            own = rank_0 = port.reached_at
        return Route(rank_0, *_interface_of(own))


def _bound_socket() -> socket.socket:
    """On every address, as the frameworks will bind it."""
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    for number in random.sample(PORTS, _PORT_TRIES):
        try:
            return socket.create_server(("", number), family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"the ports from {PORTS[0]} to {PORTS[-1]} are in use")


def _greeting(launch: Launch) -> bytes:
    """Anyone may connect, so it shows nothing that is not public."""
    return f"bidwire {launch.job} {launch.grant.index} {launch.grant.number}\n".encode()


async def _greet(
    port: _Port, greeting: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError), anyio.move_on_after(REACH_S):
        own = _address_of(writer, "sockname")
        if await reader.readexactly(len(greeting)) == greeting:
            writer.write(greeting)
            if not port.reached_at:
                port.reached_at = own
                port.reached.set()
            # Whoever closes first keeps the port for a minute.
            await reader.read(1)


async def _reach(launch: Launch) -> tuple[str, str]:
    """The two ends of a connection to rank 0, ours first."""
    assert launch.peers
    host, port, greeting = launch.peers.hosts[0], launch.peers.ports[0], _greeting(launch)
    cause = "no answer"
    with anyio.move_on_after(REACH_S):
        while True:
            try:
                reader, writer = await asyncio.open_connection(host, port)
                with contextlib.closing(writer):
                    writer.write(greeting)
                    if await reader.readline() == greeting:
                        return _address_of(writer, "sockname"), _address_of(writer, "peername")
                cause = "something else answers there"
            except (OSError, ValueError) as error:
                cause = _cause(error)
            await anyio.sleep(_AGAIN_S)
    nodes = launch.grant.members
    raise StartError(
        NODE_FAILED,
        f"{nodes[launch.grant.rank]} cannot reach rank 0 on {nodes[0]} at {host}, port {port} ({cause}):"
        f" open the network between them, or start {nodes[0]} with an --address at which others reach it",
    )


def _cause(error: OSError | ValueError) -> str:
    if isinstance(error, socket.gaierror):
        return "that name is unknown"
    return os.strerror(error.errno).lower() if isinstance(error, OSError) and error.errno else "no connection"


def _address_of(writer: asyncio.StreamWriter, end: str) -> str:
    return str(writer.get_extra_info(end)[0]).removeprefix("::ffff:")


def _is_loopback(address: str) -> bool:
    return not address or ipaddress.ip_address(address).is_loopback


def _interface_of(address: str) -> tuple[str, bool]:
    """Its name, and whether another's name starts with that."""
    import psutil

    interfaces = psutil.net_if_addrs()
    wanted = {address, "127.0.0.1"} if _is_loopback(address) else {address}
    name = next((name for name, its in interfaces.items() if wanted & {each.address for each in its}), "")
    return name, any(other != name and other.startswith(name) for other in interfaces)

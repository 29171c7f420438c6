"""Joins a stream to a TCP port on a task's loopback."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import anyio

from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.streams.containers import Inside, sockets_inside
from bidwire_node.streams.output import send_output
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.streams import TASK_ENDED, Data, End, Eof, Opened
from bidwire_shared.runtime.descriptors import reset_on_close, write
from bidwire_shared.transport.stream_link import StreamLink

_CONNECT_S = 10.0
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


async def serve_port(
    link: StreamLink, task: str, port: int, inside: Inside | None, ended: asyncio.Future[None]
) -> End:
    """`ended` is done once the task is. The port may be another program's, which would stay."""
    with await _connect(task, port, inside) as peer:
        reset_on_close(peer, True)
        await link.send(Opened())
        fed: asyncio.Future[None] = asyncio.Future()

        async def feed() -> None:
            with contextlib.suppress(OSError):
                while not isinstance(item := await link.receive(), Eof):
                    if isinstance(item, Data):
                        await write(peer.fileno(), item.data)
                reset_on_close(peer, False)
                peer.shutdown(socket.SHUT_WR)
            fed.set_result(None)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(feed)
            try:
                if await send_output(link, peer.fileno(), ended):
                    await link.send(Eof())
                    await asyncio.wait([fed, ended], return_when=asyncio.FIRST_COMPLETED)
                    end = End()
                else:
                    end = End(None, TASK_ENDED, f"{task} has ended")
            except OSError as error:
                end = End(
                    None, "port_broke", f"the connection to port {port} of {task} broke: {cause(error)}"
                )
            tasks.cancel_scope.cancel()
    return end


async def _connect(task: str, port: int, inside: Inside | None) -> socket.socket:
    hosts, note = _LOOPBACK, ""
    if not inside or inside.has_nodes_network:
        sockets = list(_own_sockets())
    elif not (sockets := await sockets_inside(inside)):
        if not inside.address:
            raise ClusterError(f"the node cannot reach the network of the container of {task}", "unreachable")
        sockets, hosts = [socket.socket()], {socket.AF_INET: inside.address}
        note = ". This node reaches a container only by its address, so the server must listen on 0.0.0.0"
    problem = f"nothing listens on port {port} of {task}{note}"
    try:
        for each in list(sockets):
            each.setblocking(False)
            try:
                with anyio.fail_after(_CONNECT_S):
                    await asyncio.get_running_loop().sock_connect(each, (hosts[each.family], port))
            except TimeoutError:
                problem = f"port {port} of {task} takes no connection within {_CONNECT_S:g}s"
            except OSError:
                continue
            else:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sockets.remove(each)
                return each
    finally:
        for each in sockets:
            each.close()
    raise ClusterError(problem, "port_closed")


def _own_sockets() -> Iterator[socket.socket]:
    yield socket.socket()
    with contextlib.suppress(OSError):
        yield socket.socket(socket.AF_INET6)

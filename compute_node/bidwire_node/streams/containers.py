"""Finds a task's container once it runs, and makes sockets in its network."""

import contextlib
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import anyio

from bidwire_node.keeper.protocol import Container
from bidwire_node.programs import ask, running

_ANSWER_S = 20.0
_FORMAT = (
    "--format={{.Id}} {{.State.Pid}} {{.HostConfig.NetworkMode}}"
    "{{range .NetworkSettings.Networks}} {{.IPAddress}}{{end}}"
)
# A socket stays in the network where it was made. Only a process with one thread may join a user namespace,
# which an agent that is not root must do first.
_MAKE_SOCKETS = """import ctypes, os, socket, sys
setns, made = ctypes.CDLL(None).setns, []
user, net = (os.open(f"/proc/{sys.argv[1]}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net"))
if setns(net, 0) == 0 or (setns(user, 0) == 0 and setns(net, 0) == 0):
    try:
        made.append(socket.socket().detach())
        made.append(socket.socket(socket.AF_INET6).detach())
    finally:
        socket.send_fds(socket.socket(fileno=0), [b"."], made)
"""


class Inside(NamedTuple):
    """A running container. `address` is empty if it has none."""

    id: str
    pid: int
    has_nodes_network: bool
    address: str


async def look_inside(container: Container) -> Inside | None:
    """None while it does not run."""
    answer = await ask((container.client, "container", "inspect", _FORMAT, container.name), _ANSWER_S)
    match answer.stdout.split():
        case [found, pid, network, *addresses] if pid.isdigit() and int(pid):
            return Inside(found, int(pid), network == "host", addresses[0] if addresses else "")
    return None


async def sockets_inside(inside: Inside) -> list[socket.socket]:
    """One for each kind of address. None if the agent may not enter, as with Docker when it is not root."""
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.suppress(OSError), anyio.move_on_after(_ANSWER_S):
        # The pid may be another process's by now, or one of a virtual machine's.
        if inside.id.encode() in Path(f"/proc/{inside.pid}/cgroup").read_bytes():
            argv = (sys.executable, "-I", "-S", "-c", _MAKE_SOCKETS, str(inside.pid))
            async with running(argv, stdin=theirs.fileno(), cwd="/") as child:
                await child.wait()
            ours.setblocking(False)
            made = [socket.socket(fileno=fd) for fd in socket.recv_fds(ours, 1, 2)[1]]
            for each in made:
                each.set_inheritable(False)
            return made
    return []

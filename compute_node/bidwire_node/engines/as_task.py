"""Calls a function with a task's rights: in a child, unless those are the agent's own.

A process has one user and one working folder, so a thread would not do. The child's real user stays the
agent's, so the task can neither signal nor trace it. Starting one takes a hundred times as long as most
work, so it stays for a moment, for further work as the same user.
"""

import asyncio
import os
import pickle
import pwd
import queue
import socket
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple, cast

import anyio

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.runtime.threads import in_thread

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_CHILD = (sys.executable, "-P", "-c", f"import {__name__} as child; child.main()")
_IDLE_S = 2.0
_LENGTH = struct.Struct(">Q")
_READ_BYTES = 2**16


class _Child:
    """It reads requests from its stdin, a socket, and answers there. Each message follows its length."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self.timer: asyncio.TimerHandle | None = None
        with theirs:
            try:
                # In its own session, a Ctrl-C for the agent is not its failure.
                self.process = subprocess.Popen(
                    _CHILD, cwd="/", stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
                )
            except BaseException:
                self._socket.close()
                raise

    async def ask(self, request: bytes) -> bytes | None:
        """None if it has died."""
        loop, reply = asyncio.get_running_loop(), bytearray()
        try:
            await loop.sock_sendall(self._socket, _LENGTH.pack(len(request)) + request)
            while len(reply) < _LENGTH.size or len(reply) < _LENGTH.size + _LENGTH.unpack_from(reply)[0]:
                if not (data := await loop.sock_recv(self._socket, _READ_BYTES)):
                    return None
                reply += data
        except ConnectionError:
            return None
        return bytes(reply[_LENGTH.size :])

    def end(self) -> None:
        self.process.kill()
        self._socket.close()
        threading.Thread(target=self.process.wait, name="child-reaper", daemon=True).start()


# By user, the one that worked last at the end.
_idle: defaultdict[str | None, list[_Child]] = defaultdict(list)


async def as_task(work: Callable[[Rights, *_Args], _T], rights: Rights, *args: *_Args) -> _T:
    """Raises the `OSError` or `BidwireError` of `work`. Cancelling stops it."""
    if rights.are_the_agents:
        return await in_thread(work, rights, *args)
    request = await in_thread(pickle.dumps, (work, rights, args))
    child, reply = _take_child(rights.user), None
    try:
        reply = await child.ask(request)
    finally:
        if reply is None:
            child.end()
            # The caller may clear up after it.
            with anyio.CancelScope(shield=True):
                await in_thread(child.process.wait)
    if reply is None:
        raise ClusterError(f"the process that handles the task's files ended with {child.process.returncode}")
    _keep_child(rights.user, child)
    result, error = pickle.loads(reply)
    if error:
        raise error
    return cast(_T, result)


def _take_child(user: str | None) -> _Child:
    while _idle[user]:
        child = _idle[user].pop()
        assert child.timer
        child.timer.cancel()
        if child.process.poll() is None:
            return child
        child.end()
    return _Child()


def _keep_child(user: str | None, child: _Child) -> None:
    def end() -> None:
        _idle[user].remove(child)
        child.end()

    _idle[user].append(child)
    child.timer = asyncio.get_running_loop().call_later(_IDLE_S, end)


def _read_requests(requests: queue.SimpleQueue[bytes]) -> None:
    """Exits with the agent. The next one does the work again, and must not find this child still at it."""
    try:
        with open(0, "rb", closefd=False) as agent:
            while length := agent.read(_LENGTH.size):
                requests.put(agent.read(*_LENGTH.unpack(length)))
    finally:
        os._exit(1)


def _answer(request: bytes) -> bytes:
    with as_agent():
        # This imports the work's module, which the user may be unable to read.
        work, rights, args = pickle.loads(request)
    result, failure = None, None
    try:
        if rights.user:
            os.seteuid(os.getuid())
            user = pwd.getpwnam(rights.user)
            os.initgroups(user.pw_name, user.pw_gid)
            os.setegid(user.pw_gid)
            os.seteuid(user.pw_uid)
        result = work(rights, *args)
    except (OSError, BidwireError) as error:
        failure = error
    with as_agent():
        # The work may have entered a folder of its task's.
        os.chdir("/")
        return pickle.dumps((result, failure))


def main() -> None:
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    with open(0, "wb", closefd=False) as agent:
        while True:
            reply = _answer(requests.get())
            agent.write(_LENGTH.pack(len(reply)) + reply)
            agent.flush()

"""The agent's end of the connection to its keeper, which it starts when none runs."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Literal, cast

import anyio
import msgspec

from bidwire_node.keeper.layout import CACHE, Layout
from bidwire_node.keeper.protocol import Inventory, Notice, Order, Probe, Probed, frame, take_frames
from bidwire_shared.errors import ClusterError

_KEEPER_MODULE = "bidwire_node.keeper"
_OPEN_TIMEOUT_S = 30.0
_CLOSE_TIMEOUT_S = 5.0
_STOP_TIMEOUT_S = 10.0
_RETRY_S = 0.01
_DIED = "its keeper died"
_MAX_SOCKET_PATH_BYTES = 100

_decode_inventory = msgspec.msgpack.Decoder(Inventory).decode
_decode_notices = msgspec.msgpack.Decoder(list[Notice | Probed]).decode


def log_path(state_dir: Path, seq: int, stream: Literal["stdout", "stderr"]) -> Path:
    """The file exists from the stream's first byte until the attempt is forgotten, and only grows."""
    return Path(Layout(state_dir).log(seq, stream))


class _Connection(asyncio.Protocol):
    """Holds back what follows the inventory until `delivering`, so that the agent sees them in order."""

    transport: asyncio.Transport

    def __init__(self, on_notices: Callable[[list[Notice]], None], on_lost: Callable[[], None]) -> None:
        self._on_notices, self._on_lost = on_notices, on_lost
        self.delivering = False
        self.inventory: Inventory | None = None
        self.answered = asyncio.Event()
        self.closed = asyncio.Event()
        self.probes: list[asyncio.Future[str]] = []
        self._buffer = bytearray()
        self._bodies: list[bytearray] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._bodies += take_frames(self._buffer)
        if self.inventory is None and self._bodies:
            self.inventory = _decode_inventory(self._bodies.pop(0))
            self.answered.set()
        self.deliver()

    def connection_lost(self, exc: Exception | None) -> None:
        self.answered.set()
        self.closed.set()
        while self.probes:
            self._answer_probe(_DIED)
        self.deliver()

    def _answer_probe(self, trouble: str) -> None:
        if self.probes and not (answer := self.probes.pop(0)).cancelled():
            answer.set_result(trouble)

    def deliver(self) -> None:
        if self.delivering and self._bodies:
            bodies, self._bodies = self._bodies, []
            notices = []
            for notice in (notice for body in bodies for notice in _decode_notices(body)):
                if isinstance(notice, Probed):
                    self._answer_probe(notice.trouble)
                else:
                    notices.append(notice)
            self._on_notices(notices)
        if self.delivering and self.closed.is_set():
            self.delivering = False
            self._on_lost()


class KeeperLink:
    """Neither callback runs before `open` has returned, or after `close` was called."""

    def __init__(
        self, state_dir: Path, on_notices: Callable[[list[Notice]], None], on_lost: Callable[[], None]
    ) -> None:
        self._layout = Layout(state_dir)
        self._new_connection = partial(_Connection, on_notices, on_lost)
        self._connection: _Connection | None = None
        self._child: subprocess.Popen[bytes] | None = None

    async def open(self) -> Inventory:
        """Attach to the folder's keeper, starting one if need be. Raises ClusterError if it cannot serve."""
        if self._connection:
            self._connection.delivering = False
            self._connection.transport.close()
            self._connection = None
        try:
            with anyio.move_on_after(_OPEN_TIMEOUT_S):
                while True:
                    if inventory := await self._try_to_attach():
                        return inventory
                    # A keeper that was just exiting, or one that lost the race for the lock.
                    await anyio.sleep(_RETRY_S)
        except OSError as error:
            raise ClusterError(f"Cannot start a keeper in {self._layout.state}: {error}.") from error
        raise ClusterError(
            f"The keeper of {self._layout.state} did not answer within {_OPEN_TIMEOUT_S:g}s. "
            f"Its pid is in {self._layout.lock}, and its errors are in {self._layout.stderr}."
        )

    async def _try_to_attach(self) -> Inventory | None:
        loop, existing = asyncio.get_running_loop(), connect(self._layout.socket)
        sock = existing or self._start_keeper()
        _, connection = await loop.create_unix_connection(self._new_connection, sock=sock)
        try:
            await connection.answered.wait()
        except BaseException:
            connection.transport.abort()
            raise
        inventory = connection.inventory
        if inventory and not inventory.refusal:
            self._connection = connection
            connection.delivering = True
            loop.call_soon(connection.deliver)
            return inventory
        connection.transport.abort()
        code = None if existing else await self._child_exit()
        if inventory and inventory.refusal:
            raise ClusterError(inventory.refusal)
        if code and code > 0:
            raise ClusterError(f"The keeper failed to start (exit code {code}): see {self._layout.stderr}.")
        return None

    def _start_keeper(self) -> socket.socket:
        """It is born connected, so it cannot find itself idle and exit before we attach."""
        self._layout.create()
        with open(self._layout.stderr, "ab") as stderr:
            ours, theirs = socket.socketpair()
            with theirs:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", _KEEPER_MODULE, self._layout.state, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        threading.Thread(target=self._child.wait, name="keeper-reaper", daemon=True).start()
        return ours

    async def _child_exit(self) -> int | None:
        return (
            await anyio.to_thread.run_sync(self._child.wait, abandon_on_cancel=True) if self._child else None
        )

    def send(self, orders: list[Order]) -> None:
        """Never blocks. Without a keeper the orders are dropped, as the next inventory will show."""
        if orders and self._connection and not self._connection.transport.is_closing():
            self._connection.transport.write(frame(orders))

    def probe(self, order: Probe) -> Awaitable[str]:
        """Gives `Probed.trouble`. Only for a keeper whose inventory has `confines`."""
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if self._connection and not self._connection.closed.is_set():
            self._connection.probes.append(answer)
            self.send([order])
        else:
            answer.set_result(_DIED)
        return answer

    async def close(self) -> None:
        """Deliver the orders sent and detach. Tasks run on; with none, this waits for the keeper to exit."""
        connection, self._connection = self._connection, None
        if connection is None:
            return
        connection.delivering = False
        with anyio.move_on_after(_CLOSE_TIMEOUT_S, shield=True):
            if not connection.transport.is_closing():
                with contextlib.suppress(OSError):
                    connection.transport.write_eof()
            await connection.closed.wait()
            if not os.path.exists(self._layout.socket):
                await self._child_exit()
        connection.transport.abort()


def connect(path: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
            connection.connect(path)
        else:
            # Not under TMPDIR, which may be just as long.
            with tempfile.TemporaryDirectory(dir="/tmp") as short:
                os.symlink(path, f"{short}/socket")
                connection.connect(f"{short}/socket")
    except OSError:
        connection.close()
        return None
    return connection


def make_room(state_dir: Path) -> None:
    """On a low disk, free what a node that is not running can. For whoever must write before it starts."""
    from bidwire_node.keeper.disk.free_space import watched_spaces

    layout = Layout(state_dir)
    if not os.path.exists(layout.lock) or not any(space.low for space in watched_spaces(layout.state)):
        return
    with contextlib.suppress(OSError), open(state_dir / "lock", "rb") as agents_lock:
        fcntl.flock(agents_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(state_dir / CACHE, ignore_errors=True)
        # A keeper with no agent and no task frees what it can, and exits.
        subprocess.run(
            [sys.executable, "-P", "-m", _KEEPER_MODULE, layout.state], capture_output=True, check=False
        )


def stop_keeper(state_dir: Path) -> None:
    """Kill every task and the keeper, and wait for them. The next keeper reports those attempts lost."""
    from bidwire_node.keeper.ledger import read_ledger
    from bidwire_node.keeper.recovery import kill_leftovers, remove_volumes, tell_containers

    layout = Layout(state_dir)
    if not os.path.exists(layout.lock):
        return
    deadline = time.monotonic() + 2 * _STOP_TIMEOUT_S
    while (lock := layout.try_lock()) is None:
        if time.monotonic() > deadline:
            raise ClusterError(f"The keeper of {layout.state} did not stop. Its pid is in {layout.lock}.")
        _terminate(layout)
        time.sleep(_RETRY_S)
    try:
        # A keeper that was killed has left its tasks running.
        try:
            entries = read_ledger(layout.ledger)
        except ClusterError:
            return
        kill_leftovers(entries.values())
        # No agent may ever come to do it.
        tell_containers(entries.values(), "rm", "--force", "--volumes")
        remove_volumes(entries.values())
    finally:
        os.close(lock)


def _terminate(layout: Layout) -> None:
    import psutil

    # The lock's file has no pid yet, or an old one, in the keeper's first moment.
    with contextlib.suppress(ValueError, psutil.Error):
        keeper = psutil.Process(int(Path(layout.lock).read_bytes()))
        # A keeper may be of an earlier release, whose package had another name.
        if not any(word.endswith(".keeper") for word in keeper.cmdline()):
            return
        keeper.terminate()
        keeper.resume()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while keeper.is_running() and keeper.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                keeper.kill()
                return
            time.sleep(_RETRY_S)

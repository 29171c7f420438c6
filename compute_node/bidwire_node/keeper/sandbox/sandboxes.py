"""The keeper's sandboxes. Plain tasks with the same confinement share one, and a staged task has its own."""

import contextlib
import fcntl
import os
import pwd
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from bidwire_node.keeper import passing
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.io_counts import Written
from bidwire_node.keeper.processes.reaping import Used
from bidwire_node.keeper.processes.spawn import find_user
from bidwire_node.keeper.processes.tree import Subreaper
from bidwire_node.keeper.protocol import NODE_FAILED, Confinement, Spawn, StartError
from bidwire_node.keeper.sandbox import spawner
from bidwire_node.keeper.sandbox.mounts import TEMP_FOLDERS
from bidwire_node.keeper.sandbox.spawner import EXIT, OpenTerminal, Plan, Reply, Request

_IDLE_S = 5.0
# Room for the exits of all the tasks that a node may run, so that a spawner never waits for the keeper.
_EXITS_BYTES = 1 << 18
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class Exit(NamedTuple):
    pid: int
    status: int
    written: Written
    used: Used


class Sandbox:
    """Nothing of it exists before `Sandboxes.make`. All that it has on disk is in `scratch`."""

    def __init__(self, confinement: Confinement, scratch: str, shared: bool) -> None:
        self.confinement, self.scratch, self.shared = confinement, scratch, shared
        self.work = f"{scratch}/work"
        view = confinement.view
        self.view = replace(view, open=(*view.open, self.work, confinement.home))
        # Where its /tmp and /var/tmp are on the machine.
        self.temp_folders = {
            path: path if view.access(path) == "open" else f"{scratch}/{name}"
            for path, name in TEMP_FOLDERS.items()
        }
        self.spawner = self.init = 0
        self.link: socket.socket | None = None
        self.exits = -1
        # The tasks' main processes whose exits are still to come, and what those before them wrote.
        self.pids: set[int] = set()
        self.written = Written()
        # Of its attempts that are not finished.
        self.attempts = 0
        self.idle_since = time.monotonic()

    def start(self, order: Spawn, cwd: str, mark: int, fds: list[int]) -> int:
        """Returns the pid once the program runs. Raises StartError."""
        return self.ask(Request(replace(order, confinement=None), cwd, mark), fds)[0]

    def hold(self, pid: int) -> None:
        """That process is an attempt's main one."""
        self.pids.add(pid)
        self.attempts += 1

    def open_terminal(self) -> tuple[int, int]:
        ours, theirs = self.ask(OpenTerminal(), [])[1]
        return ours, theirs

    def ask(self, request: Request | OpenTerminal | None, fds: list[int]) -> tuple[int, list[int]]:
        """The reply's pid and descriptors."""
        try:
            if not self.link:
                raise EOFError
            if request:
                passing.send(self.link, request, fds)
            body, fds = passing.receive(self.link)
        except (EOFError, ConnectionError):
            raise StartError(NODE_FAILED, "the task's sandbox was killed") from None
        if (reply := _decode_reply(body)).exit_code:
            raise StartError(reply.exit_code, reply.error)
        return reply.pid, fds

    def take_exits(self) -> Iterator[Exit]:
        with contextlib.suppress(BlockingIOError):
            while self.exits >= 0 and (data := os.read(self.exits, 128 * EXIT.size)):
                for pid, status, *counts, cpu_s, peak_bytes in EXIT.iter_unpack(data):
                    self.pids.discard(pid)
                    self.written = self.written.plus(written := Written(*counts))
                    yield Exit(pid, status, written, Used(cpu_s, peak_bytes))


class Sandboxes:
    """`by_spawner` has each until its spawner is reaped. An exit wakes the selector, as SIGCHLD does."""

    def __init__(
        self,
        layout: Layout,
        remove: Callable[[str], None],
        subreaper: Subreaper,
        selector: selectors.BaseSelector,
    ) -> None:
        self.by_spawner: dict[int, Sandbox] = {}
        self._layout, self._remove, self._subreaper, self._selector = layout, remove, subreaper, selector
        self._shared: dict[Confinement, Sandbox] = {}

    def choose(self, confinement: Confinement, shared: bool) -> Sandbox:
        known = self._shared.get(confinement) if shared else None
        return known or Sandbox(confinement, f"{self._layout.sandboxes}/{os.urandom(4).hex()}", shared)

    def make(self, sandbox: Sandbox) -> None:
        """Unless it is there. Raises StartError or OSError."""
        if sandbox.link:
            return
        user = find_user(sandbox.confinement.user)
        try:
            _make_home(sandbox.confinement.home, user)
            _make_scratch(sandbox)
            self._fork(sandbox, Plan(sandbox.view, sandbox.confinement.devices, sandbox.scratch, user))
            sandbox.init = sandbox.ask(None, [])[0]
        except (StartError, OSError):
            self.drop(sandbox)
            raise
        if sandbox.shared:
            self._shared[sandbox.confinement] = sandbox

    def _fork(self, sandbox: Sandbox, plan: Plan) -> None:
        with contextlib.ExitStack() as spawners:
            sandbox.link, link = socket.socketpair()
            spawners.enter_context(link)
            sandbox.exits, exits = os.pipe()
            spawners.callback(os.close, exits)
            os.set_blocking(sandbox.exits, False)
            self._selector.register(sandbox.exits, selectors.EVENT_READ)
            with contextlib.suppress(OSError):
                fcntl.fcntl(exits, fcntl.F_SETPIPE_SZ, _EXITS_BYTES)
            if (pid := os.fork()) == 0:
                spawner.run(plan, link, exits, self._subreaper)
        sandbox.spawner, self.by_spawner[pid] = pid, sandbox

    def release(self, sandbox: Sandbox) -> None:
        """One of its attempts is finished."""
        sandbox.attempts -= 1
        sandbox.idle_since = time.monotonic()
        if not sandbox.attempts and not (sandbox.shared and sandbox.link):
            self.drop(sandbox)

    def drop_idle(self, at_once: bool = False) -> None:
        since = time.monotonic() - (0 if at_once else _IDLE_S)
        for sandbox in self.by_spawner.values():
            if sandbox.link and not sandbox.attempts and sandbox.idle_since <= since:
                self.drop(sandbox)

    @property
    def any_idle(self) -> bool:
        return any(sandbox.link and not sandbox.attempts for sandbox in self.by_spawner.values())

    def drop(self, sandbox: Sandbox) -> None:
        """The kernel kills whatever is left in it."""
        if sandbox.link:
            sandbox.link.close()
        if sandbox.exits >= 0:
            self._selector.unregister(sandbox.exits)
            os.close(sandbox.exits)
        sandbox.link, sandbox.exits = None, -1
        self._shared = {key: other for key, other in self._shared.items() if other is not sandbox}
        if not sandbox.attempts:
            self._remove(sandbox.scratch)


def _make_home(home: str, user: pwd.struct_passwd | None) -> None:
    os.makedirs(os.path.dirname(home), 0o700, exist_ok=True)
    os.makedirs(home, 0o700, exist_ok=True)
    # All of it, for the node may have had another --run-as. The top is last, as the sign that it is done.
    if user and os.stat(home).st_uid != user.pw_uid:
        for _, folders, files, fd in os.fwalk(home):
            for name in *folders, *files:
                os.chown(name, user.pw_uid, user.pw_gid, dir_fd=fd, follow_symlinks=False)
        os.chown(home, user.pw_uid, user.pw_gid)


def _make_scratch(sandbox: Sandbox) -> None:
    os.mkdir(sandbox.scratch, 0o700)
    for name, mode in {"root": 0o700, "work": 0o755, **dict.fromkeys(TEMP_FOLDERS.values(), 0o1777)}.items():
        os.mkdir(path := f"{sandbox.scratch}/{name}")
        os.chmod(path, mode)

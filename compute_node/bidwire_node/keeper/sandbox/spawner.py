"""The keeper's child that makes one sandbox, starts its tasks and tells the keeper how they ended.

Entering a sandbox from the keeper would cost each task two forks of Python. This process is in it already,
except that only its children are in the pid namespace. So it spawns as cheaply as the keeper does, it knows
the machine's pids, and no task can see it. Once inside, Bidwire is hidden from it too.
"""

import contextlib
import errno
import gc
import os
import pwd
import select
import signal
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from bidwire_node.keeper.passing import receive, send
from bidwire_node.keeper.processes.io_counts import parse_written
from bidwire_node.keeper.processes.oom import TASK_SCORE, OomScore
from bidwire_node.keeper.processes.reaping import used_by
from bidwire_node.keeper.processes.spawn import cause, fork_program, start_process
from bidwire_node.keeper.processes.stdio import Stdio
from bidwire_node.keeper.processes.tree import Subreaper
from bidwire_node.keeper.protocol import NODE_FAILED, Spawn, StartError
from bidwire_node.keeper.sandbox import syscalls
from bidwire_node.keeper.sandbox.mounts import build_root
from bidwire_node.keeper.view import View
from bidwire_shared.wire import Wire

# A task's pid, its wait status, the two counts of what it wrote, and what it used.
EXIT = struct.Struct("4qdq")
_PROGRAMS = "/usr/bin:/bin:/run/current-system/sw/bin"


class Request(Wire, tag="start"):
    """It comes with the task's `Stdio` and, if it has one, the file that joins its cgroup."""

    order: Spawn
    cwd: str
    mark: int


class OpenTerminal(Wire, tag="terminal"):
    """The reply comes with its two sides. One from outside would have no name here, and tmux needs that."""


class Reply(Wire):
    """The first has the pid of the sandbox's init. With an `exit_code`, it is a StartError."""

    pid: int = 0
    exit_code: int = 0
    error: str = ""


class Plan(NamedTuple):
    view: View
    devices: tuple[str, ...]
    scratch: str
    user: pwd.struct_passwd | None


_decode_request = msgspec.msgpack.Decoder(Request | OpenTerminal).decode


def run(plan: Plan, link: socket.socket, exits: int, subreaper: Subreaper) -> NoReturn:
    """In a fork of the keeper. It ends, and the sandbox with it, when the keeper closes `link`."""
    try:
        # The keeper's objects must not close descriptors whose numbers are used again.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, link.fileno(), exits}:
            with contextlib.suppress(OSError):
                os.close(fd)
        _Spawner(link, exits, subreaper).serve(plan)
    except (EOFError, ConnectionError):
        pass
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(0)


class _Spawner:
    def __init__(self, link: socket.socket, exits: int, subreaper: Subreaper) -> None:
        self._link, self._exits, self._subreaper = link, exits, subreaper
        # While the machine's /proc is still there.
        self._oom_score = OomScore()
        self._io_counts = os.open("/proc/self/io", os.O_RDONLY) if os.path.exists("/proc/self/io") else None

    def serve(self, plan: Plan) -> None:
        ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        try:
            init = make_sandbox(plan)
        except StartError as error:
            return self._refuse(error)
        send(self._link, Reply(init))
        waiting = select.poll()
        for fd in self._link.fileno(), ended:
            waiting.register(fd, select.POLLIN)
        while True:
            ready = dict(waiting.poll())
            if ended in ready:
                os.read(ended, 4096)
                if init in self._reap():
                    return None
            if self._link.fileno() in ready:
                body, fds = receive(self._link)
                if isinstance(request := _decode_request(body), Request):
                    self._start(request, fds)
                else:
                    self._open_terminal()

    def _open_terminal(self) -> None:
        try:
            sides = os.openpty()
        except OSError as error:
            self._refuse(StartError(NODE_FAILED, f"cannot open a terminal: {cause(error)}"))
        else:
            send(self._link, Reply(), sides)
            for fd in sides:
                os.close(fd)

    def _start(self, request: Request, fds: list[int]) -> None:
        count = 3 if request.order.stdin or request.order.terminal else 2
        self._subreaper.set_mark(request.mark)
        self._oom_score.set(TASK_SCORE)
        try:
            pid = start_process(request.order, request.cwd, Stdio(*fds[:count]), None, *fds[count:])
        except StartError as error:
            self._refuse(error)
        except OSError as error:
            self._refuse(StartError(NODE_FAILED, f"cannot start the task: {cause(error)}"))
        else:
            send(self._link, Reply(pid))
        finally:
            self._oom_score.set(None)
            self._subreaper.set_mark(None)
            for fd in fds:
                os.close(fd)

    def _refuse(self, error: StartError) -> None:
        send(self._link, Reply(0, error.exit_code, str(error).encode(errors="replace").decode()))

    def _reap(self) -> list[int]:
        pids = []
        with contextlib.suppress(ChildProcessError):
            while os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                before = parse_written(self._io_counts)
                pid, status, counts = os.wait3(0)
                written = parse_written(self._io_counts).minus(before)
                os.write(self._exits, EXIT.pack(pid, status, *written, *used_by(counts)))
                pids.append(pid)
        return pids


def make_sandbox(plan: Plan) -> int:
    """Returns the pid of its init, with this process inside and without privileges."""
    uid, gid, user = os.geteuid(), os.getegid(), plan.user
    if uid == 0 and not user:
        raise StartError(NODE_FAILED, "a confined task may not run as root")
    groups = os.getgrouplist(user.pw_name, user.pw_gid) if user else []

    def give_up_rights() -> None:
        if user:
            os.setgroups(groups)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
        syscalls.drop_privileges()
        syscalls.forbid_inspection()

    def become_init() -> NoReturn:
        """Any program that waits will do: the kernel reaps for one that ignores SIGCHLD."""
        step = "mount the sandbox's folders"
        try:
            os.setsid()
            os.umask(0o022)
            build_root(plan.view, plan.devices, plan.scratch)
            step = "start the sandbox's first process"
            give_up_rights()
            syscalls.die_with_parent()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.dup2(lifeline, 0)
            for fd in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
            os.execvpe("cat", ["cat"], {"PATH": _PROGRAMS})
        except OSError as error:
            raise _failed(step, error, f"{plan.scratch}/root") from None

    try:
        # Root needs no user namespace, so it can confine where those are forbidden.
        own_users = syscalls.NEW_USERS if uid else 0
        syscalls.unshare(own_users | syscalls.NEW_MOUNTS | syscalls.NEW_PIDS | syscalls.NEW_IPC)
        if own_users:
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{uid} {uid} 1"),
                ("gid_map", f"{gid} {gid} 1"),
            ):
                Path("/proc/self", name).write_bytes(text.encode())
        # Its other end stays open for as long as this process lives.
        lifeline, _ = os.pipe()
        init = fork_program(become_init)
        give_up_rights()
    except OSError as error:
        # That is how the kernel says that their number is limited, mostly to none.
        limited = OSError(errno.EPERM, "a sysctl user.max_*_namespaces allows no more")
        raise _failed("make namespaces", limited if error.errno == errno.ENOSPC else error) from None
    return init


def _failed(step: str, error: OSError, root: str = "") -> StartError:
    where = f" ({os.fsdecode(error.filename).removeprefix(root) or '/'})" if error.filename else ""
    return StartError(NODE_FAILED, f"cannot {step}: {cause(error)}{where}")

"""The further commands in running tasks, such as those of `bidwire exec`, from their start to their end."""

import os
import signal
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from bidwire_node.keeper.attempt import Attempt
from bidwire_node.keeper.processes import tree
from bidwire_node.keeper.processes.reaping import Used
from bidwire_node.keeper.protocol import NO_DETACH_KEYS, Spawn
from bidwire_node.keeper.sandbox.sandboxes import Sandbox
from bidwire_node.keeper.starter import Starter
from bidwire_node.keeper.streams.caller import Caller
from bidwire_node.keeper.streams.calls import Accepted, Exec, Finished
from bidwire_shared.protocol.streams import TASK_ENDED

_ENDED_FIRST = Finished(None, TASK_ENDED, "ended before the command did")
# A runtime's client passes on no hang-up, so the command's processes are found by this variable.
_VARIABLE = "BIDWIRE_EXEC"
_HANG_UP = """PATH=$PATH:/usr/bin:/bin
for each in /proc/[0-9]*; do grep -qs "$0" "$each/environ" && kill -HUP "${each#/proc/}"; done"""


class Guest(NamedTuple):
    """`hang_up` is what to run if its caller leaves, where a signal would not reach it."""

    host: Attempt
    caller: Caller
    hang_up: tuple[str, ...]


class Guests:
    def __init__(self, starter: Starter) -> None:
        self.by_pid: dict[int, Guest] = {}
        self._starter = starter
        # Each guest's input stays open until its client has sent all, so that no cut passes for the end.
        self._inputs: dict[int, int] = {}
        # The guest for which a `hang_up` command runs, by that command's pid.
        self._hanging_up: dict[int, int] = {}

    def start(self, host: Attempt, caller: Caller, call: Exec) -> None:
        """Raises StartError or OSError."""
        token = os.urandom(8).hex()
        pid, ours = self._starter.start_guest(host, _guest_order(host.order, call, token))
        self.by_pid[pid] = Guest(host, caller, _hang_up_command(host.order, token))
        caller.on_gone = partial(self._hang_up, pid)
        caller.accept(Accepted((1, 2, 0)[: len(ours.fds)], bool(call.terminal)), ours.fds)
        if ours.stdin is not None and not call.terminal:
            self._inputs[pid] = ours.stdin
            caller.on_call = lambda *_: self._close_input(pid)
        for fd in set(ours.fds) - {self._inputs.get(pid, -1)}:
            os.close(fd)

    def pids_in(self, host: Attempt) -> list[int]:
        return [pid for pid, guest in self.by_pid.items() if guest.host is host]

    def reaped(self, pid: int, status: int, used: Used) -> None:
        """Takes any process that is no task."""
        if (left := self._hanging_up.pop(pid, 0)) in self.by_pid:
            tree.ask_to_end(set(), left, signal.SIGHUP)
        elif guest := self.by_pid.get(pid):
            code, host = os.waitstatus_to_exitcode(status), guest.host
            if not host.sandbox:
                host.used = host.used.plus(used)
            # Its end may have come with its task's.
            cut = code != 0 and (host.returncode is not None or host.end_reason)
            self._finish(pid, _ENDED_FIRST if cut else Finished(128 - code if code < 0 else code))

    def host_ended(self, host: Attempt) -> None:
        for pid in self.pids_in(host):
            self._hang_up(pid)

    def sandbox_ended(self, sandbox: Sandbox) -> None:
        for pid in [pid for pid, guest in self.by_pid.items() if guest.host.sandbox is sandbox]:
            self._finish(pid, _ENDED_FIRST)

    def _finish(self, pid: int, finished: Finished) -> None:
        self._close_input(pid)
        self.by_pid.pop(pid).caller.finish(finished)

    def _close_input(self, pid: int) -> None:
        if pid in self._inputs:
            os.close(self._inputs.pop(pid))

    def _hang_up(self, pid: int) -> None:
        """In a container the command comes first, since the end of the runtime's client ends its input."""
        if not (guest := self.by_pid.get(pid)):
            return
        inside = guest.hang_up and guest.host.returncode is None
        if inside and (helper := self._starter.start_for(guest.host, guest.hang_up)):
            self._hanging_up[helper] = pid
        else:
            tree.ask_to_end(set(), pid, signal.SIGHUP)


def _guest_order(task: Spawn, call: Exec, token: str) -> Spawn:
    """The task's own order, with the command in place of its own. `token` is the guest's alone."""
    changed = dict.fromkeys(() if call.with_secrets else task.secret_names, "")
    if call.terminal:
        changed["TERM"] = call.terminal.term
    argv, env = call.argv, task.env | changed
    if container := task.identity.staged and task.identity.staged.container:
        flags = [f"--env={name}={value}" for name, value in (changed | {_VARIABLE: token}).items()]
        flags += ["--interactive"] * (call.stdin or bool(call.terminal))
        flags += ["--tty", NO_DETACH_KEYS] * bool(call.terminal)
        argv, env = (container.client, "exec", *flags, container.name, *task.exec_prefix, *argv), task.env
    return replace(task, argv=argv, env=env, stdin=call.stdin, terminal=call.terminal, merge_output=False)


def _hang_up_command(task: Spawn, token: str) -> tuple[str, ...]:
    if container := task.identity.staged and task.identity.staged.container:
        return container.client, "exec", container.name, "/bin/sh", "-c", _HANG_UP, f"{_VARIABLE}={token}"
    return ()

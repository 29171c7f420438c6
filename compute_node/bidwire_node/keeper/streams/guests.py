"""The further commands in a running task, and their words for a container."""

from typing import NamedTuple

from msgspec.structs import replace

from bidwire_node.keeper.protocol import NO_DETACH_KEYS, Spawn
from bidwire_node.keeper.streams.caller import Caller
from bidwire_node.keeper.streams.calls import Exec

# A runtime's client passes on no hang-up, so the command's processes are found by this variable.
_VARIABLE = "BIDWIRE_EXEC"
_HANG_UP = """PATH=$PATH:/usr/bin:/bin
for each in /proc/[0-9]*; do grep -qs "$0" "$each/environ" && kill -HUP "${each#/proc/}"; done"""


class Guest(NamedTuple):
    """`hang_up` is what to run if its caller leaves, where a signal would not reach it."""

    seq: int
    caller: Caller
    hang_up: tuple[str, ...]


def guest_order(task: Spawn, call: Exec, token: str) -> Spawn:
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


def hang_up_command(task: Spawn, token: str) -> tuple[str, ...]:
    if container := task.identity.staged and task.identity.staged.container:
        return container.client, "exec", container.name, "/bin/sh", "-c", _HANG_UP, f"{_VARIABLE}={token}"
    return ()

"""Starts a task's main process, in a session of its own."""

import errno
import fcntl
import os
import pwd
import termios
from collections.abc import Callable
from typing import NoReturn

from bidwire_node.keeper.processes.scripts import resolve
from bidwire_node.keeper.processes.stdio import Stdio
from bidwire_node.keeper.processes.tree import LINUX
from bidwire_node.keeper.protocol import CANNOT_RUN, DISK_FULL, NODE_FAILED, NOT_FOUND, Spawn, StartError
from bidwire_shared.runtime.disk import is_disk_full

_NODE_ERRNOS = frozenset({errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE})


def find_user(name: str | None) -> pwd.struct_passwd | None:
    """The account to switch to, or None to stay the keeper's."""
    if name is None:
        return None
    try:
        user = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise StartError(NODE_FAILED, f"this node has no user {name!r}: check its --run-as") from None
    if user.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise StartError(NODE_FAILED, f"this node must run as root to run tasks as {name!r}")
    return user


def become(user: pwd.struct_passwd) -> None:
    os.initgroups(user.pw_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def start_process(
    order: Spawn,
    cwd: str,
    stdio: Stdio,
    user: pwd.struct_passwd | None,
    cgroup_file: int | None = None,
) -> int:
    """Returns the pid once the program runs."""
    if not order.argv or not order.argv[0]:
        raise StartError(NOT_FOUND, "the command is empty")
    if user or cgroup_file or stdio.stdin is not None or not LINUX:
        return fork_program(lambda: _become_task(order, cwd, stdio, user, cgroup_file))
    # posix_spawn copies no page tables, but cannot change folder. With one thread, the keeper can.
    _enter(cwd)
    try:
        actions = [(os.POSIX_SPAWN_DUP2, stdio.stdout, 1), (os.POSIX_SPAWN_DUP2, stdio.stderr, 2)]
        return os.posix_spawn(*_program(order), order.env, file_actions=actions, setsid=True)
    except (OSError, ValueError) as error:
        raise _explain(order, error) from None
    finally:
        os.chdir("/")


def _enter(cwd: str) -> None:
    try:
        os.chdir(cwd)
    except (OSError, ValueError) as error:
        raise StartError(CANNOT_RUN, f"cannot enter the folder {cwd!r}: {cause(error)}") from None


def _program(order: Spawn) -> tuple[str, list[str]]:
    file, argv = resolve(order.argv, order.env.get("PATH", os.defpath))
    return file, list(argv)


def _explain(order: Spawn, error: OSError | ValueError) -> StartError:
    name, number = order.argv[0], getattr(error, "errno", None)
    if number == errno.ENOENT:
        if "/" in name and not os.path.exists(name):
            return StartError(NOT_FOUND, f"command not found: {name!r} does not exist")
        return StartError(NOT_FOUND, f"the interpreter of {name!r} was not found: check its #! line")
    code = NODE_FAILED if number in _NODE_ERRNOS else CANNOT_RUN
    return StartError(code, f"cannot run {name!r}: {cause(error)}")


def cause(error: Exception) -> str:
    """An error in a few words."""
    if isinstance(error, OSError) and is_disk_full(error):
        return f"{DISK_FULL} ({error.strerror})"
    return getattr(error, "strerror", None) or str(error)


def fork_program(become_task: Callable[[], NoReturn]) -> int:
    """Returns the child's pid once it runs its program. Its `StartError` is raised here."""
    reader, writer = os.pipe()
    with open(reader, "rb") as failure:
        try:
            if (pid := os.fork()) == 0:
                try:
                    become_task()
                except StartError as error:
                    os.write(writer, bytes([error.exit_code]) + str(error).encode(errors="replace"))
                finally:
                    os._exit(NODE_FAILED)
        finally:
            os.close(writer)
        report = failure.read()
    if report:
        os.waitpid(pid, 0)
        raise StartError(report[0], report[1:].decode())
    return pid


def _become_task(
    order: Spawn, cwd: str, stdio: Stdio, user: pwd.struct_passwd | None, cgroup_file: int | None
) -> NoReturn:
    try:
        os.setsid()
        os.dup2(stdio.stdout, 1)
        os.dup2(stdio.stderr, 2)
        if stdio.stdin is not None:
            os.dup2(stdio.stdin, 0)
        if order.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if cgroup_file:
            os.write(cgroup_file, b"0")
        if user:
            become(user)
    except OSError as error:
        raise StartError(NODE_FAILED, f"cannot set the task's user or cgroup: {cause(error)}") from None
    _enter(cwd)
    try:
        os.execve(*_program(order), order.env)
    except (OSError, ValueError) as error:
        raise _explain(order, error) from None

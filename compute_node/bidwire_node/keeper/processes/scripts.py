"""Finds a task's program, and runs a script by its #! line where the kernel would not."""

import os
import re
import shlex
from collections.abc import Sequence

from bidwire_node.keeper.protocol import CANNOT_RUN, NOT_FOUND, StartError

SHELL = "/bin/sh"
# As much of a #! line as Linux reads.
_HEAD_BYTES = 256
# A shell script's first command, after the assignments with which a sweep's begins.
FIRST_COMMAND = re.compile(
    r"""\s*+(?:\w++=(?:'[^']*+'|\\.|[\w./:,+-])*+[;\s]++)*+(?:exec\s++)?([\w./+-]++)(?![^\s;|&<>])"""
)


def interpreter_of(name: str, head: bytes) -> list[str]:
    """The program and the one argument on the #! line of a script that starts with `head`."""
    line = head[2:].partition(b"\n")[0]
    if line.endswith(b"\r"):
        raise StartError(
            NOT_FOUND,
            f"{name!r} has Windows (CRLF) line ends, which break its #! line: convert it, as with dos2unix",
        )
    return [os.fsdecode(word) for word in line.strip().split(None, 1)] or [SHELL]


def resolve(argv: Sequence[str], path: str) -> tuple[str, Sequence[str]]:
    """The file to execute and its arguments. Call it in the task's folder, with the task's rights."""
    name = argv[0]
    if name == SHELL and len(argv) == 3 and argv[1] == "-c":
        _check_lone_command(argv[2], path)
        return SHELL, (SHELL, "-c", _with_first_command_runnable(argv[2], path))
    file = _find(name, path)
    if file is None:
        raise _not_on_path(name)
    if not (interpreter := _interpreter_needed(name, file)):
        return file, argv
    return interpreter[0], (*interpreter, file, *argv[1:])


def _not_on_path(name: str) -> StartError:
    hint = f": write ./{name}, or give it a #! line" if os.path.isfile(name) else ""
    return StartError(NOT_FOUND, f"command not found: {name!r} is not on the task's PATH{hint}")


def _check_lone_command(script: str, path: str) -> None:
    """A script of one missing command would do nothing, so it counts as not started and may run elsewhere."""
    found = FIRST_COMMAND.match(script)
    if not found or "PATH=" in found[0] or re.search(r"[;|&(`\n]", script[found.end() :].rstrip()):
        return
    if "/" in (name := found[1]):
        if not os.path.lexists(name):
            raise StartError(NOT_FOUND, f"command not found: {name!r} does not exist")
    elif not _find(name, path):
        is_builtin = (SHELL, "-c", 'command -v -- "$1" >/dev/null', SHELL, name)
        if os.waitpid(os.posix_spawn(SHELL, is_builtin, {"PATH": path}), 0)[1]:
            raise _not_on_path(name)


def _find(name: str, path: str) -> str | None:
    if "/" in name:
        return name
    not_executable = None
    for folder in path.split(":"):
        file = f"{folder or '.'}/{name}"
        if os.access(file, os.F_OK) and os.path.isfile(file):
            if os.access(file, os.X_OK):
                return file
            not_executable = not_executable or file
    # Last, so that no file in the folder can stand in for a program.
    return not_executable or (f"./{name}" if _head(name).startswith(b"#!") else None)


def _head(file: str) -> bytes:
    try:
        fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return b""
    try:
        return os.pread(fd, _HEAD_BYTES, 0)
    except OSError:
        return b""
    finally:
        os.close(fd)


def _interpreter_needed(name: str, file: str) -> list[str]:
    """Empty if it is for the kernel to run the file, or to say why not."""
    head = _head(file)
    if not head or b"\0" in head.partition(b"\n")[0]:
        return []
    if head.startswith(b"#!"):
        interpreter = interpreter_of(name, head)
        return [] if os.access(file, os.X_OK) else interpreter
    if head.startswith(b"\xef\xbb\xbf#!"):
        raise StartError(CANNOT_RUN, f"{name!r} has a byte order mark before its #! line: save it without")
    if not os.access(file, os.X_OK):
        raise StartError(
            CANNOT_RUN, f"cannot run {name!r}: Permission denied. Give it a #! line, or name its interpreter"
        )
    return [SHELL]


def _with_first_command_runnable(script: str, path: str) -> str:
    """A job file's `command: ./train.py --fast` is for a shell, which would want the executable bit."""
    found = FIRST_COMMAND.match(script)
    # A word with neither may be the shell's own, such as `test`.
    if not found or not ("." in (name := found[1]) or "/" in name) or not (file := _find(name, path)):
        return script
    if not _head(file).startswith(b"#!"):
        return script
    interpreter = _interpreter_needed(name, file)
    if not interpreter and file != f"./{name}":
        return script
    return script[: found.start(1)] + shlex.join([*interpreter, file]) + script[found.end(1) :]

"""Reads from Linux's /proc what the stop rule needs to know of a task's processes."""

import contextlib
import os
from collections.abc import Iterable

from bidwire_node.keeper.processes.stop_rule import Process, is_shell

_MOST_BYTES = 1 << 18
# Where bash and dash keep the script that they are reading.
_SCRIPT_FDS = (255, 10)


def describe(pids: Iterable[int]) -> list[Process]:
    """Those that still run."""
    processes = []
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):
            if process := _describe(pid):
                processes.append(process)
    return processes


def _describe(pid: int) -> Process | None:
    status = dict(line.partition(":\t")[::2] for line in _read(f"/proc/{pid}/status").split("\n"))
    # A process whose first thread has exited looks like a zombie while the others run on.
    if status["State"][0] in "ZX" and int(status["Threads"]) <= 1:
        return None
    argv = tuple(_read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0"))
    caught, script = int(status["SigCgt"], 16), ""
    if is_shell(argv):
        files = (f"/proc/{pid}/fd/{fd}" for fd in _SCRIPT_FDS)
        script = next((_read(file) for file in files if os.path.isfile(file)), "")
    else:
        # A program that waits for a signal, with sigwait or signalfd, blocks it and has no handler.
        caught |= int(status["SigBlk"], 16)
    stdin, stdout, stderr = (_target(f"/proc/{pid}/fd/{fd}") for fd in range(3))
    ignored = int(status["SigIgn"], 16)
    return Process(pid, int(status["PPid"]), argv, stdin, stdout, stderr, caught, ignored, script)


def _read(path: str) -> str:
    with contextlib.suppress(PermissionError), open(path, "rb") as file:
        return file.read(_MOST_BYTES).decode(errors="replace")
    return ""


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""

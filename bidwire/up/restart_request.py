"""How `restart` has a daemon start again in the same process, and so in the same terminal or service.

It leaves a request and sends SIGTERM. The daemon stops as it always does, and then finds the request.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from bidwire.home.stored import Versioned, read_stored
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.daemon_log import flush_logs
from bidwire_shared.runtime.durable import write_whole

VERSION = 1
# An older request is from a `restart` that died before it sent its signal.
_FRESH_S = 120.0


class RestartRequest(Versioned, frozen=True):
    """The first word of `command` and `python_path` choose the code."""

    pid: int
    command: list[str]
    python_path: str


def request_path(pid_file: Path) -> Path:
    return pid_file.with_suffix(".restart")


def request_restart(pid_file: Path, pid: int, command: list[str]) -> None:
    request = RestartRequest(VERSION, pid, command, python_path())
    write_whole(request_path(pid_file), msgspec.json.encode(request))


def python_path() -> str:
    """This process's, as it means the same in any working folder."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)


def with_python_path(environment: Mapping[str, str], path: str) -> dict[str, str]:
    others = {name: value for name, value in environment.items() if name != "PYTHONPATH"}
    return others | {"PYTHONPATH": path} if path else others


def restart_if_requested(pid_file: Path, environment: Mapping[str, str]) -> None:
    """For a daemon that has stopped. It returns only if there is no request."""
    path, request = request_path(pid_file), None
    with contextlib.suppress(OSError, ClusterError):
        if time.time() - path.stat().st_mtime < _FRESH_S:
            request = read_stored(path, RestartRequest, VERSION, "remove it")
        path.unlink()
    if request and request.pid == os.getpid():
        flush_logs()
        os.execve(request.command[0], request.command, with_python_path(environment, request.python_path))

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
_PROGRAM_VARIABLES = ("PYTHONPATH", "PATH", "BIDWIRE_NATS_SERVER")


class RestartRequest(Versioned, frozen=True):
    """The first word of `command` and `variables` choose the programs."""

    pid: int
    command: list[str]
    variables: dict[str, str]


def request_path(pid_file: Path) -> Path:
    return pid_file.with_suffix(".restart")


def request_restart(pid_file: Path, pid: int, command: list[str], environment: Mapping[str, str]) -> None:
    variables = {name: environment[name] for name in _PROGRAM_VARIABLES if name in environment}
    write_whole(request_path(pid_file), msgspec.json.encode(RestartRequest(VERSION, pid, command, variables)))


def restart_if_requested(pid_file: Path, environment: Mapping[str, str]) -> None:
    """For a daemon that has stopped. It returns only if there is no request."""
    path, request = request_path(pid_file), None
    with contextlib.suppress(OSError, ClusterError):
        if time.time() - path.stat().st_mtime < _FRESH_S:
            request = read_stored(path, RestartRequest, VERSION, "remove it")
        path.unlink()
    if request and request.pid == os.getpid():
        others = {name: value for name, value in environment.items() if name not in _PROGRAM_VARIABLES}
        flush_logs()
        os.execve(request.command[0], request.command, others | request.variables)

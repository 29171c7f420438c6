"""This machine's `up` and nodes, as those that restart them see them."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from bidwire.home.folder import home, up_folder
from bidwire.up import supervisor
from bidwire.up.last_flags import NO_FLAGS, Flags, last_up_flags, node_path, read_flags, remembered_nodes
from bidwire.up.plan import plan_path
from bidwire.up.running_node import node_pid_file
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.locks import is_locked

_SERVING_S = 240.0
_PAUSE_S = 0.05


@dataclass(frozen=True)
class Daemon:
    """Only a node has a `name`."""

    kind: Literal["up", "node"]
    name: str = ""

    def __str__(self) -> str:
        return f"the node {self.name!r}" if self.name else "the cluster"

    @property
    def pid_file(self) -> Path:
        return node_pid_file(self.name) if self.name else up_folder() / "lock"

    @property
    def command(self) -> list[str]:
        """It starts the daemon on this process's code, with the remembered flags."""
        return [
            sys.executable,
            "-P",
            "-m",
            "bidwire",
            self.kind,
            *([f"--name={self.name}"] * bool(self.name)),
        ]

    @property
    def flags(self) -> Flags:
        return ((read_flags(node_path(self.name)) or NO_FLAGS) if self.name else last_up_flags()).flags

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(FileNotFoundError, IndexError, ValueError, psutil.NoSuchProcess):
            if is_locked(self.pid_file):
                return psutil.Process(int(self.pid_file.read_bytes().split()[0]))
        return None

    def serving(self) -> str | None:
        """None unless it has got through its start. Otherwise a mark that differs for each start."""
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            if self.name:
                mark = self.pid_file.read_text()
                return mark if self.process() else None
            # The plan is written early in a start, so it is looked at first.
            plan, process = plan_path(up_folder()).stat(), self.process()
            if process and _supervisor_of(process):
                return f"{process.pid} {plan.st_ino} {plan.st_mtime_ns}"
        return None

    def restarts_in_place(self, process: psutil.Process) -> bool:
        """The `up` of release 0.1 does not."""
        return bool(self.name) or _supervisor_of(process) == supervisor.__name__

    def wait_until_serving(self, before: str | None, has_failed: Callable[[], bool], log: str) -> None:
        """`before` is what `serving` gave for an earlier start, and `log` says where to look."""
        deadline = time.monotonic() + _SERVING_S
        while self.serving() in (None, before):
            if has_failed() or time.monotonic() > deadline:
                raise ClusterError(f"{self} has not started, and its tasks run on: see {log}", "start_failed")
            time.sleep(_PAUSE_S)


UP = Daemon("up")


def known_daemons() -> list[Daemon]:
    """Those that have run here, `up` first since a node may need it."""
    try:
        ups = [UP] if plan_path(up_folder()).exists() else []
    except OSError as error:
        raise ClusterError(f"cannot read {home()}: {error.strerror}. Check BIDWIRE_HOME") from None
    return ups + [Daemon("node", name) for name in remembered_nodes()]


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _supervisor_of(process: psutil.Process) -> str | None:
    module = next(iter(process.cmdline()[3:]), "")
    return module if module.endswith(".supervisor") else None

"""Launches real agents on this machine. Like machines, they outlive the requester that launched them.

Each has a folder. Its processes hold a lock there, so that no stale pid is ever believed.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, ClassVar

import platformdirs

from bidwire_requester.autoscale.providers import Order, without_cluster_variables
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.config.table import Reader
from bidwire_requester.provider_calls import Sighting
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.locks import is_locked, try_lock
from bidwire_shared.runtime.threads import checkpoint

# The lock comes as standard input. A shell waits for the agent, to note when it ends with no requester there.
_START = """
exec 3<&0
echo $$ > group
{ trap : TERM; "$@" <&3 3<&-; touch alive; } >> agent.log 2>&1 &
"""
_GRACE_S = 10.0
_LOG_TAIL_BYTES = 2000


class Local:
    KEYS: ClassVar[dict[str, Reader]] = {}
    DEFAULTS: ClassVar[dict[str, Any]] = {"list_every": 1.0, "listing_lag": 0.0}
    IS_HERE: ClassVar[bool] = True

    def __init__(self, cluster: str, pool: str, settings: Autoscale) -> None:
        home = os.environ.get("BIDWIRE_HOME") or platformdirs.user_state_dir("bidwire")
        self._folder = Path(home).expanduser().absolute() / "launched" / f"{subject_id(pool)}.{cluster}"

    @staticmethod
    def check(settings: Autoscale) -> None:
        """It needs no set-up."""

    def instances(self) -> list[Sighting]:
        sightings = []
        for folder in self._folder.iterdir() if self._folder.exists() else ():
            with contextlib.suppress(FileNotFoundError):  # It has not begun, or is being removed.
                sightings.append(_sighting(folder))
        return sightings

    def launch(self, order: Order) -> Sighting:
        folder = self._folder / order.node
        # Tasks under --run-as must be able to pass through to their work folders.
        for each in (*reversed(folder.parents[:3]), folder):
            each.mkdir(0o711, parents=True, exist_ok=True)
        with (folder / "lock").open("a+b") as lock:
            if not try_lock(lock.fileno()):
                return Sighting(order.node, order.node)  # An earlier call has started it, or is doing so.
            if not (folder / "group").exists():
                (folder / "agent.log").touch(0o600)
                (folder / "alive").touch()
                agent = ["-P", "-m", "bidwire", *order.arguments, f"--state-dir={folder}/state"]
                subprocess.run(
                    ["/bin/sh", "-c", _START, "sh", sys.executable, *agent],
                    stdin=lock,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd=folder,
                    env=without_cluster_variables() | order.env,
                    start_new_session=True,
                    check=True,
                )
        return _sighting(folder)

    def terminate(self, node: str, ids: tuple[str, ...]) -> None:
        folder = self._folder / node
        if folder.exists():
            # An agent that died may have left outputs that it had yet to publish.
            _stop(folder, str(folder.parents[2] / "unpublished" / folder.name))
            (folder / "group").unlink(missing_ok=True)
            # What a task left there and made undeletable is no reason to keep the instance on the books.
            shutil.rmtree(folder, ignore_errors=True)


def state_folders(home: Path) -> list[Path]:
    """The `--state-dir` of each agent that was launched under this BIDWIRE_HOME."""
    return [folder / "state" for folder in _folders(home)]


def stop_all(home: Path) -> None:
    """End those agents and their tasks. The folders stay, for their usage."""
    running = [folder for folder in _folders(home) if _runs(folder)]
    for folder in running:
        _signal(folder, signal.SIGTERM)
    for folder in _folders(home):
        _stop(folder)
    for folder in running:
        with (folder / "agent.log").open("a") as log:
            print("its cluster was taken down", file=log)


def _folders(home: Path) -> list[Path]:
    return [path.parent for path in home.glob("launched/*/*/group")]


def _sighting(folder: Path) -> Sighting:
    name, started_at = folder.name, (folder / "group").stat().st_mtime
    if _runs(folder):
        # If the machine loses power, this is the last that is known of it.
        os.utime(folder / "alive")
        return Sighting(name, name, "running", started_at)
    with (folder / "agent.log").open("rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES, 0))
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    return Sighting(name, name, "stopped", started_at, (folder / "alive").stat().st_mtime, last_line)


def _runs(folder: Path) -> bool:
    return is_locked(folder / "lock")


def _signal(folder: Path, number: signal.Signals) -> None:
    # The file is missing or empty in the shell's first moment.
    with contextlib.suppress(ProcessLookupError, FileNotFoundError, ValueError):
        if _runs(folder):
            os.killpg(int((folder / "group").read_text()), number)


def _stop(folder: Path, *rescue_to: str) -> None:
    _signal(folder, signal.SIGTERM)
    _signal(folder, signal.SIGCONT)
    deadline = time.monotonic() + _GRACE_S
    while _runs(folder):
        checkpoint()
        if time.monotonic() > deadline + _GRACE_S:
            raise ClusterError(f"the agent in {folder} does not stop: end its processes by hand")
        if time.monotonic() > deadline:
            _signal(folder, signal.SIGKILL)
        time.sleep(0.01)
    halt = [sys.executable, "-P", "-m", "bidwire_node.agent.halt", str(folder / "state"), *rescue_to]
    halted = subprocess.run(halt, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if halted.returncode:
        raise ClusterError(halted.stderr.strip())

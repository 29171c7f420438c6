"""Restarts this machine's daemons on the code now installed. Their tasks belong to keepers, and run on."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from bidwire.home.folder import home, up_folder
from bidwire.up.daemons import UP, Daemon, has_ended, known_daemons
from bidwire.up.environment import next_environment
from bidwire.up.ownership import Lock, end_process, leftovers
from bidwire.up.plan import read_plan
from bidwire.up.restart_request import request_path, request_restart
from bidwire.up.service.systemd import running_unit
from bidwire.up.supervisor import STOP_S
from bidwire.up.trial import check_start
from bidwire_node.settings import folder_name
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.locks import is_locked

Tell = Callable[[str], None]


def restart_daemons(tell: Tell) -> list[Daemon]:
    """Returns once they serve again. Nothing is stopped unless each has passed a trial of the new code."""
    running = [(one, process) for one in known_daemons() if (process := one.process() or _orphan_of(one))]
    if not running:
        raise ClusterError(
            _other_nodes([]) or f"nothing runs for {home()}: start `bidwire up` or `bidwire node`",
            "not_running",
        )
    with contextlib.closing(Lock(home(), "restart.lock")) as lock:
        if not lock.take():
            raise ClusterError("another restart is under way: wait for it", "busy")
        for daemon, process in running:
            if daemon.process() and not daemon.serving():
                raise ClusterError(f"{daemon} is still starting: try again when it is up", "busy")
            if process.uids().real != os.getuid():
                raise ClusterError(f"{daemon} runs as {process.username()}: restart it as that user")
            check_start(daemon, next_environment(process))
        for daemon, process in running:
            _restart(daemon, process, tell)
    if others := _other_nodes([daemon for daemon, _ in running]):
        tell(others)
    return [daemon for daemon, _ in running]


def _orphan_of(daemon: Daemon) -> psutil.Process | None:
    """One of the children that go on serving after `up` was killed."""
    plan = read_plan(up_folder()) if daemon == UP else None
    return next(iter(leftovers(up_folder(), plan)), None) if plan else None


def _restart(daemon: Daemon, process: psutil.Process, tell: Tell) -> None:
    before, unit = daemon.serving(), running_unit(process.pid)
    plan = read_plan(up_folder()) if daemon == UP else None
    log = plan.children[-1].log if plan else None
    where = f"`{unit.journal_command}`" if unit else log or "its output"
    if unit and not unit.names_program(sys.executable):
        tell(f"{unit.name} starts another installation at a reboot: run `bidwire install-service` again")
    if before and daemon.restarts_in_place(process):
        mode = [] if not plan or plan.remove_on_stop else ["--lasting=log" if log else "--lasting=stderr"]
        request_restart(daemon.pid_file, process.pid, [*daemon.command, *mode], next_environment(process))
        process.terminate()
        process.resume()
        try:
            daemon.wait_until_serving(before, lambda: has_ended(process), where)
        finally:
            if has_ended(process):
                request_path(daemon.pid_file).unlink(missing_ok=True)
    elif unit:
        end_process(process, 4 * STOP_S)
        daemon.wait_until_serving(before, unit.has_stopped, where)
    else:
        _start_detached(process, was_detached=bool(log), tell=tell)


def _start_detached(process: psutil.Process, was_detached: bool, tell: Tell) -> None:
    environment = next_environment(process)
    end_process(process, 4 * STOP_S)
    started = subprocess.run(
        [*UP.command, "--detach"],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
        check=False,
    )
    if started.returncode:
        cause = started.stderr.rpartition("bidwire: error: ")[2].strip()
        raise ClusterError(f"the cluster has not started, and its tasks run on: {cause}", "start_failed")
    if not was_detached:
        tell("the old `up` could not restart in its terminal, so the cluster is now detached")


def _other_nodes(restarted: list[Daemon]) -> str | None:
    """Those of release 0.1 remembered no flags, and one that has yet to join has said nothing of itself."""
    plan = read_plan(up_folder())
    names = [daemon.name for daemon in restarted] + [plan.node_name or "" if plan else ""]
    ours = {folder_name(name) for name in names if name}
    folders = [lock.parent for lock in sorted(Path(home(), "nodes").glob("*/lock")) if is_locked(lock)]
    if others := [str(folder) for folder in folders if folder.name not in ours]:
        return (
            f"the node in {', '.join(others)} cannot be restarted from here: stop it with Ctrl-C, SIGTERM or"
            " systemctl, and start it again. Its tasks run on"
        )
    return None

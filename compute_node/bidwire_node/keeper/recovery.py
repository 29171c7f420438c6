"""Deals with what a dead keeper left: its attempts are lost, and their processes must not run on."""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from bidwire_node.keeper import metrics_files
from bidwire_node.keeper.disk.folders import REMOVE_SCRIPT
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Entry, Ledger
from bidwire_node.keeper.processes import memory, tree
from bidwire_node.keeper.protocol import Exited
from bidwire_shared.errors import ClusterError

_KILL_PATIENCE_S = 20.0
_CLIENT_PATIENCE_S = 8.0


def recover(ledger: Ledger, layout: Layout) -> None:
    """Record every attempt without an exit as lost, and remove logs that belong to no attempt."""
    kill_leftovers(ledger.entries.values())
    sizes = {entry.path: entry.stat().st_size for entry in os.scandir(layout.logs)}
    for seq, entry in ledger.entries.items():
        stdout, stderr = (sizes.pop(layout.log(seq, stream), 0) for stream in ("stdout", "stderr"))
        old = entry.exited or Exited(
            seq,
            time.time(),
            how="lost",
            error="the node's keeper process died, or the machine restarted",
            started_at=entry.intent.at,
            metrics_file=metrics_files.keep(layout, entry.intent),
        )
        # Logs are not synced, so after a power cut they may be shorter than the ledger says.
        ended = replace(
            old,
            stdout_bytes=stdout,
            stderr_bytes=stderr,
            stdout_lost=old.stdout_lost + max(old.stdout_bytes - stdout, 0),
            stderr_lost=old.stderr_lost + max(old.stderr_bytes - stderr, 0),
        )
        if ended != entry.exited:
            ledger.note(ended)
    for path in sizes:
        os.unlink(path)


def kill_leftovers(entries: Collection[Entry]) -> None:
    """Returns once no process or cgroup of an attempt without an exit is left."""
    # First, because Podman needs the monitor that is among those processes to learn of a container's end.
    tell_containers((entry for entry in entries if not entry.exited), "kill")
    lost = [(entry.intent, _session_of(entry)) for entry in entries if not entry.exited]
    deadline = time.monotonic() + _KILL_PATIENCE_S
    while lost:
        pids = tree.all_pids()
        roots = {pid for intent, session in lost for pid in pids if tree.belongs(pid, session, intent.mark)}
        roots.update(*(memory.cgroup_pids(intent.cgroup) for intent, _ in lost if intent.cgroup))
        alive = set(filter(tree.is_alive, tree.with_descendants(roots))) - {os.getpid()}
        if not alive:
            break
        if time.monotonic() > deadline:
            raise ClusterError(
                f"Processes of lost tasks survive SIGKILL (pids {sorted(alive)[:10]}). They may be stuck in "
                "a driver or belong to another user: end them, or restart the machine."
            )
        tree.send_signal(alive, signal.SIGKILL)
        time.sleep(0.005)
    for intent, _ in lost:
        if intent.cgroup:
            memory.remove_cgroup(intent.cgroup)


def tell_containers(entries: Iterable[Entry], *command: str) -> None:
    """Makes one attempt. It is the agent that holds a container's room until the container is surely gone."""
    names: dict[str, list[str]] = {}
    for entry in entries:
        if (staged := entry.intent.identity.staged) and staged.container:
            names.setdefault(staged.container.client, []).append(staged.container.name)
    for client, own in names.items():
        import subprocess

        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [client, *command, *own], capture_output=True, timeout=_CLIENT_PATIENCE_S, check=False
            )


def remove_volumes(entries: Iterable[Entry]) -> None:
    """For attempts of which nothing runs. What cannot be removed now is swept by the next agent."""
    import subprocess

    volumes = (volume for entry in entries for volume in entry.intent.identity.volumes)
    for folder in {os.path.dirname(volume.folder) for volume in volumes}:
        subprocess.run(["/bin/sh", "-c", REMOVE_SCRIPT, "sh", folder], capture_output=True, check=False)


def _session_of(entry: Entry) -> int | None:
    """The recorded pid, only if it still names the same process."""
    started = entry.started
    return started.pid if started and tree.birth_of(started.pid) == started.birth else None

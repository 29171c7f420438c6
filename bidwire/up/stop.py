"""Stop the lasting cluster of this machine, however much of it still runs."""

import asyncio
import contextlib
import time
from pathlib import Path

import msgspec
import psutil

from bidwire.client.async_client import AsyncClient
from bidwire.home.discovery import forget_cluster
from bidwire.home.folder import home, up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.up.daemons import UP
from bidwire.up.ownership import Lock, end_process, leftovers
from bidwire.up.plan import Plan, read_plan, write_plan
from bidwire.up.service.systemd import running_unit
from bidwire.up.service.unit_file import installed_unit
from bidwire.up.spare_space import make_room
from bidwire.up.supervisor import STOP_S
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import read_ledger
from bidwire_node.keeper.link import stop_keeper
from bidwire_requester.autoscale.providers.local import state_folders, stop_all
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.units import plural
from bidwire_shared.runtime.locks import is_locked

_PATIENCE_S = 2.0


def stop_cluster(force: bool) -> bool:
    """Returns whether anything was running. The stored jobs and logs stay for the next `up`."""
    folder = up_folder()
    if not folder.is_dir():
        return False
    lock, plan = Lock(folder), read_plan(folder)
    was_up = not lock.take() or bool(plan and leftovers(folder, plan))
    running = _tasks_here(plan) if plan else 0
    if plan and not force:
        if was_up:
            running = max(running, asyncio.run(_tasks_anywhere(folder)))
        if running:
            raise _busy(running, "wait for them, cancel them, or use `bidwire down --force`")

    # systemd would start it again, also one that is between two tries.
    process = UP.process()
    if unit := (process and running_unit(process.pid)) or installed_unit(UP):
        unit.do("stop")
    while not lock.take():
        if pid := lock.holder():
            with contextlib.suppress(psutil.NoSuchProcess):
                end_process(psutil.Process(pid), 4 * STOP_S)
        time.sleep(0.005)
    if plan := read_plan(folder):
        _stop_the_rest(folder, plan, force)
    return was_up or running > 0


def _stop_the_rest(folder: Path, plan: Plan, force: bool) -> None:
    for process in leftovers(folder, plan):
        end_process(process)
    forget_cluster()
    if not force and (running := _tasks_here(plan)):
        raise _busy(running, "the cluster stopped just as they began. Use `bidwire up`, or `down --force`")
    if plan.node_state_dir:
        stop_keeper(Path(plan.node_state_dir))
    stop_all(home())
    # Only the port is still ours: a node started by hand may take over the state folder.
    if make_room(folder):
        write_plan(folder, msgspec.structs.replace(plan, children=[], node_name=None, node_state_dir=None))


def _busy(running: int, advice: str) -> ClusterError:
    return ClusterError(f"{plural(running, 'task')} still running: {advice}", "tasks_running")


def _tasks_here(plan: Plan) -> int:
    """What the keepers of `up`'s node and of launched ones run, even when the cluster does not answer."""
    own = [Path(plan.node_state_dir)] if plan.node_state_dir else []
    kept = [layout for layout in map(Layout, (*own, *state_folders(home()))) if is_locked(layout.lock)]
    return sum(not entry.exited for layout in kept for entry in read_ledger(layout.ledger).values())


async def _tasks_anywhere(folder: Path) -> int:
    access = LocalIssuer(folder).stored_access_list()
    if access is None:
        return 0
    async with AsyncClient(access.address(access.builtin.owner), patience_s=_PATIENCE_S) as client:
        try:
            return sum(node.running for node in await client.nodes() if node.connected)
        except ClusterError:
            return 0  # Stopping a cluster that already serves nobody does other nodes' tasks no harm.

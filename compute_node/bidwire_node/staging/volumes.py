"""Makes each attempt's folders on the node's volumes, and removes them.

One rule covers a task's end, a crash and a disk that comes back: a folder of ours that belongs to no attempt
is removed, and until it has gone its volume is withheld.
"""

import os
import pwd
import shutil
from collections.abc import Callable
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from bidwire_node.events import Launch
from bidwire_node.hardware.volumes import Disks
from bidwire_node.keeper.disk.folders import REMOVE_SCRIPT, closed_folder
from bidwire_node.keeper.protocol import NODE_FAILED, Inventory, StartError, TaskVolume
from bidwire_node.programs import ask
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.node_info import BEING_EMPTIED, NodeInfo
from bidwire_shared.model.units import format_size
from bidwire_shared.model.volumes import Volume
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.runtime.ticks import next_tick
from bidwire_shared.wire import clip

_LOOK_EVERY_S = 2.0
# A task's GPUs and its outputs wait no longer than this for its volumes to be emptied.
_PATIENCE_S = 3.0
_REMOVE_AGAIN_S = 5.0


class Unusable(Exception):
    """The task cannot have its volume now, through no fault of its own."""


class Volumes:
    """`changed` is called when `described` may say something else."""

    def __init__(
        self,
        settings: NodeSettings,
        node_id: str,
        tasks: TaskGroup,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._tasks, self._changed = settings.volumes, tasks, changed
        self._ids = tuple(volume.folder for volume in settings.volumes)
        self._disks, self._looking = Disks(settings, node_id), anyio.Lock()
        # By seq, the folder that holds each of an attempt's own.
        self._held: dict[int, set[str]] = {}
        # The folders that are being removed, and why the last try failed where one did.
        self._removals: dict[str, anyio.Event] = {}
        self._failures: dict[str, str] = {}
        self._volumes = tuple(Volume(volume.kind, 0) for volume in settings.volumes)
        self._withheld: dict[int, str] = {}

    def described(self, info: NodeInfo) -> NodeInfo:
        hardware = replace(info.hardware, volumes=self._volumes)
        return replace(info, hardware=hardware, volume_ids=self._ids, withheld_volumes=self._withheld)

    async def resume(self, inventory: Inventory) -> None:
        """Take over from the last agent, and keep watch from now on."""
        for kept in inventory.attempts:
            if kept.identity.volumes:
                self._held[kept.seq] = {os.path.dirname(volume.folder) for volume in kept.identity.volumes}
        await self._look()
        if self._ids:
            self._tasks.start_soon(self._watch)

    async def _watch(self) -> None:
        while True:
            await next_tick(_LOOK_EVERY_S)
            await self._look()

    async def _look(self) -> None:
        async with self._looking:
            # An attempt may come or go meanwhile.
            held = set().union(*self._held.values())
            disks = await in_thread(self._disks.look)
            held = held.union(*self._held.values())
        withheld = {}
        for index, disk in enumerate(disks):
            left = [folder for folder in disk.folders if folder not in held]
            for folder in left:
                self._remove(folder)
            if disk.trouble or left:
                withheld[index] = clip(disk.trouble or self._failures.get(left[0], BEING_EMPTIED))
        for index, folder in enumerate(self._ids):
            if index in withheld and withheld[index] != self._withheld.get(index):
                log.warning("a volume is not on offer", volume=folder, reason=withheld[index])
            elif index in self._withheld and index not in withheld:
                log.info("a volume is on offer again", volume=folder)
        volumes = tuple(
            Volume(its.kind, disk.size_bytes) for its, disk in zip(self._settings, disks, strict=True)
        )
        if (volumes, withheld) != (self._volumes, self._withheld):
            self._volumes, self._withheld = volumes, withheld
            self._changed()

    async def make(
        self, launch: Launch, user: pwd.struct_passwd | None, confined: bool
    ) -> tuple[TaskVolume, ...]:
        """Raises `Unusable` or `StartError`. The grant's volumes are among the node's."""
        await self._look()
        made, held = [], self._held.setdefault(launch.seq, set())
        name = f"{self._disks.prefix}{launch.seq}-{os.urandom(4).hex()}"
        engine = launch.spec.engine
        for request, volume in zip(launch.spec.resources.volumes, launch.grant.volume_ids, strict=True):
            if why := self._withheld.get(index := self._ids.index(volume)):
                raise Unusable(f"the volume {volume} is not on offer: {why}")
            outer = Path(os.path.realpath(volume), name)
            # Only then does the task's user reach the folder by its path on the node.
            if (
                user
                and engine == "process"
                and not confined
                and (closed := closed_folder(outer.parent, user))
            ):
                fix = f"open it with `chmod o+x {closed}`"
                raise StartError(NODE_FAILED, f"{user.pw_name} cannot reach the volume {volume}: {fix}")
            held.add(str(outer))
            try:
                if (free := shutil.disk_usage(volume).free) < request.size_bytes:
                    raise Unusable(f"the disk of the volume {volume} has only {format_size(free)} left")
                _make_folder(outer / request.name, user, engine)
            except OSError as error:
                self._disks.doubted.add(volume)
                raise Unusable(f"cannot write to the volume {volume}: {error.strerror}") from None
            made.append(
                TaskVolume(request, volume, str(outer / request.name), self._volumes[index].share_of(request))
            )
        return tuple(made)

    async def empty(self, seq: int) -> None:
        """When it returns, each of the attempt's volumes is rid of its files, or else withheld."""
        if seq in self._held:
            with anyio.move_on_after(_PATIENCE_S):
                for tried in [self._remove(folder) for folder in self._held[seq]]:
                    await tried.wait()
            self._held.pop(seq, None)
            await self._look()

    def _remove(self, folder: str) -> anyio.Event:
        """The event is set once it has been tried."""

        async def remove() -> None:
            try:
                complaint = (await ask(["/bin/sh", "-c", REMOVE_SCRIPT, "sh", folder])).complaint
            finally:
                self._removals[folder].set()
            if complaint and os.path.lexists(folder):
                self._failures.setdefault(folder, f"an earlier task's files cannot be removed: {complaint}")
                await anyio.sleep(_REMOVE_AGAIN_S)
            else:
                self._failures.pop(folder, None)
            del self._removals[folder]

        if folder not in self._removals:
            self._removals[folder] = anyio.Event()
            self._tasks.start_soon(remove)
        return self._removals[folder]


def _make_folder(folder: Path, user: pwd.struct_passwd | None, engine: str) -> None:
    """The one above it stays the agent's, and keeps everyone else out."""
    folder.parent.mkdir(0o700, exist_ok=True)
    folder.mkdir(0o700)
    if user:
        os.chown(folder, user.pw_uid, user.pw_gid)
        if engine == "process":
            os.chown(folder.parent, -1, user.pw_gid)
            folder.parent.chmod(0o710)
    elif engine == "container" and os.geteuid() == 0:
        # The image may run as any user.
        folder.chmod(0o777)

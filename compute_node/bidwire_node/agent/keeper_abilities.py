"""What the node's keeper can do for a task: confine it, mask secrets, change a timeout, serve streams."""

import os
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Launch
from bidwire_node.hardware.gpus.device_files import UVM_DEVICE
from bidwire_node.keeper.link import KeeperLink
from bidwire_node.keeper.protocol import Inventory, Probe, StartError
from bidwire_node.programs import ask
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import EVERYONE
from bidwire_shared.runtime.daemon_log import log

_OLD_KEEPER = "its keeper is from an older release, and is replaced once the node runs no task"
# Its home is removed again. No client has this name.
_PROBE_OWNER = "the node's check"
_CHECK_AGAIN_S = 60.0
_MODPROBE_S = 20.0


class KeeperAbilities:
    """`cannot_confine` says why not and how to mend that, and is empty if it can.

    `checked` is set once that is first known, and `changed` is called when it or `sets_timeouts` changes.
    """

    def __init__(
        self, settings: NodeSettings, launcher: Launcher, keeper: KeeperLink, changed: Callable[[], None]
    ) -> None:
        self._settings, self._launcher, self._keeper, self._changed = settings, launcher, keeper, changed
        self._masks = self._streams = self.sets_timeouts = self.is_outdated = False
        self._checking = anyio.CancelScope()
        self.checked = anyio.Event()
        self.cannot_confine = "it has not checked yet"

    def check(self, inventory: Inventory, tasks: TaskGroup) -> None:
        """Begin to check a keeper that has just answered."""
        self._masks, self._streams = inventory.masks, inventory.streams
        self.is_outdated = not inventory.streams
        if inventory.sets_timeouts != self.sets_timeouts:
            self.sets_timeouts = inventory.sets_timeouts
            self._changed()
        self._checking.cancel()
        self._checking = anyio.CancelScope()
        if EVERYONE in self._settings.trust:
            self.cannot_confine = "it was started with --trust '*', and so confines no task"
            self.checked.set()
        elif not inventory.confines:
            self._found(_OLD_KEEPER)
        else:
            tasks.start_soon(self._probe_until_it_holds, self._checking)

    async def _probe_until_it_holds(self, scope: anyio.CancelScope) -> None:
        """The cause may pass, as a full disk does."""
        with scope:
            while True:
                try:
                    self._found(await self._keeper.probe(Probe(self._launcher.confinement(_PROBE_OWNER))))
                except StartError as error:
                    self._found(str(error))
                if not self.cannot_confine:
                    return
                await anyio.sleep(_CHECK_AGAIN_S)

    def _found(self, trouble: str) -> None:
        if trouble != self.cannot_confine:
            if trouble:
                log.info("this node cannot confine others' process tasks", reason=trouble)
            self.cannot_confine = trouble
            self._changed()
        self.checked.set()

    def obstacle(self, spec: JobSpec) -> str | None:
        """To any task of this job, whoever's it is."""
        if spec.secrets and not self._masks:
            return f"the node cannot mask secrets, for {_OLD_KEEPER}"
        if spec.nodes > 1 and not self._masks:
            return f"the node cannot run tasks across nodes, for {_OLD_KEEPER}"
        if spec.checkpoint and not self._masks:
            return f"the node cannot save checkpoints, for {_OLD_KEEPER}"
        if spec.resources.volumes and not self._streams:
            return f"the node cannot enforce a volume's size, for {_OLD_KEEPER}"
        if (spec.takes_input or spec.idle_timeout_s) and not self._streams:
            return f"the node serves no stream, for {_OLD_KEEPER}"
        return None

    def obstacle_to_streams(self) -> str | None:
        return None if self._streams else _OLD_KEEPER

    def refusal(self, launch: Launch) -> str | None:
        if self.cannot_confine and launch.spec.engine == "process" and self._launcher.is_confined(launch):
            return f"the node cannot confine the task: {self.cannot_confine}"
        return self.obstacle(launch.spec)


async def load_cuda_module() -> None:
    """CUDA has a setuid program do this at its first use after a boot, which a confined task cannot run."""
    if not os.path.exists(UVM_DEVICE):
        await ask(("nvidia-modprobe", "--unified-memory", "--create-nvidia-device-file=0"), _MODPROBE_S)

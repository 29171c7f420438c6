"""What the node's keeper can do for a task: confine it, and mask its secrets."""

import os
from collections.abc import Awaitable, Callable

from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Launch
from bidwire_node.hardware.gpus.device_files import UVM_DEVICE
from bidwire_node.keeper.link import KeeperLink
from bidwire_node.keeper.protocol import Inventory, Probe, StartError
from bidwire_node.programs import ask
from bidwire_shared.model.job import JobSpec

_OLD_KEEPER = "its keeper is from an older release: restart the node while it runs no task"
# Its home is removed again. No client has this name.
_PROBE_OWNER = "the node's check"
_MODPROBE_S = 20.0


class KeeperAbilities:
    """`cannot_confine` says why not and how to mend that, and is empty if it can."""

    def __init__(self, launcher: Launcher, keeper: KeeperLink) -> None:
        self._launcher, self._keeper = launcher, keeper
        self._masks = False
        self.cannot_confine = "it has not checked yet"

    def check(self, inventory: Inventory) -> Callable[[], Awaitable[None]]:
        """Begin to check a keeper that has just answered. The result waits for the end of that."""
        self._masks, answer = inventory.masks, None
        try:
            if inventory.confines:
                answer = self._keeper.probe(Probe(self._launcher.confinement(_PROBE_OWNER)))
            else:
                self.cannot_confine = _OLD_KEEPER
        except StartError as error:
            self.cannot_confine = str(error)

        async def finish() -> None:
            if answer is not None:
                self.cannot_confine = await answer

        return finish

    def obstacle(self, spec: JobSpec) -> str | None:
        """To any task of this job, whoever's it is."""
        if spec.secrets and not self._masks:
            return f"the node cannot mask secrets, for {_OLD_KEEPER}"
        return None

    def refusal(self, launch: Launch) -> str | None:
        if self.cannot_confine and launch.spec.engine == "process" and self._launcher.is_confined(launch):
            return f"the node cannot confine the task: {self.cannot_confine}"
        return self.obstacle(launch.spec)


async def load_cuda_module() -> None:
    """CUDA has a setuid program do this at its first use after a boot, which a confined task cannot run."""
    if not os.path.exists(UVM_DEVICE):
        await ask(("nvidia-modprobe", "--unified-memory", "--create-nvidia-device-file=0"), _MODPROBE_S)

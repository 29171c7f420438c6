"""The ways to run a task, and what the agent asks of each."""

import pwd
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from bidwire_node.check_result import ACCEPTED, CheckResult
from bidwire_node.keeper.disk.usage import allocated, walk
from bidwire_node.keeper.protocol import Exited, Spawn, Staged
from bidwire_shared.model.job import JobSpec
from bidwire_shared.runtime.threads import briefly, checkpoint

if TYPE_CHECKING:
    from bidwire_node.settings import NodeSettings


class Site(NamedTuple):
    """`folder` has the inputs. `private` is beside it, and only the agent can open it.

    `user` is the task's if that is not the agent's. `devices` are the ids of the real GPUs awarded.
    """

    folder: Path
    private: Path
    user: pwd.struct_passwd | None
    devices: tuple[str, ...]


class Engine:
    """Each is a module here whose class `Runner` overrides `prepare`, and whatever else it needs to."""

    def __init__(self, settings: "NodeSettings", node_id: str) -> None:
        self._settings, self._node_id = settings, node_id

    async def check(self, held: Collection[Staged]) -> str | None:
        """Why it cannot work here, if so. Else it has removed what earlier agents left, apart from `held`."""

    async def watch_gpus(self, devices: tuple[str, ...]) -> None:
        """For one that must pass GPUs to its tasks. May run for ever. `devices` are the real GPUs' ids."""

    def check_job(self, spec: JobSpec) -> CheckResult | None:
        """None if `look_up` has to run first."""
        return ACCEPTED

    async def look_up(self, spec: JobSpec) -> None:
        """Find out what `check_job` lacks."""

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        """Adapt the order for a plain process, whose `env` is all the task's own. Raises StartError."""
        raise NotImplementedError

    async def clear(self, staged: Staged, exited: Exited, private: Path) -> str | None:
        """Return once nothing of the task is left, with the cause of its failure if the engine knows one."""


async def with_task_folder(spec: JobSpec, order: Spawn, site: Site) -> Spawn:
    """Tell the keeper which folder to measure, and how much of it is not the task's doing."""
    input_bytes = await briefly(_folder_bytes, site.folder) if spec.inputs else 0
    return replace(order, task_folder=str(site.folder), input_bytes=input_bytes)


def _folder_bytes(folder: Path) -> int:
    total = 0
    for _, info in walk(str(folder)):
        checkpoint()
        total += allocated(info)
    return total

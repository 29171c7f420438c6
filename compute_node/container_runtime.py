"""Docker and Podman, as far as their command lines go."""

import os
import shutil
from typing import NamedTuple

from compute_node.programs import Answer, ask

# Podman first: where both are found, `docker` is often Podman under another name, with Podman's flags.
CLIENTS = ("podman", "docker")
_ANSWER_S = 60.0
# A pull that hangs would hold its task's GPUs for ever.
_PULL_S = 3600.0


class Runtime(NamedTuple):
    """`client` is the program's full path."""

    client: str
    rootless: bool = False

    @property
    def is_podman(self) -> bool:
        return os.path.basename(self.client).startswith("podman")

    async def names(self, wanted: str) -> Answer:
        """Of the containers that pass the filter, running or not."""
        return await self._ask("ps", "--all", f"--filter={wanted}", "--format={{.Names}}")

    async def image_id(self, image: str) -> Answer:
        return await self._ask("image", "inspect", "--format={{.Id}}", "--", image)

    async def pull(self, image: str) -> Answer:
        # Podman would take a name such as dir:etc for a path on the node.
        source = f"docker://{image}" if self.is_podman else image
        return await ask((self.client, "pull", "--quiet", "--", source), _PULL_S)

    async def store(self) -> str:
        """The folder with the containers' layers. Empty if the runtime does not say."""
        field = ".Store.GraphRoot" if self.is_podman else ".DockerRootDir"
        return (await self._ask("info", f"--format={{{{{field}}}}}")).stdout.strip()

    async def ran_out_of_memory(self, name: str) -> bool:
        answer = await self._ask("container", "inspect", "--format={{.State.OOMKilled}}", name)
        return answer.stdout.strip() == "true"

    async def remove(self, name: str, may_run: bool = True) -> str | None:
        """Why the container may still be there, unless it is surely gone."""
        if may_run:
            # Podman's `rm --force` would give it ten more seconds.
            await self._ask("kill", name)
        if not (complaint := (await self._ask("rm", "--force", "--volumes", name)).complaint):
            return None
        left = await self.names(f"name={name}")
        return complaint if left.complaint or name in left.stdout.split() else None

    def gpu_flags(self, devices: tuple[str, ...]) -> list[str]:
        if self.is_podman:
            return [f"--device=nvidia.com/gpu={device}" for device in devices]
        # Docker reads this as CSV: without the quotes, the second device would be another option.
        return [f'--gpus="device={",".join(devices)}"'] if devices else []

    async def _ask(self, *arguments: str) -> Answer:
        return await ask((self.client, *arguments), _ANSWER_S)


async def find_runtime(named: str | None, wanted: str) -> tuple[Runtime, list[str]] | str:
    """The runtime, and its containers that pass the filter. Else why there is none that works."""
    client = next(filter(None, map(shutil.which, [named] if named else CLIENTS)), None)
    if client is None:
        return f"{named}, the --container-runtime, is not installed" if named else "install Podman or Docker"
    runtime = Runtime(os.path.abspath(client))
    listing = await runtime.names(wanted)
    if listing.complaint:
        return f"{client} does not work (--container-runtime names another): {listing.complaint}"
    rootless = os.geteuid() != 0
    if rootless and runtime.is_podman:
        controllers = await ask((client, "info", "--format={{.Host.CgroupControllers}}"), _ANSWER_S)
        if not {"cpu", "memory"} <= set(controllers.stdout.strip("[]\n").split()):
            return (
                "Podman cannot limit CPU and memory for this user: delegate those controllers of cgroups v2"
            )
    elif rootless:
        options = await ask((client, "info", "--format={{.SecurityOptions}}"), _ANSWER_S)
        rootless = "rootless" in options.stdout
    return runtime._replace(rootless=rootless), listing.stdout.split()

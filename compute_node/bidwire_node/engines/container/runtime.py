"""Docker and Podman, as far as their command lines go."""

import itertools
import os
import re
import shutil
from typing import NamedTuple

import anyio

from bidwire_node.programs import Answer, ask

# Podman first: where both are found, `docker` is often Podman under another name, with Podman's flags.
CLIENTS = ("podman", "docker")
_ANSWER_S = 60.0
# A pull that hangs would hold its task's GPUs for ever.
_PULL_S = 3600.0
# Some storage drivers copy the whole image for each container.
_PROBE_S = 600.0
_EVERY_GPU = ("--privileged", "--privileged=true", "--gpus=all", "--device=nvidia.com/gpu=all")
_TRANSPORTS = (
    *("dir:", "oci:", "oci-archive:", "docker-archive:", "docker-daemon:", "containers-storage:"),
    *("sif:", "tarball:", "ostree:"),
)
_TAG_BEFORE_DIGEST = re.compile(r":[^:/@]+(?=@)")


class Runtime(NamedTuple):
    """`client` is the program's full path. `node` marks its containers. `flags` are the owner's."""

    client: str
    rootless: bool = False
    node: str = ""
    flags: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"bidwire.node={self.node}"

    @property
    def is_podman(self) -> bool:
        return os.path.basename(self.client).startswith("podman")

    @property
    def shows_every_gpu(self) -> bool:
        return any(map(self.has_flag, _EVERY_GPU))

    def has_flag(self, flag: str) -> bool:
        """Among the owner's, who may have written its value as a word of its own."""
        return flag in self.flags or flag in map("=".join, itertools.pairwise(self.flags))

    async def names(self, wanted: str = "") -> Answer:
        """Of the containers that pass the filter, running or not. By default, of the node's."""
        wanted = wanted or f"label={self.label}"
        return await self._ask("ps", "--all", f"--filter={wanted}", "--format={{.Names}}")

    async def inspect_image(self, image: str) -> Answer:
        return await self._ask("image", "inspect", "--", _pinned(image))

    async def pull(self, image: str) -> Answer:
        # Podman would take a name such as dir:etc for a path on the node.
        source = f"docker://{_pinned(image)}" if self.is_podman else _pinned(image)
        if not self.is_podman and source.startswith(_TRANSPORTS):
            # It may be Podman under another name. To Docker, this names the same image.
            source = f"docker.io/library/{source}"
        return await ask((self.client, "pull", "--quiet", "--", source), _PULL_S)

    async def import_image(self, archive: str, image: str) -> Answer:
        return await self._ask("import", archive, image)

    async def remove_image(self, image: str) -> Answer:
        return await self._ask("rmi", image)

    def run_command(self, name: str, devices: tuple[str, ...], flags: list[str], image: str) -> list[str]:
        """Up to the container's arguments. The owner's flags come last, so that they win."""
        # Where NVIDIA's runtime is the default, it would obey the `all` that CUDA's images set.
        visible = "void" if self.is_podman else ",".join(devices) or "void"
        own = [f"--name={name}", f"--label={self.label}", "--pull=never", "--log-driver=none"]
        own += [f"--env=NVIDIA_VISIBLE_DEVICES={visible}", *self.gpu_flags(devices)]
        if self.is_podman:
            # Its default is 2,048 threads, which a few data loaders on a large machine exceed.
            own += ["--http-proxy=false", "--pids-limit=-1"]
        return [self.client, "run", *own, *flags, *self.flags, "--", image]

    async def probe(self, image: str, script: str, devices: tuple[str, ...] = ()) -> Answer:
        """Run a short shell script in a container of its own."""
        name = f"bidwire-probe-{os.urandom(4).hex()}-{self.node}"
        command = self.run_command(name, devices, ["--rm", "--entrypoint=/bin/sh"], image)
        answer = None
        try:
            answer = await ask((*command, "-c", script), _PROBE_S)
        finally:
            if not answer or answer.exit_code is None:
                with anyio.move_on_after(_ANSWER_S, shield=True):
                    await self.remove(name)
        return answer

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


def _pinned(image: str) -> str:
    """Beside a digest a tag is only a comment, and Podman refuses to have both."""
    return _TAG_BEFORE_DIGEST.sub("", image)


async def find_runtimes(named: str | None, node: str, flags: tuple[str, ...]) -> list[Runtime] | str:
    """Those that work, the preferred one first. Else why there is none."""
    clients = list(filter(None, map(shutil.which, [named] if named else CLIENTS)))
    if not clients:
        return f"{named}, the --container-runtime, is not installed" if named else "install Podman or Docker"
    found = [await _checked(Runtime(os.path.abspath(client), node=node, flags=flags)) for client in clients]
    return [runtime for runtime in found if isinstance(runtime, Runtime)] or "; ".join(map(str, found))


async def _checked(runtime: Runtime) -> Runtime | str:
    client = runtime.client
    if complaint := (await runtime.names()).complaint:
        return f"{client} does not work (--container-runtime names another): {complaint}"
    if os.geteuid() == 0:
        return runtime
    if not runtime.is_podman:
        # This also fails where `docker` is Podman under another name.
        options = await ask((client, "info", "--format={{.SecurityOptions}}"), _ANSWER_S)
        if options.complaint:
            return f"{client} does not work as Docker does: {options.complaint}"
        return runtime._replace(rootless="rootless" in options.stdout)
    controllers = await ask((client, "info", "--format={{.Host.CgroupControllers}}"), _ANSWER_S)
    if not {"cpu", "memory"} <= set(controllers.stdout.strip("[]\n").split()):
        return "Podman cannot limit CPU and memory for this user: delegate those controllers of cgroups v2"
    return runtime._replace(rootless=True)

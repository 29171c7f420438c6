"""Runs a job in a container. The keeper's process is the runtime's client, attached to that container."""

import asyncio
import os
import re
import time
import weakref
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path

import anyio
from msgspec.structs import replace

from compute_node.capacity import detect_memory_bytes
from compute_node.container_mounts import drop_unwritten, make_mounts, open_to_all
from compute_node.container_runtime import Runtime, find_runtime
from compute_node.engines import CannotStart, Site, with_task_folder
from compute_node.keeper.oom import TASK_SCORE
from compute_node.keeper_protocol import NOT_FOUND, OUT_OF_MEMORY, Container, Exited, Spawn, Staged
from compute_node.settings import NodeSettings
from compute_node.terms import ACCEPTED, Appraisal
from shared.job import JobSpec
from shared.logs import get_logger
from shared.threads import in_thread
from shared.units import format_size, quoted
from shared.wire import clip

PULL_SURCHARGE = 100.0
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")
_LOOK_UP_S = 1.5
_PRESENT_S, _ABSENT_S = 60.0, 5.0
_MAX_IMAGES = 256
_REMOVE_AGAIN_S = 5.0


class Runner:
    _runtime: Runtime

    def __init__(self, settings: NodeSettings, node_id: str) -> None:
        self._client, self._node = settings.container_runtime, node_id[:12]
        self._label = f"bidwire.node={self._node}"
        self._store = ""
        self._appraisals: OrderedDict[str, tuple[float, Appraisal]] = OrderedDict()
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    async def check(self, held: Collection[Staged]) -> str | None:
        found = await find_runtime(self._client, f"label={self._label}")
        if isinstance(found, str):
            return found
        self._runtime, names = found
        for name in set(names) - {staged.container.name for staged in held if staged.container}:
            if complaint := await self._runtime.remove(name):
                return f"cannot remove {name}, a container that an earlier agent left: {complaint}"
        return None

    def appraise(self, spec: JobSpec) -> Appraisal | None:
        until, appraisal = self._appraisals.get(spec.image, (0.0, None))
        return appraisal if time.monotonic() < until else None

    async def look_up(self, spec: JobSpec) -> None:
        image, runtime = spec.image, self._runtime
        async with self._locks.setdefault(("look up", image), asyncio.Lock()):
            if self.appraise(spec):
                return
            # An auction does not wait for a slow runtime, which is then priced as if it had to pull.
            appraisal = Appraisal(surcharge=PULL_SURCHARGE)
            with anyio.move_on_after(_LOOK_UP_S):
                if not (await runtime.image_id(image)).complaint:
                    appraisal = ACCEPTED
                elif complaint := (await runtime.names(f"label={self._label}")).complaint:
                    appraisal = Appraisal(clip(f"the node's container runtime has failed: {complaint}"))
            self._note(image, appraisal)

    def _note(self, image: str, appraisal: Appraisal) -> None:
        kept_s = _PRESENT_S if appraisal is ACCEPTED else _ABSENT_S
        self._appraisals[image] = (time.monotonic() + kept_s, appraisal)
        self._appraisals.move_to_end(image)
        if len(self._appraisals) > _MAX_IMAGES:
            self._appraisals.popitem(last=False)

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        runtime, identity = self._runtime, order.identity
        assert identity.staged
        name = f"bidwire-{identity.job}-{identity.index}-{identity.number}-{self._node}"
        flags = await in_thread(run_flags, runtime, spec, order.env, site)
        image = await self._have(spec.image)
        arguments = spec.entrypoint + order.argv
        if spec.entrypoint or spec.shell:
            flags.append(f"--entrypoint={arguments[0]}")
            arguments = arguments[1:]
        argv = (runtime.client, "run", f"--name={name}", f"--label={self._label}", *flags, "--", image)
        self._store = self._store or await runtime.store()
        container = Container(runtime.client, name, order.memory_bytes, self._store)
        staged = replace(identity.staged, container=container)
        return replace(
            await with_task_folder(spec, order, site),
            identity=replace(identity, staged=staged),
            argv=(*argv, *arguments),
            env=_client_env(),
            cwd=str(site.private),
            user=None,
            memory_bytes=0,
            kill_with=(runtime.client, "kill", name),
        )

    async def _have(self, image: str) -> str:
        """The image's id, which no runtime can take for anything else."""
        if not _IMAGE.fullmatch(image):
            raise CannotStart(f"{quoted(image, 200)} is not the name of an image", NOT_FOUND)
        found = await self._runtime.image_id(image)
        if found.complaint:
            async with self._locks.setdefault(("pull", image), asyncio.Lock()):
                if (found := await self._runtime.image_id(image)).complaint:
                    pulled = await self._runtime.pull(image)
                    found = pulled if pulled.complaint else await self._runtime.image_id(image)
        if found.complaint:
            raise CannotStart(
                f"the node lacks the image {quoted(image, 200)}, and cannot pull it: {found.complaint}",
                NOT_FOUND,
            )
        self._note(image, ACCEPTED)
        return found.stdout.split()[0]

    async def clear(self, staged: Staged, exited: Exited, private: Path) -> str | None:
        assert staged.container
        name, memory_bytes = staged.container.name, staged.container.memory_bytes
        runtime, cause = Runtime(staged.container.client), None
        undisturbed = exited.how == "exited" and not exited.error
        if undisturbed and exited.exit_code == OUT_OF_MEMORY and memory_bytes:
            # Podman 4 denies it, but its monitor leaves this file in the folder where it was started.
            sure = (private / "oom").exists() or await runtime.ran_out_of_memory(name)
            cause = (
                f"{'' if sure else 'killed, most likely for being '}out of memory:"
                f" the task's limit is {format_size(memory_bytes)}; raise it with --memory"
            )
        while complaint := await runtime.remove(name, may_run=not undisturbed):
            get_logger().warning("cannot remove a container, and keeps its room", name=name, error=complaint)
            await anyio.sleep(_REMOVE_AGAIN_S)
        await in_thread(drop_unwritten, Path(staged.folder), staged.outputs)
        return cause


def run_flags(runtime: Runtime, spec: JobSpec, env: dict[str, str], site: Site) -> list[str]:
    """Also makes the files and folders that they name. Blocks."""
    need = spec.resources
    # Where NVIDIA's runtime is the default, it would obey the `all` that CUDA's images set.
    visible = "void" if runtime.is_podman else ",".join(site.devices) or "void"
    env_file = _write_env(site.private / "env", env | {"NVIDIA_VISIBLE_DEVICES": visible})
    flags = ["--pull=never", "--log-driver=none", f"--env-file={env_file}", *runtime.gpu_flags(site.devices)]
    flags.append(f"--oom-score-adj={TASK_SCORE}")
    if runtime.is_podman:
        flags.append("--http-proxy=false")
    if need.cpu_milli:
        # Docker refuses a limit outside these bounds.
        flags.append(f"--cpus={min(max(need.cpu_milli / 1000, 0.01), os.cpu_count() or 1):g}")
    if need.memory_bytes:
        flags += [f"--memory={need.memory_bytes}", f"--memory-swap={need.memory_bytes}"]
    # The default of 64 MB is too little for data loaders. What is used counts against the memory limit.
    flags.append(f"--shm-size={need.memory_bytes or detect_memory_bytes() // 2}")
    workdir, mounts = make_mounts(spec, site.folder)
    if workdir:
        flags.append(f"--workdir={workdir}")
    for target, source in mounts.items():
        if ":" in target + str(source):
            raise CannotStart(f"cannot mount {quoted(target, 200)}: its path has a colon. Choose another")
        flags.append(f"--volume={source}:{target}:Z")
    if site.user:
        flags.append(f"--user={site.user.pw_uid}:{site.user.pw_gid}")
    elif mounts and os.geteuid():
        # An agent that is not root could neither read nor remove another user's files.
        flags.append("--user=0:0" if runtime.rootless else f"--user={os.geteuid()}:{os.getegid()}")
    elif mounts:
        open_to_all(site.folder)
    return flags


def _write_env(path: Path, env: dict[str, str]) -> Path:
    """Others could read a command line, and in the client's own environment a value could act on it."""
    for name, value in env.items():
        if "\n" in value or "\r" in value:
            raise CannotStart(
                f"the variable {name} has a line break, which a container cannot be given:"
                " encode it, or pass it as an input"
            )
    path.write_text("".join(f"{name}={value}\n" for name, value in env.items()), encoding="utf-8")
    return path


def _client_env() -> dict[str, str]:
    """What tells the client where its daemon or its store is. None of it reaches the container."""
    return {
        name: value.encode(errors="replace").decode()
        for name, value in os.environ.items()
        if name.isascii() and not name.startswith("BIDWIRE_")
    }

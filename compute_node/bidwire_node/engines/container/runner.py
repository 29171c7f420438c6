"""Runs a job in a container. The keeper's process is the runtime's client, attached to that container."""

import os
import sys
from collections.abc import Collection
from pathlib import Path

import anyio
from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_node.engines import Engine, Site, with_task_folder
from bidwire_node.engines.across_nodes.files import folder_beside
from bidwire_node.engines.across_nodes.variables import CONTAINER_FOLDER
from bidwire_node.engines.as_task import as_task
from bidwire_node.engines.container import stop
from bidwire_node.engines.container.gpus import GpuRuntime
from bidwire_node.engines.container.images import Image, Images
from bidwire_node.engines.container.init import Start, make_start
from bidwire_node.engines.container.mounts import (
    drop_unwritten,
    make_mounts,
    open_to_all,
    volume_flags,
    with_volumes,
)
from bidwire_node.engines.container.runtime import Runtime, find_runtimes
from bidwire_node.engines.container.user import account_of, home_folder, make_account
from bidwire_node.engines.mount_rules import find_sources
from bidwire_node.engines.node_rights import NodeRights
from bidwire_node.engines.task_defaults import default_variables
from bidwire_node.hardware.capacity import detect_memory_bytes
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.oom import TASK_SCORE
from bidwire_node.keeper.protocol import (
    CANNOT_RUN,
    NO_DETACH_KEYS,
    NODE_FAILED,
    OUT_OF_MEMORY,
    Container,
    Exited,
    Spawn,
    Staged,
    StartError,
)
from bidwire_node.programs import remove_path
from bidwire_node.settings import NodeSettings
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.task_env import NODE_VARIABLES, job_variables
from bidwire_shared.model.units import format_size
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import clip

_REMOVE_AGAIN_S = 5.0
_METRICS_FILE = "/.bidwire-metrics"
_STOPPER = (sys.executable, "-P", "-m", stop.__name__)


class Runner(Engine):
    _runtime: Runtime

    def __init__(self, settings: NodeSettings, node_id: str) -> None:
        super().__init__(settings, node_id)
        self._node = node_id[:12]
        self._images, self._gpus = Images(), GpuRuntime()
        self._rights, self._allowed = NodeRights(settings), [path.resolve() for path in settings.allow_paths]
        self._has_gpus = False
        self._stores: dict[Runtime, str] = {}

    async def check(self, held: Collection[Staged]) -> str | None:
        if isinstance(runtimes := await self._find_runtimes(), str):
            return runtimes
        self._runtime, kept = runtimes[0], {staged.container.name for staged in held if staged.container}
        for runtime in runtimes:
            for name in set((await runtime.names()).stdout.split()) - kept:
                if complaint := await runtime.remove(name):
                    return f"cannot remove {name}, a container that an earlier agent left: {complaint}"
        return None

    async def _find_runtimes(self) -> list[Runtime] | str:
        return await find_runtimes(
            self._settings.container_runtime, self._node, self._settings.container_flags
        )

    async def watch_gpus(self, devices: tuple[str, ...]) -> None:
        self._has_gpus = True
        await self._gpus.watch(devices, self._find_runtimes)

    def _runtime_for(self, spec: JobSpec) -> Runtime | str | None:
        """Or why there is none. None while that is being found out."""
        return self._gpus.found if self._has_gpus and spec.resources.gpu_count else self._runtime

    def check_job(self, spec: JobSpec) -> CheckResult | None:
        if isinstance(runtime := self._runtime_for(spec), str):
            self._gpus.doubt()
            return CheckResult(runtime)
        return self._images.check_job(runtime, spec.image) if runtime else None

    async def look_up(self, spec: JobSpec) -> None:
        if isinstance(runtime := await self._await_runtime(spec), Runtime):
            await self._images.look_up(runtime, spec.image)

    async def _await_runtime(self, spec: JobSpec) -> Runtime | str:
        while (runtime := self._runtime_for(spec)) is None:
            await self._gpus.probed.wait()
        return runtime

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        identity = order.identity
        assert identity.staged
        if isinstance(runtime := await self._await_runtime(spec), str):
            raise StartError(NODE_FAILED, runtime)
        name = f"bidwire-{identity.job}-{identity.index}-{identity.number}-{self._node}"
        image = await self._images.have(runtime, spec.image)
        sources = await self._mount_sources(spec, identity.staged)
        start = await in_thread(self._lay_out, runtime, image, spec, order, site, sources)
        if identity.staged.confined:
            # Or a setuid program of the image would make it root in what is mounted.
            start.flags.append("--security-opt=no-new-privileges")
        if order.stdin or order.terminal:
            start.flags.extend(("--interactive", NO_DETACH_KEYS, *["--tty"] * bool(order.terminal)))
        if not self._stores.get(runtime):
            self._stores[runtime] = await runtime.store()
        container = Container(runtime.client, name, order.memory_bytes, self._stores[runtime])
        how_to_stop = spec.stop_signal, str(spec.kill_grace_s), "init" if start.has_init else ""
        return replace(
            # From the folder above, so that what it writes in its home counts too.
            await with_task_folder(spec, order, site._replace(folder=site.folder.parent)),
            identity=replace(identity, staged=replace(identity.staged, container=container)),
            argv=(*runtime.run_command(name, site.devices, start.flags, image.id), *start.arguments),
            env=_client_env(),
            cwd=str(site.private),
            user=None,
            memory_bytes=0,
            stop_with=(*_STOPPER, runtime.client, name, *how_to_stop),
            kill_with=(runtime.client, "kill", name),
            exec_prefix=start.exec_prefix,
        )

    async def _mount_sources(self, spec: JobSpec, staged: Staged) -> list[Path]:
        if not spec.mounts:
            return []
        try:
            return await as_task(find_sources, self._rights.of_attempt(staged), spec.mounts, self._allowed)
        except InputError as error:
            raise StartError(NODE_FAILED, clip(error.message)) from None

    def _lay_out(
        self, runtime: Runtime, image: Image, spec: JobSpec, order: Spawn, site: Site, sources: list[Path]
    ) -> Start:
        """Makes the files and folders that the container needs, and gathers all its flags. Blocks."""
        workdir, mounts = make_mounts(spec, site.folder)
        mounts = with_volumes(mounts, order.identity.volumes)
        flags, user_env = _limit_flags(runtime, spec), {}
        if workdir:
            flags.append(f"--workdir={workdir}")
        # An agent that is not root could neither read nor remove another user's files.
        if site.user or (os.geteuid() and (mounts or spec.mounts)):
            account = account_of(site.user, runtime.rootless)
            flags += account.flags
            if account.uid:
                user_env = account.env
                made = make_account(account, image.contents, site.private)
                taken = {mount.target for mount in spec.mounts}
                mounts = {target: path for target, path in made.items() if target not in taken} | mounts
        if spec.nodes > 1:
            # The frameworks open ports of their own choosing, and tell each other their addresses.
            flags += [] if runtime.has_flag("--network=host") else ["--network=host"]
            mounts[CONTAINER_FOLDER] = folder_beside(site.folder)
        metrics_file = Path(Layout(self._settings.state_dir.resolve()).metrics_file(order.seq))
        metrics_file.parent.mkdir(0o700, parents=True, exist_ok=True)
        metrics_file.write_bytes(b"")
        # The image may run as any user. On the node, the folder above keeps them all out.
        metrics_file.chmod(0o666)
        mounts[_METRICS_FILE] = metrics_file
        env = _variables(runtime, image, spec, order.env | {"BIDWIRE_METRICS": _METRICS_FILE}, user_env)
        start = make_start(spec, order.argv, env, image, site.private)
        flags += start.flags + volume_flags(spec, mounts | start.mounts, sources)
        if not (site.user or os.geteuid()):
            open_to_all(site.folder)
        return start._replace(flags=flags)

    async def clear(self, staged: Staged, exited: Exited, private: Path) -> str | None:
        assert staged.container
        name, memory_bytes = staged.container.name, staged.container.memory_bytes
        runtime, cause = Runtime(staged.container.client), None
        if exited.exit_code in (NODE_FAILED, CANNOT_RUN):
            # As when a new driver has outdated Podman's list of devices.
            self._gpus.doubt()
        undisturbed = exited.how == "exited" and not exited.error
        if undisturbed and exited.exit_code == OUT_OF_MEMORY and memory_bytes:
            # Podman 4 denies it, but its monitor leaves this file in the folder where it was started.
            sure = (private / "oom").exists() or await runtime.ran_out_of_memory(name)
            cause = (
                f"{'' if sure else 'killed, most likely for being '}out of memory:"
                f" the task's limit is {format_size(memory_bytes)}; raise it with --memory"
            )
        while complaint := await runtime.remove(name, may_run=not undisturbed):
            log.warning("cannot remove a container, and keeps its room", name=name, error=complaint)
            await anyio.sleep(_REMOVE_AGAIN_S)
        await in_thread(drop_unwritten, Path(staged.folder), staged.outputs)
        await remove_path(home_folder(private))
        return cause


def _limit_flags(runtime: Runtime, spec: JobSpec) -> list[str]:
    need, flags = spec.resources, [f"--oom-score-adj={TASK_SCORE}"]
    if need.cpu_milli:
        # Docker refuses a limit outside these bounds.
        flags.append(f"--cpus={min(max(need.cpu_milli / 1000, 0.01), os.cpu_count() or 1):g}")
    if need.memory_bytes:
        flags += [f"--memory={need.memory_bytes}", f"--memory-swap={need.memory_bytes}"]
    # Podman refuses a size for the host's /dev/shm.
    if not runtime.has_flag("--ipc=host"):
        # The default of 64 MB is too little for data loaders. What is used counts against the memory limit.
        flags.append(f"--shm-size={need.memory_bytes or detect_memory_bytes() // 2}")
    return flags


def _variables(
    runtime: Runtime, image: Image, spec: JobSpec, given: dict[str, str], user_env: dict[str, str]
) -> dict[str, str]:
    """Those to lay over the image's. `given` are the ones of the order for a plain process."""
    node = {name: value for name, value in given.items() if name in NODE_VARIABLES or name not in spec.env}
    if node.get("BIDWIRE_GPU_IDS") and runtime.shows_every_gpu:
        # Its own cards are then not the first ones.
        node["CUDA_VISIBLE_DEVICES"] = node["BIDWIRE_GPU_IDS"]
    if "XLA_CLIENT_MEM_FRACTION" in image.env:
        # JAX refuses to have both.
        node.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    env = default_variables(spec, image.env) | user_env
    env |= job_variables(spec, image.implied_env | image.env | env | node) | node
    # The runtime's flag decides.
    env.pop("NVIDIA_VISIBLE_DEVICES", None)
    return env


def _client_env() -> dict[str, str]:
    """What tells the client where its daemon or its store is. None of it reaches the container."""
    return {
        name: value.encode(errors="replace").decode()
        for name, value in os.environ.items()
        if name.isascii() and not name.startswith("BIDWIRE_")
    }

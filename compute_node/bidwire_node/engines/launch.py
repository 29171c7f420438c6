"""Turns an awarded attempt into the keeper's order: its command, folder, environment and user."""

import functools
import math
import os
import pwd
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bidwire_node.engines.across_nodes.files import seen_folder
from bidwire_node.engines.across_nodes.variables import framework_variables, own_variables
from bidwire_node.engines.confinement import confined_view, is_confined, task_user
from bidwire_node.engines.login import confined_variables, login_variables
from bidwire_node.engines.task_defaults import cores, default_variables
from bidwire_node.events import Launch
from bidwire_node.hardware.gpus.device_files import device_files
from bidwire_node.hardware.gpus.variables import gpu_variables
from bidwire_node.keeper.disk.folders import closed_folder
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.protocol import NODE_FAILED, Confinement, Identity, Spawn, StartError
from bidwire_node.keeper.view import View
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import Origin, Terminal
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.task_env import job_variables
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.host_id import machine_id

if TYPE_CHECKING:
    from bidwire_node.hardware.gpus.nvml import Gpu

# Every task may use the network, and so the fast one too.
_FOR_EVERY_TASK = ("/dev/infiniband",)


class Launcher:
    """The agent keeps `info` current. `gpus` are the real ones, in the order of its devices."""

    def __init__(self, settings: NodeSettings, info: NodeInfo, gpus: "Sequence[Gpu]" = ()) -> None:
        self._settings, self._gpus = settings, gpus
        self.info = info
        self._layout = Layout(settings.state_dir.resolve())
        self._machine = machine_id()
        # A caller's folder comes with its links resolved, and the flag may have been given without.
        self._shared_prefixes = tuple(
            os.path.join(form, "") for path in settings.shared_paths for form in (path, path.resolve())
        )
        self._user = other = task_user(settings, confined=False)
        self._login = login_variables(other)
        if os.geteuid() == 0 and not other:
            log.warning(
                "the tasks of the cluster's owner and of trusted clients run as root: pass --run-as USER"
            )
        elif other and (closed := closed_folder(settings.state_dir, other)):
            log.warning(
                "the tasks' user cannot pass through a folder above their work folders:"
                " choose another --state-dir, or open the folder with chmod o+x",
                user=other.pw_name,
                folder=str(closed),
            )

    def is_confined(self, launch: Launch) -> bool:
        return is_confined(self._settings, launch.owner, launch.untrusted)

    def user_of(self, launch: Launch) -> pwd.struct_passwd | None:
        """The task's account, unless that is the agent's own."""
        return self._confined_user if self.is_confined(launch) else self._user

    def login(self, launch: Launch) -> dict[str, str]:
        """The variables that the task has from this machine. A confined one still lacks its HOME."""
        return self._confined_login if self.is_confined(launch) else self._login

    def confinement(self, owner: str, grant: Grant | None = None) -> Confinement:
        """Raises StartError."""
        user = self._confined_user
        gpus = [self._gpus[index] for index, _ in grant.shares] if grant and self._gpus else []
        home = f"{self._layout.homes}/{subject_id(owner)}"
        return Confinement(home, self._view, user and user.pw_name, (*_FOR_EVERY_TASK, *device_files(gpus)))

    @functools.cached_property
    def _view(self) -> View:
        return confined_view(self._settings)

    @functools.cached_property
    def _confined_user(self) -> pwd.struct_passwd | None:
        try:
            return task_user(self._settings, confined=True)
        except KeyError:
            raise StartError(NODE_FAILED, "the machine has no user 'nobody': pass --run-as USER") from None

    @functools.cached_property
    def _confined_login(self) -> dict[str, str]:
        return confined_variables(self._confined_user, own_path=self._user is None)

    def spawn_order(self, launch: Launch, folder: str = "") -> Spawn:
        """The order for a plain process, which another engine then adapts. The grant's devices exist.

        `folder` is the attempt's fresh folder, unless the keeper is to make that.
        """
        seq, job, spec, grant = launch.seq, launch.job, launch.spec, launch.grant
        need, origin, user = spec.resources, spec.origin, self.user_of(launch)
        cwd = confinement = None
        if spec.engine == "process":
            confinement = self.confinement(launch.owner, grant) if self.is_confined(launch) else None
            cwd = spec.workdir or None
            if (
                cwd is None
                and origin
                and not (spec.inputs or spec.verify)
                and self._sees(origin, confinement)
            ):
                cwd = origin.folder
        # Of a task across nodes, the first is the one that a client attaches to.
        is_first = grant.rank == 0
        terminal = (spec.terminal or Terminal()) if spec.tty and is_first else None
        identity = Identity(
            job=job,
            index=grant.index,
            number=grant.number,
            cpu_milli=need.cpu_milli,
            memory_bytes=need.memory_bytes,
            disk_bytes=need.disk_bytes,
            shares=grant.shares,
            fresh_folder=cwd is None,
            rank=grant.rank,
            idle_timeout_s=spec.idle_timeout_s if is_first else None,
            volumes=launch.volumes,
        )
        return Spawn(
            seq=seq,
            identity=identity,
            argv=("/bin/sh", "-c", *spec.command) if spec.shell else spec.command,
            env=self._variables(launch, cwd, folder or self._layout.folder(seq), confinement),
            max_log_bytes=self._settings.max_log_bytes,
            cwd=cwd,
            user=user.pw_name if user else None,
            timeout_s=spec.timeout_s,
            kill_grace_s=spec.kill_grace_s,
            memory_bytes=need.memory_bytes,
            stop_signal=spec.stop_signal,
            merge_output=spec.merge_output,
            secrets=tuple(spec.env[name] for name in spec.secrets),
            confinement=confinement,
            stdin=spec.stdin and is_first,
            terminal=terminal,
            secret_names=spec.secrets,
        )

    def _variables(
        self, launch: Launch, cwd: str | None, fresh: str, confinement: Confinement | None
    ) -> dict[str, str]:
        job, spec, grant = launch.job, launch.spec, launch.grant
        fixed = {
            "BIDWIRE_JOB_ID": job,
            "BIDWIRE_TASK_INDEX": str(grant.index),
            "BIDWIRE_TASK_COUNT": str(spec.count),
            "BIDWIRE_ATTEMPT": str(grant.number),
            "BIDWIRE_NODE": self._settings.name,
            "BIDWIRE_CPUS": str(cores(spec)),
        }
        if spec.resources.memory_bytes:
            fixed["BIDWIRE_MEMORY_BYTES"] = str(spec.resources.memory_bytes)
        if spec.timeout_s:
            fixed["BIDWIRE_TIMEOUT_S"] = str(math.ceil(spec.timeout_s))
        for volume in launch.volumes:
            request = volume.request
            fixed[request.variable] = volume.folder if spec.engine == "process" else request.mount_point
        env = {}
        if spec.engine == "process":
            fixed["BIDWIRE_PYTHON"] = sys.executable
            fixed["BIDWIRE_METRICS"] = self._layout.metrics_file(launch.seq)
            login = self._confined_login | {"HOME": confinement.home} if confinement else self._login
            env = login | default_variables(spec)
            fixed["PWD"] = os.path.normpath(cwd) if cwd else fresh
            if spec.inputs:
                # A workdir is someone's own, so inputs never go there. This is how such a task finds them.
                fixed["BIDWIRE_INPUTS"] = fresh
            origin = spec.origin
            if origin and origin.path and (origin.machine == self._machine or cwd == origin.folder):
                env["PATH"] = origin.path
        if launch.peers:
            files = seen_folder(spec, fresh)
            env = framework_variables(launch, files) | env
            fixed |= own_variables(launch, files)
        if spec.tty:
            env["TERM"] = (spec.terminal or Terminal()).term
        container = spec.engine == "container"
        gpus = functools.partial(
            gpu_variables, self.info, grant.shares, container=container or bool(confinement and self._gpus)
        )
        # A container's engine fills in the templates, since they may refer to the image's variables.
        if spec.env_templates and not container:
            env |= job_variables(spec, env | fixed | gpus(env))
        else:
            env |= spec.env
        return env | fixed | gpus(env)

    def devices(self, grant: Grant) -> tuple[str, ...]:
        """The ids of the real GPUs awarded. Declared ones have no device behind them."""
        real = self._settings.gpus is None
        return tuple(self.info.gpu_ids[index] for index, _ in grant.shares) if real else ()

    def _sees(self, origin: Origin, confinement: Confinement | None) -> bool:
        """Whether the caller's folder is this node's too, still there, and open to the task."""
        folder = origin.folder
        same = origin.machine == self._machine or f"{os.path.normpath(folder)}/".startswith(
            self._shared_prefixes
        )
        if not (folder and same and os.path.isdir(folder)):
            return False
        return not confinement or confinement.view.access(os.path.realpath(folder)) == "open"

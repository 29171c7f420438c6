"""Turns an awarded attempt into the keeper's order: its command, folder, environment and user."""

import os
import pwd

from bidwire_node.engines.login import login_variables
from bidwire_node.engines.task_defaults import cores, default_variables
from bidwire_node.hardware.gpus.variables import gpu_variables
from bidwire_node.keeper.disk.folders import closed_folder
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.protocol import Identity, Spawn
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import JobSpec, Origin
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.task_env import job_variables
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.host_id import machine_id


class Launcher:
    """`user` is the tasks' account, unless that is the agent's own. The agent keeps `info` current."""

    def __init__(self, settings: NodeSettings, info: NodeInfo) -> None:
        self._settings = settings
        self.info = info
        self._layout = Layout(settings.state_dir.resolve())
        self._machine = machine_id()
        # A caller's folder comes with its links resolved, and the flag may have been given without.
        self._shared_prefixes = tuple(
            os.path.join(form, "") for path in settings.shared_paths for form in (path, path.resolve())
        )
        account = pwd.getpwnam(settings.run_as) if settings.run_as else None
        uid = account.pw_uid if account else os.geteuid()
        other = account if uid != os.geteuid() else None
        self.user = other
        self._login = login_variables(other)
        if uid == 0:
            log.warning(
                "tasks run as root, so whoever can submit a job controls this machine: pass --run-as USER"
            )
        elif other and (closed := closed_folder(settings.state_dir, other)):
            log.warning(
                "the tasks' user cannot pass through a folder above their work folders:"
                " choose another --state-dir, or open the folder with chmod o+x",
                user=other.pw_name,
                folder=str(closed),
            )

    def spawn_order(self, seq: int, job: str, spec: JobSpec, grant: Grant, folder: str = "") -> Spawn:
        """The order for a plain process, which another engine then adapts. The grant's devices exist.

        `folder` is the attempt's fresh folder, unless the keeper is to make that.
        """
        need, origin, cwd = spec.resources, spec.origin, None
        if spec.engine == "process":
            cwd = spec.workdir or None
            if cwd is None and origin and not (spec.inputs or spec.verify) and self._sees(origin):
                cwd = origin.folder
        identity = Identity(
            job=job,
            index=grant.index,
            number=grant.number,
            cpu_milli=need.cpu_milli,
            memory_bytes=need.memory_bytes,
            disk_bytes=need.disk_bytes,
            shares=grant.shares,
            fresh_folder=cwd is None,
        )
        return Spawn(
            seq=seq,
            identity=identity,
            argv=("/bin/sh", "-c", *spec.command) if spec.shell else spec.command,
            env=self._variables(job, spec, grant, cwd, folder or self._layout.folder(seq)),
            max_log_bytes=self._settings.max_log_bytes,
            cwd=cwd,
            user=self.user.pw_name if self.user else None,
            timeout_s=spec.timeout_s,
            kill_grace_s=spec.kill_grace_s,
            memory_bytes=need.memory_bytes,
            stop_signal=spec.stop_signal,
            merge_output=spec.merge_output,
            secrets=tuple(spec.env[name] for name in spec.secrets),
        )

    def _variables(
        self, job: str, spec: JobSpec, grant: Grant, cwd: str | None, fresh: str
    ) -> dict[str, str]:
        fixed = {
            "BIDWIRE_JOB_ID": job,
            "BIDWIRE_TASK_INDEX": str(grant.index),
            "BIDWIRE_TASK_COUNT": str(spec.count),
            "BIDWIRE_ATTEMPT": str(grant.number),
            "BIDWIRE_NODE": self._settings.name,
            "BIDWIRE_CPUS": str(cores(spec)),
        }
        env = {}
        if spec.engine == "process":
            env = self._login | default_variables(spec)
            fixed["PWD"] = os.path.normpath(cwd) if cwd else fresh
            if spec.inputs:
                # A workdir is someone's own, so inputs never go there. This is how such a task finds them.
                fixed["BIDWIRE_INPUTS"] = fresh
            origin = spec.origin
            if origin and origin.path and (origin.machine == self._machine or cwd == origin.folder):
                env["PATH"] = origin.path
        container = spec.engine == "container"
        # A container's engine fills in the templates, since they may refer to the image's variables.
        if spec.env_templates and not container:
            env |= job_variables(spec, env | fixed | gpu_variables(self.info, grant.shares, env))
        else:
            env |= spec.env
        return env | fixed | gpu_variables(self.info, grant.shares, env, container=container)

    def devices(self, grant: Grant) -> tuple[str, ...]:
        """The ids of the real GPUs awarded. Declared ones have no device behind them."""
        real = self._settings.gpus is None
        return tuple(self.info.gpu_ids[index] for index, _ in grant.shares) if real else ()

    def _sees(self, origin: Origin) -> bool:
        """Whether the caller's folder is this node's too, and still there."""
        folder = origin.folder
        same = origin.machine == self._machine or f"{os.path.normpath(folder)}/".startswith(
            self._shared_prefixes
        )
        return bool(folder) and same and os.path.isdir(folder)

"""Runs a job's command as a plain process on the node."""

import os
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.check_result import ACCEPTED, CheckResult
from bidwire_node.engines import Engine, Site, with_task_folder
from bidwire_node.engines.across_nodes.files import folder_beside
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.scripts import interpreter_of
from bidwire_node.keeper.protocol import Spawn
from bidwire_shared.model.job import JobSpec


class Runner(Engine):
    def check_job(self, spec: JobSpec) -> CheckResult:
        if spec.stop_signal != "TERM" and not os.path.exists(Layout(self._settings.state_dir).stops_by_rule):
            return CheckResult(
                "the node's keeper is from an older release, and has no --stop-signal:"
                " it is replaced once the node runs no task"
            )
        return ACCEPTED

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        order = await with_task_folder(spec, order, site)
        if spec.has_own_interpreter:
            order = _with_script_file(spec.command[0], order, site)
        if confinement := order.confinement:
            # Not the folder above, so that the task can put nothing else in their place.
            view, given = confinement.view, map(str, (_script_file(site), folder_beside(site.folder)))
            own = str(site.folder), *(volume.folder for volume in order.identity.volumes)
            view = replace(view, open=(*view.open, *own), read_only=(*view.read_only, *given))
            order = replace(order, confinement=replace(confinement, view=view))
        return order


def _script_file(site: Site) -> Path:
    """Beside the task's folder, where it cannot pass for an output."""
    return site.folder.with_name("command")


def _with_script_file(script: str, order: Spawn, site: Site) -> Spawn:
    """A real file, because Python's multiprocessing reads it again in each worker."""
    interpreter = interpreter_of("command", script.encode())
    file = _script_file(site)
    file.write_bytes(script.encode())
    file.chmod(0o500)
    if site.user:
        os.chown(file, site.user.pw_uid, site.user.pw_gid)
    env = order.env
    if "python" in " ".join(interpreter):
        # Python looks for modules beside the script, and the user's are where the task starts.
        env = env | {"PYTHONPATH": ":".join(filter(None, (order.cwd, env.get("PYTHONPATH"))))}
    return replace(order, argv=(*interpreter, str(file)), env=env)

"""Runs a job's command as a plain process on the node."""

import os
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.check_result import ACCEPTED, CheckResult, has_own_interpreter
from bidwire_node.engines import CannotStart, Site, with_task_folder
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.scripts import StartError, interpreter_of
from bidwire_node.keeper.protocol import Exited, Spawn, Staged
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import JobSpec


class Runner:
    def __init__(self, settings: NodeSettings, node_id: str) -> None:
        self._layout = Layout(settings.state_dir)

    async def check(self, held: Collection[Staged]) -> None:
        return None

    def check_job(self, spec: JobSpec) -> CheckResult:
        if spec.stop_signal != "TERM" and not os.path.exists(self._layout.stops_by_rule):
            return CheckResult(
                "the node's keeper is from an older release, and has no --stop-signal:"
                " restart the node while it runs no task"
            )
        return ACCEPTED

    async def look_up(self, spec: JobSpec) -> None:
        pass

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        order = await with_task_folder(spec, order, site)
        return _with_script_file(spec.command[0], order, site) if has_own_interpreter(spec) else order

    async def clear(self, staged: Staged, exited: Exited, private: Path) -> None:
        return None


def _with_script_file(script: str, order: Spawn, site: Site) -> Spawn:
    """A real file, because Python's multiprocessing reads it again in each worker."""
    try:
        interpreter = interpreter_of("command", script.encode())
    except StartError as error:
        raise CannotStart(str(error), error.exit_code) from None
    # Beside the task's folder, where it cannot pass for an output.
    file = site.folder.with_name("command")
    file.write_bytes(script.encode())
    file.chmod(0o500)
    if site.user:
        os.chown(file, site.user.pw_uid, site.user.pw_gid)
    env = order.env
    if "python" in " ".join(interpreter):
        # Python looks for modules beside the script, and the user's are where the task starts.
        env = env | {"PYTHONPATH": ":".join(filter(None, (order.cwd, env.get("PYTHONPATH"))))}
    return replace(order, argv=(*interpreter, str(file)), env=env)

"""Runs a WASI module on wasmtime. That takes a child, since nothing else interrupts a module's sleep."""

import importlib.util
import json
import os
import sys
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.engines import Engine, Site, with_task_folder
from bidwire_node.engines.task_paths import names_a_file, within
from bidwire_node.keeper.protocol import NOT_FOUND, Exited, Spawn, Staged, StartError
from bidwire_node.programs import ask
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted

ENV_PREFIX = "WASI_"
# A variable of the host: as JSON, the folder of each volume by its path in the module.
VOLUMES = "VOLUMES"
# In the folder where the host starts: why the module failed, if that was not its own decision.
CAUSE_FILE = "cause"
_HOST = (sys.executable, "-P", "-m", "bidwire_node.engines.wasm_host")
_CHECK_S = 60.0


class Runner(Engine):
    async def check(self, held: Collection[Staged]) -> str | None:
        if importlib.util.find_spec("wasmtime") is None:
            return "wasmtime is not installed: run `pip install 'bidwire[wasm]'`"
        return (await ask(_HOST, _CHECK_S)).complaint or None

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        module = within(site.folder, spec.module)
        if not module.is_file():
            raise StartError(
                NOT_FOUND,
                f"the module {quoted(spec.module, 200)} is not in the task's folder: make it an input",
            )
        for output in spec.outputs:
            if output.startswith("/"):
                path = within(site.folder, output)
                (path.parent if names_a_file(output) else path).mkdir(parents=True, exist_ok=True)
        order = await with_task_folder(spec, order, site)
        # Renamed, because the likes of PYTHONPATH and LD_PRELOAD would act on the host.
        env = {ENV_PREFIX + name: value for name, value in order.env.items()}
        env |= {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
        env[VOLUMES] = json.dumps({each.request.mount_point: each.folder for each in order.identity.volumes})
        limits = str(spec.resources.memory_bytes), site.user.pw_name if site.user else ""
        argv = (*_HOST, str(site.folder), str(module), *limits, spec.module, *spec.command)
        # The host limits the module's memory, so that the interpreter's does not count against the task.
        return replace(order, argv=argv, env=env, cwd=str(site.private), user=None, memory_bytes=0)

    async def clear(self, staged: Staged, exited: Exited, private: Path) -> str | None:
        cause = private / CAUSE_FILE
        return (cause.read_text(errors="replace") or None) if cause.exists() else None

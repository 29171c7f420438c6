"""Changes a task's order so that it runs in its environment."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.engines.uv_config import has_login
from bidwire_node.keeper.protocol import Spawn
from bidwire_shared.model.job import JobSpec
from bidwire_shared.runtime.host_id import machine_id

IMPORT_PATH = "BIDWIRE_IMPORT_PATH"


def activated(order: Spawn, spec: JobSpec, venv: Path, pythons: Path) -> Spawn:
    env = {name: value for name, value in order.env.items() if name in spec.env or not _is_login(name, value)}
    env |= {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin:{env['PATH']}"}
    if paths := ":".join(dict.fromkeys(_import_paths(order, spec))):
        env[IMPORT_PATH] = paths
    if confinement := order.confinement:
        view = replace(confinement.view, read_only=(*confinement.view.read_only, str(venv), str(pythons)))
        confinement = replace(confinement, view=view)
    return replace(order, env=env, confinement=confinement)


def _is_login(name: str, value: str) -> bool:
    return name.startswith(("UV_", "PIP_")) and (has_login(value) or name.endswith(("_PASSWORD", "_TOKEN")))


def _import_paths(order: Spawn, spec: JobSpec) -> Iterator[str]:
    """Where the caller's editable projects are for this task: in its uploads, or else in place."""
    assert spec.requirements
    assert order.task_folder
    in_place = not order.identity.fresh_folder or (spec.origin and spec.origin.machine == machine_id())
    uploads = [
        (Path(i.source.removeprefix("upload:")), i.target) for i in spec.inputs if i.storage == "upload"
    ]
    for path in map(Path, spec.requirements.import_paths):
        # An upload may hold the project, or be one of its packages.
        places = [
            os.path.normpath(os.path.join(order.task_folder, target, os.path.relpath(path, source)))
            for source, target in uploads
            if path.is_relative_to(source) or source.is_relative_to(path)
        ]
        places = [place for place in places if Path(place).is_relative_to(order.task_folder)]
        yield from places or ([str(path)] if in_place else [])

"""Runs a job's command as a plain process on the node."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from compute_node.engines import Site, with_task_folder
from compute_node.keeper_protocol import Exited, Spawn, Staged
from compute_node.settings import NodeSettings
from compute_node.terms import ACCEPTED, Appraisal
from shared.job import JobSpec


class Runner:
    def __init__(self, settings: NodeSettings, node_id: str) -> None:
        pass

    async def check(self, held: Collection[Staged]) -> None:
        return None

    def appraise(self, spec: JobSpec) -> Appraisal:
        return ACCEPTED

    async def look_up(self, spec: JobSpec) -> None:
        pass

    async def prepare(self, spec: JobSpec, order: Spawn, site: Site) -> Spawn:
        order = await with_task_folder(spec, order, site)
        if not spec.inputs:
            return order
        # A workdir is someone's own, so inputs never go there. This is how such a task finds them.
        return replace(order, env=order.env | {"BIDWIRE_INPUTS": str(site.folder)})

    async def clear(self, staged: Staged, exited: Exited, private: Path) -> None:
        return None

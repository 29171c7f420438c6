"""A cluster and its jobs, from files or from a history, ready to be replayed with more nodes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from bidwire.simulator import inputs
from bidwire.simulator.cluster import Timing
from bidwire.simulator.trace import TraceJob, TraceNode


class Workload(NamedTuple):
    """`jobs_on` gives the jobs for the `nodes` and any added ones, which selectors and DaemonSets follow.

    A history has `real_waits` by each task's place among the jobs, and `notes` on what it lacks.
    """

    nodes: list[TraceNode]
    jobs_on: Callable[[Sequence[TraceNode]], list[TraceJob]]
    timing: Timing | None
    real_waits: Mapping[int, float] = MappingProxyType({})
    notes: tuple[str, ...] = ()


def from_files(nodes_path: Path, jobs_path: Path, timed: bool) -> Workload:
    nodes = inputs.read_nodes(nodes_path)
    jobs = inputs.read_jobs(jobs_path, nodes, timed)

    def jobs_on(these: Sequence[TraceNode]) -> list[TraceJob]:
        is_same = these == nodes or not inputs.has_manifests(jobs_path)
        return jobs if is_same else inputs.read_jobs(jobs_path, these, timed)

    return Workload(nodes, jobs_on, Timing() if timed else None)

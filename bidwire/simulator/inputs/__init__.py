"""Picks the reader for a file or folder of nodes or jobs."""

from collections.abc import Sequence
from pathlib import Path

from bidwire.simulator.inputs import kubernetes, trace_csv
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire_shared.errors import InputError

SAMPLE_NODES = Path(__file__).parents[1] / "sample" / "nodes.csv"
SAMPLE_JOBS = Path(__file__).parents[1] / "sample" / "jobs.csv"


def has_manifests(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in kubernetes.SUFFIXES


def read_nodes(path: Path) -> list[TraceNode]:
    manifests = has_manifests(path)
    if nodes := kubernetes.read_nodes(path) if manifests else trace_csv.read_nodes(path):
        return nodes
    raise InputError(
        f"{path} has no nodes: add {'an object of kind Node' if manifests else 'a row for each'}"
    )


def read_jobs(path: Path, nodes: Sequence[TraceNode], timed: bool = False) -> list[TraceJob]:
    manifests = has_manifests(path)
    if manifests and timed:
        raise InputError(f"{path}: manifests have no run times. --timed needs a CSV file of jobs")
    if jobs := kubernetes.read_jobs(path, nodes) if manifests else trace_csv.read_jobs(path, timed):
        return jobs
    fix = f"a {', '.join(kubernetes.WORKLOADS)} with pods to run" if manifests else "a row for each"
    raise InputError(f"{path} has no jobs: add {fix}")

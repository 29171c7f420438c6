"""Reads nodes and jobs in the CSV layout of Alibaba's GPU cluster trace."""

import re
from pathlib import Path

from bidwire.manifests.kubernetes import model_list
from bidwire.simulator.inputs.table_file import Row, read_rows
from bidwire.simulator.trace import MAX_JOBS, MAX_NODES, TraceJob, TraceNode
from bidwire_shared.model.job import MAX_TASK_NODES
from bidwire_shared.model.resources import MAX_GPUS, WHOLE_GPU, Device, Hardware, Resources
from bidwire_shared.model.units import quoted
from bidwire_shared.wire import MAX_AMOUNT, MAX_SECONDS

MIB = 2**20


def read_nodes(path: Path) -> list[TraceNode]:
    nodes: dict[str, TraceNode] = {}
    for row in read_rows(path, ("sn", "cpu_milli", "memory_mib", "gpu"), MAX_NODES):
        name = row.name("sn")
        if name in nodes:
            raise row.error("sn", f"there is already a node {quoted(name)}: give each its own name")
        gpus = (Device(_optional(row, "model")),) * row.count("gpu", MAX_GPUS)
        nodes[name] = TraceNode(name, Hardware(row.count("cpu_milli", MAX_AMOUNT), _memory(row), 0, gpus))
    return list(nodes.values())


def read_jobs(path: Path, timed: bool) -> list[TraceJob]:
    """Times are read only for a `timed` run."""
    required = ["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"]
    if timed:
        required += ["creation_time", "deletion_time"]
    return [_job(row, timed) for row in read_rows(path, required, MAX_JOBS)]


def _job(row: Row, timed: bool) -> TraceJob:
    name, need = row.name("name"), _need(row)
    arrives_s, runs_s = _times(row) if timed else (None, None)
    group, owner = _optional(row, "job"), _optional(row, "owner")
    return TraceJob(name, need, None, arrives_s, runs_s, group, owner=owner, node_count=_node_count(row))


def _node_count(row: Row) -> int:
    if not (count := row.count("nodes", MAX_TASK_NODES) if row.given("nodes") else 1):
        raise row.error("nodes", "the job runs on no node: write 1 or more")
    return count


def _optional(row: Row, column: str) -> str:
    return row.text(column) if row.given(column) else ""


def _memory(row: Row) -> int:
    return row.count("memory_mib", MAX_AMOUNT // MIB) * MIB


def _need(row: Row) -> Resources:
    cpu, memory, count = row.count("cpu_milli", MAX_AMOUNT), _memory(row), row.count("num_gpu", MAX_GPUS)
    share = row.count("gpu_milli", WHOLE_GPU) if count or row.given("gpu_milli") else 0
    if count and not share:
        raise row.error("gpu_milli", f"the job has GPUs but takes 0 of each: write 1 to {WHOLE_GPU}")
    if share and not count:
        raise row.error("num_gpu", "the job takes a share of no GPU: write 1 here, or 0 for gpu_milli")
    if count > 1 and share < WHOLE_GPU:
        raise row.error("gpu_milli", f"a job with several GPUs takes them whole: write {WHOLE_GPU}")
    models = model_list(re.sub("[,;]", "|", _optional(row, "gpu_spec"))) if count else ()
    return Resources(cpu, memory, gpu_milli=count * share, gpu_models=models)


def _times(row: Row) -> tuple[float, float | None]:
    start = row.number("creation_time", MAX_SECONDS)
    if not row.given("deletion_time"):
        return float(start), None
    end = row.number("deletion_time", MAX_SECONDS)
    if end < start:
        raise row.error("deletion_time", f"the job ends at {end}, before it arrives at {start}")
    return float(start), float(end - start)

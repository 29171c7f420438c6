"""Measured use and metrics as clients see them. Those of running attempts are only in the leader's memory."""

from typing import NamedTuple

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt, Task
from bidwire_shared.model.usage import GpuUse, Metrics, Usage
from bidwire_shared.protocol.messages import Measured, UseReport
from bidwire_shared.protocol.node_views import GpuHolder, NodeUse
from bidwire_shared.protocol.views import AttemptUsage

_UNMEASURED = GpuUse(0)


class HeldGpu(NamedTuple):
    used_percent: float | None
    used_memory_bytes: int | None
    holders: list[GpuHolder]


def take_report(cluster: SchedulerState, sender: str, report: UseReport) -> None:
    if report.running and (node := cluster.nodes_by_subject.get(sender)):
        live = cluster.state.live[node.name]
        reported = node.measured | {each.seq: each for each in report.running}
        node.measured = {seq: each for seq, each in reported.items() if seq in live}
        node.gpu_use = {use.device: use for use in report.devices}


def _latest(cluster: SchedulerState, part: Attempt) -> Attempt | Measured:
    node = cluster.nodes.get(part.node) if part.state == "running" else None
    return (node.measured.get(part.seq) if node else None) or part


def usage_view(cluster: SchedulerState, attempt: Attempt) -> AttemptUsage | None:
    found = [usage for part in attempt.parts if (usage := _latest(cluster, part).usage)]
    if not found:
        return None
    usage = _combined(found) if len(found) > 1 else found[0]
    cpu_s = None if usage.cpu_s is None else round(usage.cpu_s, 4)
    return AttemptUsage(cpu_s, usage.peak_memory_bytes, usage.gpu_percent, usage.peak_gpu_memory_bytes)


def _combined(members: list[Usage]) -> Usage:
    times = [it.cpu_s for it in members if it.cpu_s is not None]
    percents = [it.gpu_percent for it in members if it.gpu_percent is not None]
    return Usage(
        sum(times) if times else None,
        max((it.peak_memory_bytes for it in members if it.peak_memory_bytes is not None), default=None),
        round(sum(percents) / len(percents), 1) if percents else None,
        max(
            (it.peak_gpu_memory_bytes for it in members if it.peak_gpu_memory_bytes is not None), default=None
        ),
    )


def metrics_of(cluster: SchedulerState, task: Task) -> Metrics | None:
    """Those of the accepted attempt, else of the latest that has any. Across nodes, the lowest rank's win.

    An attempt that resumes from a checkpoint goes on from the values of those before it.
    """
    accepted = task.accepted()
    for attempt in [accepted] if accepted and not task.checkpoint else reversed(task.attempts):
        found = [metrics for part in attempt.parts if (metrics := _latest(cluster, part).metrics)]
        if found:
            values = {name: value for each in reversed(found) for name, value in each.values.items()}
            return Metrics(values, sum(each.skipped_lines for each in found))
    return None


def node_use(cluster: SchedulerState, node: NodeState) -> NodeUse | None:
    live = cluster.state.live[node.name]
    samples = [each.now for each in node.measured.values() if each.now]
    if not node.connected or (live and not samples):
        return None
    held = {device for attempt in live.values() for device, _ in attempt.shares}
    percents = [use.percent for it, use in node.gpu_use.items() if it in held and use.percent is not None]
    return NodeUse(
        sum(sample.cpu_milli or 0 for sample in samples),
        sum(sample.memory_bytes or 0 for sample in samples),
        round(10 * sum(percents)) if percents or not held else None,
    )


def held_gpus(cluster: SchedulerState, node: NodeState) -> dict[int, HeldGpu]:
    """By index. What a silent node last said is not shown."""
    found: dict[int, HeldGpu] = {}
    for seq, attempt in cluster.state.live[node.name].items() if node.info.hardware.gpus else ():
        if not attempt.shares or seq in node.publishing:
            continue
        job, measured = cluster.state.jobs[attempt.job], node.measured.get(seq) if node.connected else None
        own = {use.device: use for use in measured.gpus} if measured else {}
        for device, milli in attempt.shares:
            if device not in found:
                whole = node.gpu_use.get(device, _UNMEASURED) if node.connected else _UNMEASURED
                found[device] = HeldGpu(whole.percent, whole.memory_bytes, [])
            use = own.get(device, _UNMEASURED)
            who = job.id, job.spec.name, job.owner, attempt.index
            found[device].holders.append(GpuHolder(*who, milli, use.percent, use.memory_bytes, use.idle_s))
    return found

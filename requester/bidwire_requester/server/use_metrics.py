"""The Prometheus metrics of what running tasks really use, by owner."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.model.usage import NOTABLY_IDLE_S

_GAUGES = {
    "cpus_used": "CPUs that an owner's tasks keep busy.",
    "memory_used_bytes": "Memory that an owner's tasks use.",
    "gpus_used": "GPUs that an owner's tasks keep busy.",
    "gpu_memory_used_bytes": "GPU memory that an owner's tasks use.",
    "gpus_idle": "GPUs that an owner holds, and has left idle for a minute.",
}
# By owner and gauge.
UseReading = dict[str, dict[str, float]]


def read_use(cluster: SchedulerState) -> UseReading:
    owners: defaultdict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_GAUGES, 0.0))
    for node in cluster.nodes.values():
        live = cluster.state.live[node.name]
        for seq, measured in node.measured.items() if node.connected else ():
            if not (attempt := live.get(seq)):
                continue
            sums, shares = owners[cluster.state.jobs[attempt.job].owner], dict(attempt.shares)
            if now := measured.now:
                sums["cpus_used"] += (now.cpu_milli or 0) / 1000
                sums["memory_used_bytes"] += now.memory_bytes or 0
            for use in measured.gpus:
                sums["gpus_used"] += (use.percent or 0) / 100
                sums["gpu_memory_used_bytes"] += use.memory_bytes or 0
                if (use.idle_s or 0) >= NOTABLY_IDLE_S:
                    sums["gpus_idle"] += shares.get(use.device, 0) / WHOLE_GPU
    return owners


def use_families(reading: UseReading) -> Iterator[Metric]:
    for name, meaning in _GAUGES.items():
        family = GaugeMetricFamily(f"bidwire_owner_{name}", meaning, labels=["owner"])
        for owner, sums in reading.items():
            family.add_metric([owner], sums[name])
        yield family

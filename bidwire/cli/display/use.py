"""Measured use, in a few characters."""

from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.model.units import format_duration, format_milli, format_size
from bidwire_shared.model.usage import NOTABLY_IDLE_S
from bidwire_shared.protocol.node_views import GpuHolder, NodeView
from bidwire_shared.protocol.views import AttemptUsage


def usage_cells(usage: AttemptUsage | None) -> dict[str, object]:
    if not usage:
        return {}
    return {
        "CPU TIME": None if usage.cpu_s is None else format_duration(usage.cpu_s),
        "PEAK MEMORY": _size(usage.peak_memory_bytes),
        "GPU USE": None if usage.gpu_percent is None else f"{usage.gpu_percent:.0f}%",
        "PEAK GPU MEMORY": _size(usage.peak_gpu_memory_bytes),
    }


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


def is_idle(holder: GpuHolder) -> bool:
    return (holder.idle_s or 0) >= NOTABLY_IDLE_S


def idle_holders(nodes: list[NodeView]) -> list[tuple[NodeView, int, GpuHolder]]:
    """Each with its GPU's place on the node. The longest idle is first."""
    found = [
        (node, place, holder)
        for node in nodes
        for place, gpu in enumerate(node.gpus)
        for holder in filter(is_idle, gpu.holders)
    ]
    return sorted(found, key=lambda each: -(each[2].idle_s or 0))


def describe_idle(nodes: list[NodeView]) -> str:
    """Such as "ada 2, bo 0.5"."""
    held: dict[str, int] = {}
    for _, _, holder in idle_holders(nodes):
        held[holder.owner] = held.get(holder.owner, 0) + holder.gpu_milli
    most_first = sorted(held.items(), key=lambda item: -item[1])
    return ", ".join(f"{owner} {format_milli(milli)}" for owner, milli in most_first)


def describe_use(node: NodeView) -> str | None:
    """Such as "1.2 CPU, 3 GiB, 0.9 GPU"."""
    if not (used := node.used) or not node.running:
        return None
    gpus = f", {used.gpu_milli / WHOLE_GPU:.2f} GPU" if used.gpu_milli is not None and node.gpus else ""
    return f"{used.cpu_milli / 1000:.1f} CPU, {format_size(used.memory_bytes)}{gpus}"

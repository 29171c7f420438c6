"""Prices for `spread`, `binpack` and `balanced`, which look at a node's idleness and the job's own tasks."""

from typing import Literal

from bidwire_shared.model.job import Placement
from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Resources, Room, Shares

Lead = Literal["cpu", "memory", "gpu"]


def lead_resource(need: Resources, cpu_milli: int, memory_bytes: int, gpu_milli: int) -> Lead:
    """The resource of which the task wants the largest share of the candidates' totals."""
    wanted_gpu = need.gpu_milli or need.gpu_count * WHOLE_GPU
    shares: dict[Lead, float] = {
        "cpu": need.cpu_milli / max(cpu_milli, 1),
        "memory": need.memory_bytes / max(memory_bytes, 1),
        "gpu": wanted_gpu / max(gpu_milli, 1),
    }
    return max(shares, key=shares.__getitem__)


def placement_price(
    placement: Placement,
    lead: Lead,
    hardware: Hardware,
    room: Room,
    need: Resources,
    shares: Shares,
    siblings: int,
) -> float:
    """A price from 0 to 1 for a task that fits. `siblings` is how many of the job's tasks are there."""
    if lead == "cpu":
        left = (room.cpu_milli - need.cpu_milli) / max(hardware.cpu_milli, 1)
    elif lead == "memory":
        left = (room.memory_bytes - need.memory_bytes) / max(hardware.memory_bytes, 1)
    else:
        free = sum(milli for milli in room.gpu_milli if milli > 0) - sum(milli for _, milli in shares)
        left = free / max(len(hardware.gpus) * WHOLE_GPU, 1)
    idleness = (left + 1 / (1 + siblings)) / 2
    if placement == "spread":
        return 1 - idleness
    if placement == "binpack":
        return idleness
    # Fewest siblings first, then the least idle: idleness is above 0 and at most 1.
    return 1 - 1 / (1 + siblings + idleness)

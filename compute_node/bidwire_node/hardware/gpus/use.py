"""Puts each GPU's use down to the attempts that hold it, as far as NVML's answers allow."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bidwire_node.hardware.gpus.reading import Reading
from bidwire_shared.model.resources import Shares
from bidwire_shared.model.usage import IDLE_PERCENT, GpuUse


class GpuLook(NamedTuple):
    """The use of the devices that are held, and each holder's part, by seq."""

    devices: list[GpuUse]
    attempts: dict[int, list[GpuUse]]


def attribute(
    shares: Mapping[int, Shares],
    readings: Sequence[Reading],
    owners: Mapping[int, int | None],
    sees_pids: bool,
) -> GpuLook:
    """`owners` has each pid's seq, or None for an outsider. Unless it `sees_pids`, they may be wrong."""
    holders: defaultdict[int, list[int]] = defaultdict(list)
    for seq, its in shares.items():
        for device, _ in its:
            holders[device].append(seq)
    look = GpuLook([], defaultdict(list))
    for device, seqs in holders.items():
        if device < len(readings) and (reading := readings[device]).answered:
            look.devices.append(GpuUse(device, reading.percent, reading.used_bytes))
            for seq in seqs:
                part = _part(seq, len(seqs) == 1, reading, owners if sees_pids else {})
                look.attempts[seq].append(GpuUse(device, *part))
    return look


def _part(
    seq: int, is_alone: bool, reading: Reading, owners: Mapping[int, int | None]
) -> tuple[float | None, int | None]:
    sizes = reading.graphics | (reading.compute or {})
    own = [pid for pid in sizes if owners.get(pid) == seq]
    others = [pid for pid in reading.compute or () if owners.get(pid, seq) != seq]
    is_known = reading.compute is not None and all(pid in owners for pid in reading.compute)
    memory_bytes = reading.used_bytes if is_alone and not others else None
    if is_known and all(sizes[pid] is not None for pid in own):
        memory_bytes = sum(sizes[pid] or 0 for pid in own)
    if not others and (is_alone or (is_known and own)):
        return reading.percent, memory_bytes
    if is_known and not own:
        return 0.0, memory_bytes
    if is_known and reading.percents:
        return min(sum(reading.percents.get(pid, 0.0) for pid in own), 100.0), memory_bytes
    # Nobody's part of an idle card can be much.
    is_idle = reading.percent is not None and reading.percent < IDLE_PERCENT
    return reading.percent if is_idle else None, memory_bytes

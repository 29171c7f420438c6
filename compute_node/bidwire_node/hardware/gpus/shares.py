"""Finds the tasks that hold more of a GPU's memory than their share."""

import math
from collections.abc import Mapping

from bidwire_shared.model.resources import WHOLE_GPU, Device
from bidwire_shared.model.units import format_milli, format_size

# What is asked for has room for the task to grow a little.
_HEADROOM = 1.1
_STEP_BYTES = 2**28


def over_their_share(
    device: Device,
    shares: Mapping[int, int],
    sizes: Mapping[int, int | None],
    owners: Mapping[int, int | None],
) -> dict[int, str]:
    """The error for each such seq, the worst first. `shares` are by seq, `sizes` and `owners` by pid.

    Only what NVML puts down to a task's own processes counts, never a remainder.
    """
    held = dict.fromkeys(shares, 0)
    for pid, size in sizes.items():
        if (seq := owners.get(pid)) is not None and seq in held:
            held[seq] += size or 0
    excess = {seq: held[seq] - device.memory_bytes * milli // WHOLE_GPU for seq, milli in shares.items()}
    over = sorted((seq for seq in shares if excess[seq] > 0 < device.memory_bytes), key=lambda s: -excess[s])
    return {seq: _error(device, shares[seq], held[seq]) for seq in over}


def _error(device: Device, milli: int, held: int) -> str:
    size = math.ceil(held * _HEADROOM / _STEP_BYTES) * _STEP_BYTES
    hundredths = math.ceil(100 * size / device.memory_bytes)
    more = f"--gpu-memory {size >> 20}MiB" if size % 2**30 else f"--gpu-memory {size >> 30}GiB"
    advice = f"{more} or --gpu {format_milli(10 * hundredths)}" if hundredths < 100 else "--gpu 1"
    return (
        f"out of GPU memory: the task held {format_size(held)} of a shared {device.model}, and its share of"
        f" {format_milli(milli)} is {format_size(device.memory_bytes * milli // WHOLE_GPU)}; ask for {advice}"
    )

"""Tells whether programs outside Bidwire use a GPU."""

import os
from collections.abc import Collection

from bidwire_node.hardware.gpus.reading import Reading
from bidwire_node.hardware.gpus.variables import WSL_DEVICE
from bidwire_shared.model.node_info import OUTSIDE_USE
from bidwire_shared.model.resources import Device
from bidwire_shared.model.units import format_size

# An idle MPS server holds about 30 MiB. A CUDA context that does any work holds more than this.
_IDLE_PROCESS_BYTES = 64 * 2**20
# A desktop may hold a quarter of a card, or this much of a small one.
_DESKTOP_BYTES = 2 * 2**30
# The kernel gives its first pid namespace this fixed number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_WAY_OUT = "--allow-outside-gpu-use"


def sees_host_pids() -> bool:
    """Whether NVML lists every process to us, by ids that mean the same here. In a container it may not."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE and not os.path.exists(WSL_DEVICE)
    except OSError:
        return False


def why_in_use(
    device: Device, reading: Reading, allowed_bytes: int | None, outsiders: Collection[int] | None
) -> str | None:
    """In words that stay the same while the cause does. `allowed_bytes` is the owner's own rule.

    On a device that tasks hold, only the pids in `outsiders` count. None says that no task holds it.
    """
    listed = (reading.compute or {}) | reading.graphics
    if outsiders is not None:
        listed = {pid: size for pid, size in listed.items() if pid in outsiders}
    held = sum(size or 0 for size in listed.values())
    # Memory in use is the last resort: some healthy cards keep pages after their process has ended.
    if outsiders is None and (reading.compute is None or None in listed.values() or not sees_host_pids()):
        held = max(held, reading.used_bytes)
    if allowed_bytes is None:
        # Browsers and remote desktops are in both lists, and are judged by their memory alone.
        computing = (size for pid, size in listed.items() if pid not in reading.graphics)
        if any(size is None or size > _IDLE_PROCESS_BYTES for size in computing):
            return f"a process {OUTSIDE_USE} is using it (see nvidia-smi, or start the node with {_WAY_OUT})"
        allowed_bytes = max(device.memory_bytes // 4, _DESKTOP_BYTES)
    if held > allowed_bytes:
        return (
            f"more than {format_size(allowed_bytes)} of it is in use {OUTSIDE_USE} ({_WAY_OUT} allows more)"
        )
    return None

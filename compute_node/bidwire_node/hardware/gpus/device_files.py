"""The files in /dev through which a confined task uses its GPUs, and only those."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bidwire_node.hardware.gpus.variables import WSL_DEVICE

if TYPE_CHECKING:
    from bidwire_node.hardware.gpus.nvml import Gpu

UVM_DEVICE = "/dev/nvidia-uvm"
_FOR_ANY_GPU = (
    *(
        "/dev/nvidiactl",
        UVM_DEVICE,
        "/dev/nvidia-uvm-tools",
        "/dev/nvidia-modeset",
        "/dev/gdrdrv",
        WSL_DEVICE,
    ),
    # A Jetson's one GPU.
    *("/dev/nvgpu", "/dev/nvmap", "/dev/nvhost-*"),
)
CAPABILITIES = "/proc/driver/nvidia/capabilities"


def device_files(gpus: "Sequence[Gpu]") -> tuple[str, ...]:
    """Those that exist now."""
    patterns = [*(_FOR_ANY_GPU if gpus else ()), *(file for gpu in gpus for file in _files_of(gpu))]
    return tuple(sorted({file for pattern in patterns for file in glob.glob(pattern)}))


def _files_of(gpu: "Gpu") -> Iterator[str]:
    yield f"/dev/nvidia{gpu.minor}"
    if gpu.instance is None:
        return
    # A MIG instance is guarded by two more files, whose numbers the driver lists.
    instance = f"{CAPABILITIES}/gpu{gpu.minor}/mig/gi{gpu.instance}"
    for folder in instance, os.path.join(instance, f"ci{gpu.compute_instance or 0}"):
        with contextlib.suppress(OSError):
            if found := re.search(r"DeviceFileMinor: *(\d+)", Path(folder, "access").read_text()):
                yield f"/dev/nvidia-caps/nvidia-cap{found[1]}"

"""Builds what a node says about itself, and keeps it current as its GPUs are used or break."""

import hashlib
import os
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from msgspec.structs import replace

from bidwire_node.hardware.capacity import detect_cpu_milli, detect_disk_bytes, detect_memory_bytes, rounded
from bidwire_node.hardware.gpus.health import Health
from bidwire_node.hardware.gpus.outside import why_in_use
from bidwire_node.hardware.gpus.reading import Fault, Reading
from bidwire_node.hardware.gpus.record import read_record
from bidwire_node.hardware.gpus.variables import WSL_DEVICE
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.node_description import ARCHES
from bidwire_shared.model.node_info import JobLimits, NodeInfo
from bidwire_shared.model.resources import MAX_GPUS, WHOLE_GPU, Hardware
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.version import VERSION

if TYPE_CHECKING:
    from bidwire_node.hardware.gpus.nvml import Gpu

_NVML_LIBRARY = "libnvidia-ml.so.1"
# Through these, CUDA_VISIBLE_DEVICES leads to a real card without that library: WSL, Jetson and AMD too.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", WSL_DEVICE, "/dev/nvmap", "/dev/kfd")
_PROHIBITED = "its compute mode is PROHIBITED: change that with nvidia-smi -c DEFAULT"


class HardwareInventory:
    """Until the first `refresh`, every GPU in use is withheld, since any use may be an outsider's.

    `faults` has those of the latest judgement, by device.
    """

    def __init__(self, settings: NodeSettings) -> None:
        found, self.detected = _detect_gpus() if settings.gpus is None and _has_nvml() else ([], [])
        self._has_no_driver = not found and settings.gpus is None and _has_nvml()
        # Cards that are not ours are read too, since one that fails shifts CUDA's numbers for the rest.
        ids = {gpu.id for gpu in self.detected}
        self._others = [gpu for gpu in found if gpu.id not in ids and gpu.cuda_index is not None]
        self.record = read_record(settings.state_dir)
        self.faults: dict[int, Fault] = {}
        self.info = _describe(settings, self.detected)
        self._health, self._allowed_bytes = Health(self.record.failures), settings.outside_gpu_bytes
        self._said: dict[int, str] = {}
        # Gives ours first. It blocks on the driver, though not for long on a card that hangs.
        self.read: Callable[[], list[Reading]] = list
        if self.detected:
            from bidwire_node.hardware.gpus.poll import Reader

            self.read = Reader(self.detected + self._others).read
            self._update(self.read(), frozenset(), ())

    @property
    def gpu_trouble(self) -> str:
        if self._has_no_driver:
            return "it has NVIDIA's library, but the driver gives it no GPU"
        return "; ".join(f"{self.detected[at].id}: {fault.reason}" for at, fault in self.faults.items())

    def refresh(self, in_use: frozenset[int]) -> NodeInfo:
        """Blocks on the driver. `in_use` are the devices that tasks hold. No change gives the same object."""
        return self.judge(self.read(), in_use, ())

    def failed(self, device: int, error: str) -> None:
        self._health.failed(self.detected[device].id, error, time.monotonic())

    def judge(self, readings: list[Reading], in_use: frozenset[int], outsiders: Collection[int]) -> NodeInfo:
        """On the devices `in_use`, every process is a task's except the pids in `outsiders`."""
        if self.detected:
            self._update(readings, in_use, outsiders)
        withheld = self.info.withheld_gpus
        for index, gpu in enumerate(self.detected):
            if index in withheld and withheld[index] != self._said.get(index):
                log.warning("a GPU is not on offer", gpu=gpu.id, index=index, reason=withheld[index])
            elif index in self._said and index not in withheld:
                log.info("a GPU is on offer again", gpu=gpu.id, index=index)
        self._said = withheld
        return self.info

    def _update(self, readings: list[Reading], in_use: frozenset[int], outsiders: Collection[int]) -> None:
        now, devices, withheld = time.monotonic(), list(self.info.hardware.gpus), {}
        self.faults = {}
        for index, (gpu, reading) in enumerate(zip(self.detected, readings, strict=False)):
            if reading.answered:
                devices[index] = replace(devices[index], exclusive=reading.exclusive)
            if fault := self._health.fault(gpu.id, reading, now):
                self.faults[index], withheld[index] = fault, fault.reason
            elif reading.prohibited:
                withheld[index] = _PROHIBITED
            elif reason := why_in_use(
                devices[index], reading, self._allowed_bytes, outsiders if index in in_use else None
            ):
                withheld[index] = reason
        # CUDA may skip a card that is lost or must be reset, and would then number those after it anew.
        indices = {i: gpu.cuda_index for i, gpu in enumerate(self.detected) if gpu.cuda_index is not None}
        read = zip(self.detected + self._others, readings, strict=True)
        failed = (gpu.cuda_index for gpu, its in read if its.fault and (its.fault.fatal or not its.answered))
        sure = min((its for its in failed if its is not None), default=MAX_GPUS)
        info = replace(
            self.info,
            hardware=replace(self.info.hardware, gpus=tuple(devices)),
            withheld_gpus=withheld,
            cuda_indices={index: its for index, its in indices.items() if its < sure},
        )
        if info != self.info:
            self.info = info


def _has_nvml() -> bool:
    import ctypes

    try:
        ctypes.CDLL(_NVML_LIBRARY)
    except OSError:
        return False
    return True


def _detect_gpus() -> "tuple[list[Gpu], list[Gpu]]":
    """All that are found, and those of them that the node may offer."""
    # Importing pynvml takes a tenth of a second, which a machine without the driver need not spend.
    from bidwire_node.hardware.gpus.nvml import detect
    from bidwire_node.hardware.gpus.visible import visible_gpus

    found = detect()
    return found, visible_gpus(found, os.environ)[:MAX_GPUS]


def declared_ids(node: str, count: int) -> tuple[str, ...]:
    """Ids in the form of real ones, the same at every start and different on every node."""
    digests = (hashlib.sha256(f"{node}/{index}".encode()).hexdigest() for index in range(count))
    return tuple(f"GPU-{d[:8]}-{d[8:12]}-{d[12:16]}-{d[16:20]}-{d[20:32]}" for d in digests)


def _declared_indices(count: int) -> dict[int, int]:
    """None where an index could lead a task to a real card. A made-up UUID cannot."""
    real = count and (_has_nvml() or any(map(os.path.exists, _GPU_DEVICE_FILES)))
    return {} if real else {index: index for index in range(count)}


def _describe(settings: NodeSettings, detected: "list[Gpu]") -> NodeInfo:
    memory_bytes = _given(settings.memory_bytes, rounded(detect_memory_bytes()))
    devices = (gpu.device for gpu in detected)
    hardware = Hardware(
        _given(settings.cpu_milli, detect_cpu_milli()),
        memory_bytes,
        _given(settings.disk_bytes, rounded(detect_disk_bytes(settings.state_dir))),
        settings.gpus or tuple(replace(d, memory_bytes=memory_bytes) if d.unified else d for d in devices),
    )
    system = os.uname()
    own_labels = {
        "name": settings.name,
        "pool": settings.pool,
        "os": system.sysname.lower(),
        "arch": ARCHES.get(system.machine, system.machine),
    }
    return NodeInfo(
        name=settings.name,
        hardware=hardware,
        gpu_ids=tuple(gpu.id for gpu in detected) or declared_ids(settings.name, len(hardware.gpus)),
        cuda_indices=_declared_indices(len(settings.gpus or ())),
        version=VERSION,
        pool=settings.pool,
        labels=settings.labels | own_labels,
        trusts=settings.trust,
        job_limits=JobLimits(
            _within(settings.max_job_cpu_milli, hardware.cpu_milli),
            _within(settings.max_job_memory_bytes, hardware.memory_bytes),
            _within(settings.max_job_disk_bytes, hardware.disk_bytes),
            _within(settings.max_job_gpu_milli, len(hardware.gpus) * WHOLE_GPU),
        ),
    )


def _given(setting: int | None, detected: int) -> int:
    return detected if setting is None else setting


def _within(maximum: int | None, capacity: int) -> int:
    return min(_given(maximum, capacity), capacity)

"""Polls NVML for each GPU's use and health, so that a card that hangs holds up no other."""

import time
from collections import defaultdict
from concurrent.futures import Future, wait
from typing import Any

import pynvml

from bidwire_node.hardware.gpus.nvml import GONE, Gpu, ask, begin
from bidwire_node.hardware.gpus.reading import Fault, Reading

_WAIT_S = 1.0
HUNG_S = 30.0
# The driver takes a sample at least once a second.
_RECENT_S = 2.0
_RESET = "stop the node, reset the GPU with nvidia-smi -r or reboot, and start the node again"
# Under the other actions, work that the error did not touch may go on.
_FATAL_ACTIONS = (
    pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET,
    pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT,
    # BUS_RESET and SYSTEM_REBOOT, which only the latest pynvml has names for.
    *(6, 7),
)


class Reader:
    def __init__(self, gpus: list[Gpu]) -> None:
        self._gpus = gpus
        self._latest: dict[int, Reading] = {}
        self._pending: dict[int, tuple[float, Future[Reading]]] = {}

    def read(self) -> list[Reading]:
        """Blocks. A slow device gives its last reading, and is not asked again until it has answered."""
        now = time.monotonic()
        asked = [index for index in range(len(self._gpus)) if index not in self._pending]
        self._pending |= {index: (now, begin(_read, self._gpus[index], now)) for index in asked}
        wait([self._pending[index][1] for index in asked], _WAIT_S if self._latest else HUNG_S)
        for index, (since, future) in list(self._pending.items()):
            if future.done():
                self._latest[index] = future.result()
                del self._pending[index]
            elif index not in self._latest or now - since >= HUNG_S:
                self._latest[index] = Reading(now, Fault("it does not answer: check it with nvidia-smi"))
        return [self._latest[index] for index in range(len(self._gpus))]


def _read(gpu: Gpu, at: float) -> Reading:
    if gpu.fault:
        return Reading(at, gpu.fault)
    try:
        mode = ask(pynvml.nvmlDeviceGetComputeMode, gpu.card_handle)
        counter = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        ecc_errors = _ask_health(pynvml.nvmlDeviceGetTotalEccErrors, gpu.card_handle, *counter) or 0
        compute = _processes(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu.handle)
        # A MIG instance has none.
        rates = _ask_health(pynvml.nvmlDeviceGetUtilizationRates, gpu.handle)
        return Reading(
            at,
            _lasting_fault(gpu.card_handle, ecc_errors),
            answered=True,
            used_bytes=_memory_in_use(gpu.handle),
            compute=compute,
            graphics=_processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses, gpu.handle) or {},
            exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
            ecc_errors=ecc_errors,
            percent=float(rates.gpu) if rates and rates.gpu <= 100 else None,
            percents=_percents(gpu.handle) if len(compute or ()) > 1 else None,
        )
    except pynvml.NVMLError as error:
        return Reading(at, Fault(f"it has failed ({error}): check it with nvidia-smi", error.value in GONE))


def _lasting_fault(card: Any, ecc_errors: int) -> Fault | None:
    """What the driver remembers until the card is reset, and so needs no record of ours."""
    fields = _ask_health(pynvml.nvmlDeviceGetFieldValues, card, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and (action := fields[0].value.uiVal):
        return Fault(f"its driver says that it needs a reset: {_RESET}", action in _FATAL_ACTIONS)
    _, _, pending, failed = _ask_health(pynvml.nvmlDeviceGetRemappedRows, card) or (0, 0, 0, 0)
    if failed:
        return Fault("its memory has a bad row that could not be remapped: have it replaced")
    if pending or ecc_errors:
        return Fault(f"it has had an ECC error: {_RESET}")
    return None


def _ask_health(question: Any, *arguments: Any) -> Any:
    """Cards without ECC, virtual ones and older drivers each refuse these questions in their own way."""
    try:
        return question(*arguments)
    except pynvml.NVMLError as error:
        if error.value in GONE:
            raise
        return None


def _percents(handle: Any) -> dict[int, float] | None:
    """NVML lists only the processes that did work, and answers "not found" if none did."""
    since_us = int((time.time() - _RECENT_S) * 1e6)
    samples = _ask_health(pynvml.nvmlDeviceGetProcessUtilization, handle, since_us) or ()
    by_pid: defaultdict[int, list[int]] = defaultdict(list)
    for sample in samples:
        if sample.pid and sample.smUtil <= 100:
            by_pid[sample.pid].append(sample.smUtil)
    return {pid: sum(its) / len(its) for pid, its in by_pid.items()} or None


def _memory_in_use(handle: Any) -> int:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        # A driver before 510 lacks that version, and some under WSL answer it with an unknown error.
        # The first version counts the driver's own reserve as used.
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return int(memory.used) if memory else 0


def _processes(question: Any, handle: Any) -> dict[int, int | None] | None:
    listed = ask(question, handle)
    return None if listed is None else {process.pid: process.usedGpuMemory for process in listed}

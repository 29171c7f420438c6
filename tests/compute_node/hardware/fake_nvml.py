"""A stand-in for libnvidia-ml, with its C functions and return codes. The real pynvml runs on top of it."""

import ctypes
import os
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path

import pynvml as nv

from tests.places import ROOT

MIB = 2**20
RESERVED = 1100 * MIB


@dataclass
class Card:
    """A card or a MIG instance. `compute` and `graphics` map the pids that NVML lists to their memory."""

    uuid: str
    name: str = "Tesla T4"
    total: int | None = 16384 * MIB
    unlisted: int = 0
    compute: dict = field(default_factory=dict)
    graphics: dict = field(default_factory=dict)
    instances: dict | None = None
    error: int = 0
    bus: int | None = None
    mode: int = nv.NVML_COMPUTEMODE_DEFAULT
    ecc_errors: int | None = None
    # Whether a remapping of rows is pending, and whether one has failed.
    remapping: tuple | None = None
    recovery_action: int | None = None
    # Each is its type, its data and its GPU instance.
    events: list = field(default_factory=list)
    hangs: bool = False
    minor: int | None = None
    # How busy it is, and each pid that has done work.
    percent: int | None = None
    percents: dict = field(default_factory=dict)

    def xid(self, number, instance=0xFFFFFFFF):
        self.events.append((nv.nvmlEventTypeXidCriticalError, number, instance))

    @property
    def used(self):
        return self.unlisted + sum(size or 0 for size in (self.compute | self.graphics).values())


def _on_device(function):
    def call(self, handle, *arguments):
        while (card := self.card(ctypes.cast(handle, ctypes.c_void_p).value)).hangs:
            time.sleep(0.02)
        return card.error or function(self, card, *arguments) or nv.NVML_SUCCESS

    return call


def _list(processes, count, array):
    room, count._obj.value = count._obj.value, len(processes)
    if room < len(processes):
        return nv.NVML_ERROR_INSUFFICIENT_SIZE
    for index, (pid, size) in enumerate(processes.items()):
        array[index].pid, array[index].usedGpuMemory = pid, 2**64 - 1 if size is None else size
    return nv.NVML_SUCCESS


class Library:
    def __init__(self, cards, init_error=0, lacks=()):
        self.cards, self.init_error, self.lacks, self.told = cards, init_error, lacks, {}

    def __getattribute__(self, name):
        if name.startswith("nvml") and name in self.lacks:
            raise AttributeError(name)
        return super().__getattribute__(name)

    def card(self, handle):
        index, slot = divmod(handle - 1, 8)
        return self.cards[index].instances[slot - 1] if slot else self.cards[index]

    def _hand_out(self, number, handle):
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = number
        return self.card(number).error

    def nvmlInitWithFlags(self, flags):
        return self.init_error

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)
        return nv.NVML_SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return self._hand_out(8 * index.value + 1, handle)

    @_on_device
    def nvmlDeviceGetUUID(self, card, buffer, size):
        buffer.value = card.uuid.encode()

    @_on_device
    def nvmlDeviceGetName(self, card, buffer, size):
        buffer.value = os.fsencode(card.name)

    def _memory(self, card, memory, used):
        if card.instances is not None:
            return nv.NVML_ERROR_NO_PERMISSION
        if card.total is None:
            return nv.NVML_ERROR_NOT_SUPPORTED
        memory._obj.total, memory._obj.used = card.total, used
        return nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetMemoryInfo(self, card, memory):
        modern = "nvmlDeviceGetMemoryInfo_v2" not in self.lacks
        return self._memory(card, memory, card.used + RESERVED * modern)

    @_on_device
    def nvmlDeviceGetMemoryInfo_v2(self, card, memory):
        return self._memory(card, memory, card.used)

    @_on_device
    def nvmlDeviceGetMigMode(self, card, current, pending):
        current._obj.value = pending._obj.value = nv.NVML_DEVICE_MIG_ENABLE
        return nv.NVML_ERROR_NOT_SUPPORTED if card.instances is None else nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetMaxMigDeviceCount(self, card, count):
        count._obj.value = 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, parent, slot, handle):
        number = ctypes.cast(parent, ctypes.c_void_p).value
        if slot.value not in self.card(number).instances:
            return nv.NVML_ERROR_NOT_FOUND
        return self._hand_out(number + slot.value + 1, handle)

    def nvmlDeviceGetGpuInstanceId(self, handle, instance):
        instance._obj.value = (ctypes.cast(handle, ctypes.c_void_p).value - 1) % 8 - 1
        return nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetComputeRunningProcesses_v3(self, card, count, array):
        return _list(card.compute, count, array)

    @_on_device
    def nvmlDeviceGetGraphicsRunningProcesses_v3(self, card, count, array):
        return _list(card.graphics, count, array)

    @_on_device
    def nvmlDeviceGetUtilizationRates(self, card, rates):
        rates._obj.gpu, rates._obj.memory = card.percent or 0, 77
        return nv.NVML_ERROR_NOT_SUPPORTED if card.percent is None else nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetProcessUtilization(self, card, array, count, since_us):
        count._obj.value = len(card.percents)
        if not card.percents or not 0 < time.time() - since_us.value / 1e6 < 60:
            return nv.NVML_ERROR_NOT_FOUND
        for sample, (pid, percent) in zip(array or (), card.percents.items(), strict=False):
            sample.pid, sample.smUtil = pid, percent
        return nv.NVML_ERROR_INSUFFICIENT_SIZE if array is None else nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetPciInfo_v3(self, card, pci):
        pci._obj.bus = card.bus or [other.uuid for other in self.cards].index(card.uuid)

    @_on_device
    def nvmlDeviceGetMinorNumber(self, card, minor):
        minor._obj.value = card.minor or 0
        return nv.NVML_ERROR_NOT_SUPPORTED if card.minor is None else nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetComputeMode(self, card, mode):
        mode._obj.value = card.mode

    @_on_device
    def nvmlDeviceGetTotalEccErrors(self, card, kind, counter, count):
        if card.ecc_errors is None:
            return nv.NVML_ERROR_NOT_SUPPORTED
        recent = (kind.value, counter.value) == (nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC)
        count._obj.value = card.ecc_errors if recent else 99
        return nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetRemappedRows(self, card, corrected, uncorrected, pending, failed):
        pending._obj.value, failed._obj.value = card.remapping or (0, 0)
        return nv.NVML_SUCCESS if card.remapping else nv.NVML_ERROR_NOT_SUPPORTED

    @_on_device
    def nvmlDeviceGetFieldValues(self, card, count, values):
        for value in values._obj:
            known = (
                value.fieldId == nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and card.recovery_action is not None
            )
            value.nvmlReturn = nv.NVML_SUCCESS if known else nv.NVML_ERROR_NOT_SUPPORTED
            value.value.uiVal = card.recovery_action if known else 0xDEAD

    def nvmlEventSetCreate(self, events):
        ctypes.cast(events, ctypes.POINTER(ctypes.c_void_p))[0] = 1
        return nv.NVML_SUCCESS

    @_on_device
    def nvmlDeviceGetSupportedEventTypes(self, card, kinds):
        kinds._obj.value = nv.nvmlEventTypeAll

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        """As with the driver, what came before is not told."""
        number = ctypes.cast(handle, ctypes.c_void_p).value
        self.told[number] = len(self.card(number).events)
        return nv.NVML_SUCCESS

    def nvmlEventSetWait_v2(self, events, data, timeout_ms):
        deadline, event = time.monotonic() + timeout_ms.value / 1000, data._obj
        while time.monotonic() < deadline:
            for number, told in self.told.items():
                if news := self.card(number).events[told:]:
                    self.told[number] += 1
                    event.device = ctypes.cast(number, nv.c_nvmlDevice_t)
                    event.eventType, event.eventData, event.gpuInstanceId = news[0]
                    return nv.NVML_SUCCESS
            time.sleep(0.05)
        return nv.NVML_ERROR_TIMEOUT


class _StoredLibrary(Library):
    """Reads its cards from a file at each call. Like the driver, it stops listing a process that ends."""

    def __init__(self, path):
        self.path, self.init_error, self.lacks, self.told = Path(path), 0, (), {}

    @property
    def cards(self):
        cards = pickle.loads(self.path.read_bytes())
        for card in cards:
            card.compute = {pid: size for pid, size in card.compute.items() if os.path.exists(f"/proc/{pid}")}
        return cards

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        super().nvmlDeviceRegisterEvents(handle, kinds, events)
        if len(self.told) == len(self.cards):
            self.path.with_name(f"listening-{os.getpid()}").touch()
        return nv.NVML_SUCCESS


def install(path):
    library, load = _StoredLibrary(path), ctypes.CDLL
    nv.nvmlLib = library
    ctypes.CDLL = lambda name, *a, **k: library if name == "libnvidia-ml.so.1" else load(name, *a, **k)


class Driver:
    """The cards of an agent in another process, which is started with `env`. `save` shows it a change."""

    def __init__(self, folder, cards):
        self.folder, self.cards = folder, cards
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(
            "import sys\n"
            "if 'node' in sys.orig_argv:\n"
            f"    sys.path.append({str(ROOT)!r})\n"
            "    from tests.compute_node.hardware.fake_nvml import install\n"
            f"    install({str(folder / 'cards')!r})\n"
        )
        self.env = {"PYTHONPATH": str(folder)}
        self.save()

    def save(self):
        (self.folder / "draft").write_bytes(pickle.dumps(self.cards))
        (self.folder / "draft").replace(self.folder / "cards")

    def is_heard_by(self, pid):
        return (self.folder / f"listening-{pid}").exists()

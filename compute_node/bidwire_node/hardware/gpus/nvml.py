"""Finds the machine's NVIDIA GPUs."""

from concurrent.futures import Future
from threading import Thread
from typing import Any

import msgspec
import pynvml
from msgspec.structs import replace

from bidwire_node.hardware.gpus.reading import Fault
from bidwire_shared.model.resources import Device
from bidwire_shared.runtime.daemon_log import log

# A driver without persistence mode takes seconds to wake each card. A bad card can hang a call for good.
_START_S = 120.0
# How NVML says that this driver, this card or this user cannot answer a question.
_UNANSWERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_GPU_NOT_FOUND)


class Gpu(msgspec.Struct, frozen=True):
    """A whole card or a MIG instance. `card` is its card's position among those that we may use.

    A card that failed as it was read has a `fault` and no `handle`. It keeps its place in the list,
    because running tasks hold the other devices by their index.
    """

    id: str
    device: Device
    card: int
    card_id: str
    handle: Any = None
    card_handle: Any = None
    fault: Fault | None = None
    # The MIG GPU instance, by which NVML says whose an error is.
    instance: int | None = None
    # CUDA's number for it in the order of PCI addresses, where that is sure.
    cuda_index: int | None = None
    # The N of its card's /dev/nvidiaN, which need not follow any other order.
    minor: int = 0
    compute_instance: int | None = None


class _Card(msgspec.Struct, frozen=True):
    gpus: list[Gpu]
    address: tuple[int, int, int] | None = None
    split: bool = False
    broken: bool = False


def detect() -> list[Gpu]:
    """For a machine that has NVIDIA's library."""
    try:
        _in_time(pynvml.nvmlInit)
        count = _in_time(pynvml.nvmlDeviceGetCount)
    except pynvml.NVMLError as error:
        log.warning(
            "the NVIDIA driver does not work, so this node offers no GPUs:"
            " check it with nvidia-smi and restart the node, or pass --gpus none",
            cause=str(error),
        )
        return []
    cards: list[_Card] = []
    for index in range(count):
        place = len(cards)
        try:
            cards.append(_in_time(_read_card, index, place))
        except pynvml.NVMLError as error:
            # The count includes cards that a container or a batch system keeps from us. CUDA's does not.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                advice = "check it with nvidia-smi and restart the node"
                fault = Fault(f"it failed as the node started ({error}): {advice}", error.value in GONE)
                broken = Gpu(f"broken-{place}", Device("unknown"), place, "", fault=fault)
                cards.append(_Card([broken], broken=True))
    indices = _cuda_indices(cards)
    return [replace(gpu, cuda_index=indices.get(gpu.card)) for card in cards for gpu in card.gpus]


def _cuda_indices(cards: list[_Card]) -> dict[int, int]:
    # Beside a card in MIG mode, how CUDA counts depends on its version.
    if any(card.split for card in cards):
        return {}
    # NVML promises no order. It goes by address in practice, which has to do where an address is unknown.
    order = list(range(len(cards)))
    if all(card.address for card in cards):
        order.sort(key=lambda place: cards[place].address or ())
    # CUDA may or may not count a broken card.
    sure = next((index for index, place in enumerate(order) if cards[place].broken), len(order))
    return {place: index for index, place in enumerate(order[:sure])}


def _read_card(index: int, place: int) -> _Card:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    card_id = pynvml.nvmlDeviceGetUUID(card)
    mig_mode = ask(pynvml.nvmlDeviceGetMigMode, card)
    split = bool(mig_mode) and mig_mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    gpus, minor = [], ask(pynvml.nvmlDeviceGetMinorNumber, card)
    for part in _instances(card) if split else [card]:
        instance = ask(pynvml.nvmlDeviceGetGpuInstanceId, part) if split else None
        uuid = pynvml.nvmlDeviceGetUUID(part)
        gpu = Gpu(uuid, _device(part, split), place, card_id, part, card, instance=instance)
        compute = ask(pynvml.nvmlDeviceGetComputeInstanceId, part) if split else None
        gpus.append(replace(gpu, minor=index if minor is None else minor, compute_instance=compute))
    if not gpus:
        log.warning("a GPU is in MIG mode but has no instances, so it is not offered", gpu=card_id)
    pci = ask(pynvml.nvmlDeviceGetPciInfo, card)
    return _Card(gpus, (pci.domain, pci.bus, pci.device) if pci else None, split)


def _device(handle: Any, split: bool) -> Device:
    try:
        model = pynvml.nvmlDeviceGetName(handle)
    except UnicodeDecodeError:  # Driver 555 under WSL garbles the name of a card that works.
        model = "unknown"
    if split and " MIG" not in model:
        model += " MIG"
    try:
        return Device(model, pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError as error:
        if error.value not in _UNANSWERED:
            raise
        # A card that shares the machine's memory, such as GB10, has no size of its own.
        return Device(model, unified=error.value == pynvml.NVML_ERROR_NOT_SUPPORTED and not split)


def _instances(handle: Any) -> list[Any]:
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
    return instances


def ask(question: Any, *arguments: Any) -> Any:
    """NVML's answer, or None where a healthy device has none."""
    try:
        return question(*arguments)
    except pynvml.NVMLLibraryMismatchError:
        # What the process lists raise in place of "function not found".
        return None
    except pynvml.NVMLError as error:
        if error.value in _UNANSWERED:
            return None
        raise


def begin(work: Any, *arguments: Any) -> Future[Any]:
    """Not in a pool's thread, which the interpreter would wait for at exit if the driver hangs."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def _in_time(work: Any, *arguments: Any) -> Any:
    try:
        return begin(work, *arguments).result(_START_S)
    except TimeoutError:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT) from None

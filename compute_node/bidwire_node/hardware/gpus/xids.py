"""Listens for the errors that NVML tells only once: Xids, and uncorrectable ECC errors."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import pynvml

from bidwire_node.hardware.gpus.nvml import Gpu

# A program's own mistakes, such as a bad address. NVIDIA's device plugin for Kubernetes skips the same.
_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
# Notices that harm no running work: a row was remapped, errors were corrected, the advice on recovery
# changed. Polling finds those that call for a reset.
_NOTICE_XIDS = frozenset({63, 92, 121, 154})
_WANTED = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_WHOLE_CARD = 0xFFFFFFFF
_WAIT_S = 1


def listen(gpus: list[Gpu], heard: Callable[[int, str], None], stop: threading.Event) -> None:
    """Blocks until `stop`. `heard` gets the index of each device that a fatal error hits, and its name."""
    events, listening = None, False
    # Where there are no events, as under WSL, polling has to do.
    with contextlib.suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
    for card in {gpu.card: gpu.card_handle for gpu in gpus if events and gpu.card_handle}.values():
        with contextlib.suppress(pynvml.NVMLError):
            kinds = pynvml.nvmlDeviceGetSupportedEventTypes(card) & _WANTED
            pynvml.nvmlDeviceRegisterEvents(card, kinds, events)
            listening = True
    while listening and not stop.is_set():
        try:
            event = pynvml.nvmlEventSetWait(events, _WAIT_S * 1000)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                # It does not say which card is at fault, and polling will.
                stop.wait(_WAIT_S)
            continue
        if name := _fatal_error(event):
            for index, gpu in enumerate(gpus):
                if _hits(event, gpu):
                    heard(index, name)


def _fatal_error(event: Any) -> str | None:
    if event.eventType == pynvml.nvmlEventTypeDoubleBitEccError:
        return "an ECC error"
    return None if event.eventData in _APPLICATION_XIDS | _NOTICE_XIDS else f"Xid {event.eventData}"


def _hits(event: Any, gpu: Gpu) -> bool:
    # By its handle, since a card that is lost no longer tells its UUID.
    ours, its = (ctypes.cast(handle, ctypes.c_void_p).value for handle in (gpu.card_handle, event.device))
    return ours == its and (gpu.instance is None or event.gpuInstanceId in (_WHOLE_CARD, gpu.instance))

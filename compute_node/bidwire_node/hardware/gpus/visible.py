"""Narrows the detected GPUs to those that an inherited CUDA_VISIBLE_DEVICES names."""

import re
from collections.abc import Mapping

from bidwire_node.hardware.gpus.nvml import Gpu
from bidwire_shared.runtime.daemon_log import log

# The usual ways to say "no more devices", which are no mistake.
_ENDS = ("", "-1", "none", "void", "nodevfiles")
_INDEX = re.compile(r"[0-9]{1,9}")


def visible_gpus(gpus: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """As in CUDA, the list ends at the first entry that names no device. The order stays NVML's."""
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None or not gpus:
        return gpus
    entries = [entry.strip().lower() for entry in setting.split(",")]
    chosen: set[str] = set()
    for entry in entries:
        named = _named_by(entry, gpus)
        if not named and entry.startswith(("gpu-", "mig-")):
            # A broken card does not tell its UUID, and must not hide the cards listed after it.
            named = [gpu for gpu in gpus if gpu.fault and gpu.id not in chosen][:1]
        if not named:
            if entry not in _ENDS:
                log.warning(
                    "an entry of CUDA_VISIBLE_DEVICES names no single GPU, so it and those after it are"
                    " ignored: take the indices or UUIDs from nvidia-smi -L",
                    entry=entry,
                )
            break
        chosen.update(gpu.id for gpu in named)
    mixed = len({gpu.device for gpu in gpus if not gpu.fault}) > 1
    if mixed and any(map(_INDEX.fullmatch, entries)) and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        log.warning(
            "the indices in CUDA_VISIBLE_DEVICES are read in nvidia-smi's order, and CUDA may order"
            " unequal GPUs differently: use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return [gpu for gpu in gpus if gpu.id in chosen]


def _named_by(entry: str, gpus: list[Gpu]) -> list[Gpu]:
    """A card in MIG mode stands for all its instances."""
    if _INDEX.fullmatch(entry):
        return [gpu for gpu in gpus if gpu.card == int(entry)]
    if entry.startswith("gpu-"):
        named = [gpu for gpu in gpus if gpu.card_id.lower().startswith(entry)]
        return named if len({gpu.card for gpu in named}) == 1 else []
    if entry.startswith("mig-"):
        named = [gpu for gpu in gpus if gpu.id.lower().startswith(entry)]
        return named if len(named) == 1 else []
    return []

"""The names under which Kubernetes' device plugins and schedulers count GPUs, shares and GPU memory."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from bidwire.manifests.field import Field
from bidwire_shared.model.resources import MAX_GPUS, WHOLE_GPU, Device, Resources
from bidwire_shared.wire import MAX_AMOUNT

MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "alibabacloud.com/gpu-card-model",
    "cloud.google.com/gke-accelerator",
)
AMD = "amd.com/gpu"
MIB = 2**20

_COUNTS = frozenset(
    {AMD, "alpha.kubernetes.io/nvidia-gpu", "alibabacloud.com/gpu-count", "aliyun.com/gpu-count"}
    | {"nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/vgpu", "gpu-fraction-num-devices"}
    | {"volcano.sh/gpu-number", "volcano.sh/vgpu-number", "koordinator.sh/gpu.shared"}
)
# The bytes in one unit, for a number that has no unit of its own.
_MEMORY = {
    **dict.fromkeys(
        ("gpu-memory", "nvidia.com/gpumem", "volcano.sh/gpu-memory", "volcano.sh/vgpu-memory"), MIB
    ),
    "aliyun.com/gpu-mem": 1024 * MIB,
    "tencent.com/vcuda-memory": 256 * MIB,
    "alibabacloud.com/gpu-mem": 1,
    "koordinator.sh/gpu-memory": 1,
}
# The thousandths of a card in one unit.
_SHARES = {
    "gpu-fraction": 1000,
    "alibabacloud.com/gpu-milli": 1,
    **dict.fromkeys(("nvidia.com/gpumem-percentage", "volcano.sh/vgpu-memory-percentage"), 10),
    **dict.fromkeys(("koordinator.sh/gpu", "koordinator.sh/gpu-memory-ratio", "tencent.com/vcuda-core"), 10),
}
# Percent of a card's time. Alone, it comes with all of the card's memory.
_CORES = (
    "nvidia.com/gpucores",
    "volcano.sh/vgpu-cores",
    "aliyun.com/gpu-core.percentage",
    "koordinator.sh/gpu-core",
)
_MIG = re.compile(r"nvidia\.com/mig-(?:[0-9]c\.)?[0-9]g\.([0-9]{1,3})gb(?:[.+-][a-z.]+)?")


class Amount(NamedTuple):
    key: str
    number: Decimal
    field: Field


def is_gpu_amount(key: str) -> bool:
    return key in _COUNTS or key in _MEMORY or key in _SHARES or key in _CORES or bool(_MIG.fullmatch(key))


def noted_amounts(notes: Field) -> list[Amount]:
    return [
        Amount(key, value.quantity(MAX_AMOUNT), value) for key, value in notes.items() if is_gpu_amount(key)
    ]


def with_gpus(need: Resources, amounts: list[Amount]) -> Resources:
    """Bidwire shares one card only, so a part of each of several becomes those cards whole."""
    count = share = cores = Decimal(0)
    slices = memory = 0
    for key, number, field in amounts:
        if key in _MEMORY:
            has_unit = field.text().strip().endswith(("i", "M", "G"))
            memory = max(memory, math.ceil(number * (1 if has_unit else _MEMORY[key])))
        elif key in _SHARES:
            share = max(share, number * _SHARES[key])
            if share > WHOLE_GPU and (share % WHOLE_GPU or _SHARES[key] != 10):
                raise field.error("this is more than one whole GPU: lower it, or ask for a number of GPUs")
        elif key in _CORES:
            cores = max(cores, min(number * 10, Decimal(WHOLE_GPU)))
        elif found := _MIG.fullmatch(key):
            slices += math.ceil(number)
            memory = max(memory, int(found[1]) * 10**9 if number else 0)
        else:
            count = max(count, number)
        if count > 1 and count % 1:
            raise field.error("a pod takes a share of one GPU, or a whole number of GPUs")
        if max(count + slices, share / WHOLE_GPU) > MAX_GPUS or memory > MAX_AMOUNT:
            raise field.error(f"this is above the limit of {MAX_GPUS} GPUs, or of their memory")
    count += slices
    if count <= 1 and (share or memory):
        milli = max(share, cores)
    else:
        milli = max((count or bool(cores)) * Decimal(WHOLE_GPU), share)
    return replace(need, gpu_milli=math.ceil(milli), gpu_memory_bytes=memory)


def devices_of(room: Field, labels: Field, model: str) -> tuple[Device, ...]:
    """A Node's cards. Its resources give the memory of all of them, and NVIDIA's label that of one."""
    count = max((value.count(MAX_GPUS) for key, value in room.items() if key in _COUNTS), default=0)
    total = with_gpus(Resources(), [item for item in noted_amounts(room) if item.key in _MEMORY])
    each = labels["nvidia.com/gpu.memory"].count(MAX_AMOUNT // MIB) * MIB
    return (Device(model, total.gpu_memory_bytes // max(count, 1) or each),) * count

"""The variables that tell a task which GPUs it has, and how much of them."""

import os
from collections.abc import Mapping

from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import WHOLE_GPU, Device, Shares

_PCI_ORDER = "PCI_BUS_ID"
# The CUDA context and the libraries' kernels count against a share, but not against a framework's fraction.
_CONTEXT_BYTES = 2**30
# WSL has one device file for all cards, so a container there sees them all.
WSL_DEVICE = "/dev/dxg"


def gpu_variables(
    info: NodeInfo, shares: Shares, env: Mapping[str, str], *, container: bool = False
) -> dict[str, str]:
    """To be laid over `env`, the job's own. `container` says that the task can open only its own GPUs."""
    ids = ",".join([info.gpu_ids[device] for device, _ in shares])
    # Also without GPUs: unset, it would show CUDA all of them.
    variables = {"CUDA_VISIBLE_DEVICES": ids, "BIDWIRE_GPU_IDS": ids}
    if not shares:
        return variables
    order = variables["CUDA_DEVICE_ORDER"] = env.get("CUDA_DEVICE_ORDER", _PCI_ORDER)
    # DeepSpeed and vLLM take each entry for a number, so a UUID stays only where no number is sure.
    if container and not os.path.exists(WSL_DEVICE) and (len(shares) == 1 or "MIG-" not in ids):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(shares))))
    elif order == _PCI_ORDER and all(device in info.cuda_indices for device, _ in shares):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(str(info.cuda_indices[device]) for device, _ in shares)
    device, milli = shares[0]
    if milli < WHOLE_GPU:
        variables |= _for_frameworks(f"{_fraction(info.hardware.gpus[device], milli):.4f}", env)
    return variables


def _fraction(device: Device, milli: int) -> float:
    """Of all the memory that CUDA sees, what a framework may allocate and still be within its share."""
    if not device.memory_bytes:
        return milli / WHOLE_GPU
    share = device.memory_bytes * milli / WHOLE_GPU
    # A node may offer less than the machine has, and a unified card sees all of it.
    seen = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if device.unified else 0
    return (share - min(_CONTEXT_BYTES, share / 2)) / max(seen, device.memory_bytes)


def _for_frameworks(fraction: str, env: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    # Each with its other name, which the job may have set instead.
    for name, other, value in (
        # vLLM reads no variable, so its command line has to pass this one on.
        ("BIDWIRE_GPU_FRACTION", "", fraction),
        # Every JAX knows this name, and refuses to start if both are set.
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", fraction),
        # PyTorch before 2.10 ignores this name. Under the other one, it would refuse the option.
        ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", f"per_process_memory_fraction:{fraction}"),
        # TensorFlow takes no fraction, but with this it does not begin by taking the whole card.
        ("TF_FORCE_GPU_ALLOW_GROWTH", "", "true"),
    ):
        if name not in env and other not in env:
            variables[name] = value
    return variables

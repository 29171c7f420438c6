"""A node that already has a task's environment or checkpoint bids lower.

A node lists what it has as keys in its `NodeInfo`. The requester's estimate uses the same code.
"""

import hashlib
from collections.abc import Sequence

from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.wire import encode

# For each thing held, against 1,000 for a whole GPU left unusable.
GPU_DISCOUNT = 250.0
# Prices on nodes without GPUs lie between 0 and 1. On others, such a task pays for the GPUs it starves.
_CPU_DISCOUNT = 1.0
# It must not undo a placement that the job chose, nor gather a service on one node.
_TIE_BREAK = 1e-5


def environment_key(owner: str, spec: JobSpec) -> str:
    """For a job with requirements. A secret's value is no part of it, so a new token costs no build."""
    assert spec.requirements
    values = [spec.env.get(name) for name in spec.requirements.variables if name not in spec.secrets]
    return _key("environment", owner, spec.requirements.sha256, values)


def checkpoint_key(job: str, index: int, number: int) -> str:
    """For the checkpoint as this attempt left it."""
    return _key("checkpoint", job, index, number)


def _key(kind: str, *parts: object) -> str:
    return f"{kind}:{hashlib.sha256(encode(parts)).hexdigest()[:24]}"


def held(info: NodeInfo, wanted: Sequence[str]) -> list[str]:
    return [key for key in wanted if key in info.holds]


def discount(spec: JobSpec) -> float:
    """By how much each thing that a node holds lowers its price for a task."""
    if spec.placement != "auto" or spec.keeps_running:
        return _TIE_BREAK
    return GPU_DISCOUNT if spec.resources.gpu_count else _CPU_DISCOUNT


def describe_held(info: NodeInfo, wanted: Sequence[str]) -> str | None:
    """For the bid stream."""
    kinds = [key.partition(":")[0] for key in held(info, wanted)]
    return f"has its {' and its '.join(kinds)}" if kinds else None

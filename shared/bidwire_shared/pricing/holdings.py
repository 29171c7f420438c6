"""A node that already has a task's environment or checkpoint bids lower.

A node lists what it has as keys in its `NodeInfo`. The requester's estimate uses the same code.
"""

import hashlib
from collections.abc import Sequence

from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Room
from bidwire_shared.pricing.pricer import Pricer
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


def saving(spec: JobSpec, pricer: Pricer, wanted: Sequence[str], info: NodeInfo, room: Room) -> float:
    """By how much the things that a node holds lower its price for a task."""
    if not (count := len(held(info, wanted))):
        return 0.0
    if spec.placement != "auto" or spec.keeps_running:
        return count * _TIE_BREAK
    if not spec.resources.gpu_count:
        return count * _CPU_DISCOUNT
    # A sure gain beats a large task that may never come. One that is in the mix still counts.
    return count * GPU_DISCOUNT + pricer.kept_whole(room)


def describe_held(info: NodeInfo, wanted: Sequence[str]) -> str | None:
    """For the bid stream."""
    kinds = [key.partition(":")[0] for key in held(info, wanted)]
    return f"has its {' and its '.join(kinds)}" if kinds else None

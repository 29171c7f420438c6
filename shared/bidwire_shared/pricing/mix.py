"""The mix: which shapes of task are likely to come, learned from recent submissions."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Annotated, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from bidwire_shared.model.resources import (
    MAX_GPUS,
    WHOLE_GPU,
    Device,
    Hardware,
    Resources,
    Room,
    share_of,
    whole_room,
)
from bidwire_shared.pricing.quote import device_choices, gpu_part
from bidwire_shared.wire import Amount, Wire, encode

MAX_SHAPES = 256
MAX_DEVICE_KINDS = 32
MAX_SHARE_SIZES = 32
MAX_SAMPLE = 128
# Model lists can be long, and the mix travels in one message with other items.
MAX_SHAPE_BYTES = 100_000

WINDOW = 4096
SMALL_MIX = 12
QUIET_S = 60.0
# Weights that moved less than this in all are not worth emptying every price cache.
LEAST_CHANGE = 0.02
# After so many jobs, those seen count for as much as those that might yet come.
HALF_KNOWN = 30

_Key = TypeVar("_Key")

Fraction = Annotated[float, Meta(ge=0, le=1)]
Share = Annotated[int, Meta(ge=1, le=WHOLE_GPU)]


class TaskSize(Wire, array_like=True):
    """`reach` is the part of the cluster's GPUs that is in nodes which could take the shape if empty."""

    need: Resources
    weight: Fraction
    reach: Fraction = 1.0


class Tariff(Wire, array_like=True):
    """The part of one such device that each common share really uses up, given what fits beside it.

    `reach` is the part of the cluster's GPUs that are such devices.
    """

    device: Device
    costs: Annotated[tuple[tuple[Share, Fraction], ...], Meta(max_length=MAX_SHARE_SIZES)] = ()
    reach: Fraction = 1.0


class Mix(Wire, cache_hash=True):
    """Shapes, heaviest first, whose weights sum to 1, and what pricing has to know of the whole cluster.

    `unseen` falls from 1 toward 0 with the number of jobs that the shapes were learned from.
    """

    version: Amount = 0
    shapes: Annotated[tuple[TaskSize, ...], Meta(max_length=MAX_SHAPES)] = ()
    tariffs: Annotated[tuple[Tariff, ...], Meta(max_length=MAX_DEVICE_KINDS)] = ()
    gpu_count: Amount = 0
    largest_cpu_milli: Amount = 0
    largest_gpu_count: Annotated[int, Meta(ge=0, le=MAX_GPUS)] = 0
    largest_gpu_node_cpu_milli: Amount = 0
    unseen: Fraction = 0.0


def mix_of(demand: Mapping[Resources, float], supply: Mapping[Hardware, int]) -> Mix:
    """The mix of tasks with these weights, for a cluster with so many nodes of each hardware."""
    weights = _heaviest(demand)
    present = {hardware: count for hardware, count in supply.items() if count > 0}
    devices: Counter[Device] = Counter()
    for hardware, count in present.items():
        for device in hardware.gpus:
            devices[device] += count
    sample = _gpu_nodes(present)
    return Mix(
        shapes=tuple(TaskSize(need, weight, _reach(need, sample)) for need, weight in weights.items()),
        tariffs=tuple(
            Tariff(device, _costs(device, weights), count / devices.total())
            for device, count in devices.most_common(MAX_DEVICE_KINDS)
        ),
        gpu_count=devices.total(),
        largest_cpu_milli=max((hardware.cpu_milli for hardware in present), default=0),
        largest_gpu_count=max((len(hardware.gpus) for hardware in present), default=0),
        largest_gpu_node_cpu_milli=max((each.cpu_milli for each in present if each.gpus), default=0),
    )


def _gpu_nodes(supply: Mapping[Hardware, int]) -> list[tuple[Hardware, Room, int]]:
    """Each hardware and its GPUs in all. Where there are very many, one stands for those like it."""
    kinds = sorted(
        (hardware for hardware in supply if hardware.gpus),
        key=lambda hardware: (hardware.gpus[0].model, len(hardware.gpus), hardware.cpu_milli),
    )
    step = len(kinds) // MAX_SAMPLE + 1
    runs = (kinds[start : start + step] for start in range(0, len(kinds), step))
    return [(run[-1], whole_room(run[-1]), sum(len(h.gpus) * supply[h] for h in run)) for run in runs]


def _reach(need: Resources, nodes: list[tuple[Hardware, Room, int]]) -> float:
    if not nodes or not need.gpu_count:
        return 1.0
    part = gpu_part(need)
    reached = sum(
        gpus
        for hardware, room, gpus in nodes
        if room.covers(need) and device_choices(hardware, room.gpu_milli, part)
    )
    return reached / sum(gpus for _, _, gpus in nodes)


def _costs(device: Device, weights: Mapping[Resources, float]) -> tuple[tuple[int, float], ...]:
    # Model lists are left out: one tariff for all cards of a size is learned from far more jobs.
    sized = ((share_of(device, gpu_part(need, models=False)), weight) for need, weight in weights.items())
    demand = _summed((share, weight) for share, weight in sized if share and share < WHOLE_GPU)
    if not demand:
        return ()
    from bidwire_shared.pricing.share_costs import share_costs

    return share_costs(tuple(_descending(demand)[:MAX_SHARE_SIZES]))


def _heaviest(demand: Mapping[Resources, float]) -> dict[Resources, float]:
    kept: dict[Resources, float] = {}
    size = 0
    for need, weight in _descending(_merged(demand))[:MAX_SHAPES]:
        size += len(encode(need))
        if size <= MAX_SHAPE_BYTES:
            kept[need] = weight
    total = sum(kept.values())
    return {need: weight / total for need, weight in kept.items()}


def _merged(demand: Mapping[Resources, float]) -> dict[Resources, float]:
    """Round CPU, memory and disk ever more coarsely until the shapes fit, so that the rare ones count too."""
    merged = _summed(demand.items())
    for bits in (5, 3, 2, 1):
        if len(merged) <= MAX_SHAPES:
            break
        merged = _summed((_rounded(need, bits), weight) for need, weight in demand.items())
    return merged


def _rounded(need: Resources, bits: int) -> Resources:
    def nearest(amount: int) -> int:
        step = 1 << max(amount.bit_length() - bits, 0)
        return (amount + step // 2) // step * step

    return replace(
        need,
        cpu_milli=nearest(need.cpu_milli),
        memory_bytes=nearest(need.memory_bytes),
        disk_bytes=nearest(need.disk_bytes),
    )


def _summed(weights: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    total: dict[_Key, float] = {}
    for key, weight in weights:
        total[key] = total.get(key, 0) + weight
    return total


def _descending(weights: Mapping[_Key, float]) -> list[tuple[_Key, float]]:
    return sorted(weights.items(), key=lambda item: -item[1])


class MixLearner:
    """Keeps the latest submissions, and says when they have changed enough for a new mix."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Resources, float]] = deque(maxlen=WINDOW)
        self._mix = Mix()
        self._supply: dict[Hardware, int] = {}
        self._early: set[Resources] = set()
        self._urgent = False
        self._unused = 0
        self._renewed_at = -math.inf

    def observe(self, need: Resources, count: int) -> None:
        # A large array counts for more than one task, but not for so much that it hides all other jobs.
        self._recent.append((need, 1 + math.log2(max(count, 1))))
        self._unused += 1
        if len(self._early) < SMALL_MIX and need not in self._early:
            self._early.add(need)
            self._urgent = True

    def due(self, now: float) -> bool:
        """Whether `renew` is worth calling. The more is known, the more it takes to change the mix."""
        if not self._unused:
            return False
        part = 8 if now - self._renewed_at >= QUIET_S else 4
        return self._urgent or self._unused * part >= len(self._recent)

    def renew(self, supply: Mapping[Hardware, int], now: float) -> Mix | None:
        """The next mix, or None if none is due or it would say nothing new."""
        if not self.due(now):
            return None
        self._unused, self._urgent, self._renewed_at = 0, False, now
        weights = _heaviest(_summed(self._recent))
        self._early = set(weights)
        unseen = HALF_KNOWN / (HALF_KNOWN + len(self._recent))
        if supply == self._supply and self._mix.unseen - unseen < LEAST_CHANGE and _alike(weights, self._mix):
            return None
        self._supply = dict(supply)
        self._mix = replace(mix_of(weights, supply), version=self._mix.version + 1, unseen=unseen)
        return self._mix


def _alike(weights: Mapping[Resources, float], mix: Mix) -> bool:
    known = {shape.need: shape.weight for shape in mix.shapes}
    return all(need in known for need in weights) and (
        sum(abs(weight - weights.get(need, 0)) for need, weight in known.items()) < LEAST_CHANGE
    )

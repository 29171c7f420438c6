"""The usual packing rules, which know nothing of the tasks to come. Each takes the tightest devices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from bidwire_shared.model.resources import WHOLE_GPU, Resources, Room, Shares
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.quote import Quote, State, each_choice, free_gpu

Vector = tuple[float, float]


class Rule(ABC):
    def __init__(self, mix: Mix) -> None:
        self._cpu = max(mix.largest_cpu_milli, 1)
        self._gpu = max(mix.largest_gpu_count, 1) * WHOLE_GPU

    @abstractmethod
    def price(self, room: Room, need: Resources, shares: Shares) -> float:
        """The price of a task that fits."""

    def quotes(self, need: Resources, states: Sequence[State]) -> list[Quote | None]:
        return [
            Quote(round(self.price(room, need, choices[0]), 9), choices[0]) if choices else None
            for _, room, choices in each_choice(need, states)
        ]

    def scaled(self, room: Room, need: Resources, shares: Shares) -> tuple[Vector, Vector]:
        """Free and wanted CPU and GPU, each over the largest node's."""
        wanted_gpu = shares[0][1] * len(shares) if shares else 0
        return (
            (room.cpu_milli / self._cpu, free_gpu(room) / self._gpu),
            (need.cpu_milli / self._cpu, wanted_gpu / self._gpu),
        )


class BestFit(Rule):
    def price(self, room: Room, need: Resources, shares: Shares) -> float:
        free, wanted = self.scaled(room, need, shares)
        return sum(free) - sum(wanted)


class DotProduct(Rule):
    def price(self, room: Room, need: Resources, shares: Shares) -> float:
        return _dot(*self.scaled(room, need, shares))


class Cosine(Rule):
    def price(self, room: Room, need: Resources, shares: Shares) -> float:
        free, wanted = self.scaled(room, need, shares)
        lengths = math.hypot(*free) * math.hypot(*wanted)
        return 1 - _dot(free, wanted) / lengths if lengths else 1


class GpuPacking(Rule):
    """A shared GPU first, then a free GPU on a used node, then an unused node; of each, the fullest."""

    def price(self, room: Room, need: Resources, shares: Shares) -> float:
        if not shares:
            return 0
        if (gap := room.gpu_milli[shares[0][0]]) < WHOLE_GPU:
            return gap / WHOLE_GPU
        whole = room.gpu_milli.count(WHOLE_GPU)
        return (1 if whole < len(room.gpu_milli) else 2) + whole / (whole + 1)


class Unpriced(Rule):
    """Every node costs the same, so the chain's random rank decides."""

    def price(self, room: Room, need: Resources, shares: Shares) -> float:
        return 0


def _dot(first: Vector, second: Vector) -> float:
    return first[0] * second[0] + first[1] * second[1]

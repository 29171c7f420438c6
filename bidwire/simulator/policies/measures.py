"""Two other measures of a node's waste, skyline and lookahead, and the policies that price their rise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Resources, Room, Shares
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.quote import Quote, State, device_choices, each_choice, gpu_part

Gpus = tuple[int, ...]


class Measure(ABC):
    def __init__(self) -> None:
        self._known = lru_cache(maxsize=1 << 16)(self.waste)

    @abstractmethod
    def waste(self, hardware: Hardware, cpu_milli: int, gpus: Gpus) -> float:
        """The thousandths of a GPU that are lost on a node with so much free."""

    def quotes(self, need: Resources, states: Sequence[State]) -> list[Quote | None]:
        return [
            self._quote(need, hardware, room, choices) if choices else None
            for hardware, room, choices in each_choice(need, states)
        ]

    def _quote(self, need: Resources, hardware: Hardware, room: Room, choices: tuple[Shares, ...]) -> Quote:
        cpu = room.cpu_milli - need.cpu_milli
        after = [self._known(hardware, cpu, _left(hardware, room.gpu_milli, shares)) for shares in choices]
        rise = min(after) - self._known(hardware, room.cpu_milli, _left(hardware, room.gpu_milli, ()))
        return Quote(round(rise, 3), choices[after.index(min(after))])


@lru_cache(maxsize=1 << 16)
def _left(hardware: Hardware, gpus: Gpus, shares: Shares) -> Gpus:
    """What is free after these shares. Where all devices are alike it is sorted, so equal states meet."""
    taken = dict(shares)
    left = [max(free - taken.get(index, 0), 0) for index, free in enumerate(gpus)]
    return tuple(sorted(left) if len(set(hardware.gpus)) == 1 else left)


class Skyline(Measure):
    """All free GPU is waste, unless the node can take a shape that no other undercuts in CPU and GPU."""

    def __init__(self, mix: Mix) -> None:
        super().__init__()
        sizes = {
            s.need: (s.need.cpu_milli, s.need.gpu_milli or s.need.gpu_count * WHOLE_GPU) for s in mix.shapes
        }
        skyline: list[tuple[int, int]] = []
        for cpu, gpu in sorted(set(sizes.values())):
            if not skyline or gpu < skyline[-1][1]:
                skyline.append((cpu, gpu))
        self._smallest = [(need.cpu_milli, gpu_part(need)) for need, size in sizes.items() if size in skyline]

    def waste(self, hardware: Hardware, cpu_milli: int, gpus: Gpus) -> float:
        takes = any(cpu <= cpu_milli and device_choices(hardware, gpus, part) for cpu, part in self._smallest)
        return 0 if takes else sum(gpus)


class Lookahead(Measure):
    """The GPU expected to be left when shapes arrive, each onto the fullest GPUs, until one does not fit.

    A branch is cut once its chance times the free GPU is below a thousandth. For that, the chance is kept
    in whole halvings and is part of the memo's key, so a value never depends on what was asked before.
    """

    def __init__(self, mix: Mix) -> None:
        super().__init__()
        self._arrivals: dict[Resources, list[tuple[int, float, float]]] = {}
        for shape in mix.shapes:
            if shape.weight:
                # The floor bounds the depth when one shape is nearly the whole mix.
                halvings = max(round(-math.log2(shape.weight)), 1 / 8)
                arrival = (shape.need.cpu_milli, shape.weight, halvings)
                self._arrivals.setdefault(gpu_part(shape.need), []).append(arrival)
        self._expected = lru_cache(maxsize=1 << 19)(self._expand)
        self._steps = lru_cache(maxsize=1 << 14)(self._steps_from)

    def waste(self, hardware: Hardware, cpu_milli: int, gpus: Gpus) -> float:
        return self._expected(hardware, cpu_milli, gpus, 0)

    def _steps_from(
        self, hardware: Hardware, gpus: Gpus
    ) -> tuple[float, list[tuple[int, float, float, Gpus, float]]]:
        """The weight of the shapes that find no GPUs, and each other shape with what it leaves."""
        blocked = 0.0
        steps = []
        for part, arrivals in self._arrivals.items():
            if choices := device_choices(hardware, gpus, part):
                left = _left(hardware, gpus, choices[0])
                deepest = math.log2(sum(left)) if any(left) else -1
                steps += [
                    (cpu, weight, halvings, left, deepest - halvings) for cpu, weight, halvings in arrivals
                ]
            else:
                blocked += sum(weight for _, weight, _ in arrivals)
        return blocked, steps

    def _expand(self, hardware: Hardware, cpu_milli: int, gpus: Gpus, depth: float) -> float:
        blocked, steps = self._steps(hardware, gpus)
        later = 0.0
        for cpu, weight, halvings, left, deepest in steps:
            if cpu > cpu_milli:
                blocked += weight
            elif depth <= deepest:
                later += weight * self._expected(hardware, cpu_milli - cpu, left, depth + halvings)
        return later + blocked * sum(gpus)

"""Fragmentation gradient descent, as in Weng et al., "Beware of Fragmentation" (USENIX ATC 2023)."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from bidwire_shared.model.resources import Device, Resources
from bidwire_shared.pricing.batch import BatchPolicy, Floats, Moves, Nodes
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.prospects import Prospects
from bidwire_shared.pricing.quote import Quote, State

COVERED = 0.95


def typical_demand(needs: Iterable[Resources]) -> dict[Resources, float]:
    """The paper's mix: with memory and disk ignored, the commonest shapes that cover 95% of a trace."""
    counts = Counter(replace(need, memory_bytes=0, disk_bytes=0) for need in needs)
    missing = COVERED * counts.total()
    typical: dict[Resources, float] = {}
    for need, count in counts.most_common():
        if missing <= 0:
            break
        typical[need] = count
        missing -= count
    return typical


class Fgd(BatchPolicy):
    def __init__(self, mix: Mix) -> None:
        super().__init__()
        shapes = [shape for shape in mix.shapes if shape.need.gpu_count]
        self._prospects = Prospects([replace(shape.need, memory_bytes=0, disk_bytes=0) for shape in shapes])
        self._weights = np.array([shape.weight for shape in shapes])

    def meet(self, device: Device) -> None:
        self._prospects.meet(device)

    def values(self, nodes: Nodes) -> Floats:
        """Minus the fragmentation."""
        _, usable = self._prospects.of(nodes)
        values: Floats = (usable * self._weights).sum(axis=1) - nodes.free.sum(axis=1)
        return values

    def prices(self, moves: Moves) -> Floats:
        return moves.loss

    def quotes(self, need: Resources, states: Sequence[State]) -> list[Quote | None]:
        """The paper's score, from 0 to 99. Its coarse steps make ties, which pack the first nodes."""
        return [
            quote and Quote(-(100 // (1 + math.exp(quote.price / 1000))), quote.shares)
            for quote in super().quotes(need, states)
        ]

"""What each share of a GPU really costs: the dual prices of the best packing of the mix onto devices.

If nothing fits beside a share of 0.81, it costs a whole GPU, and a 0.15 that only ever fills such gaps is
free. This is the cutting-stock linear program, solved by a simplex that makes its columns as it goes.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from bidwire_shared.model.resources import WHOLE_GPU

# Prices are scaled to be feasible at the end, so stopping early only makes them a little low.
_MAX_PIVOTS = 300
_TINY = 1e-9


def best_fillings(costs: Iterable[tuple[int, float]]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """For each free amount from 0 to a whole GPU: the most that fits in it, and one share of that, or 0."""
    worth = np.zeros(WHOLE_GPU + 1)
    last = np.zeros(WHOLE_GPU + 1, dtype=np.int64)
    for share, cost in sorted(costs):
        if cost <= worth[share] + _TINY:
            continue
        copies = 1
        while (size := share * copies) <= WHOLE_GPU:
            with_these = worth[:-size] + cost * copies
            better = with_these > worth[size:] + _TINY
            np.copyto(worth[size:], with_these, where=better)
            np.copyto(last[size:], share, where=better)
            copies *= 2
    return worth, last


@lru_cache(maxsize=64)
def share_costs(demand: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    """From each share's frequency to its cost in GPUs. No set of shares that fits one GPU costs above 1."""
    shares = [share for share, _ in demand]
    # Start with each share on devices of its own. A column's `devices` is 1 for a pattern, 0 for a surplus.
    inverse = np.diag([1 / (WHOLE_GPU // share) for share in shares])
    amounts = inverse @ np.array([weight for _, weight in demand])
    devices = np.ones(len(shares))
    for _ in range(_MAX_PIVOTS):
        column = _entering_column(shares, devices @ inverse)
        if column is None:
            break
        direction = inverse @ column
        leaving = np.where(direction > _TINY, amounts / np.maximum(direction, _TINY), np.inf).argmin()
        row, amount = inverse[leaving] / direction[leaving], amounts[leaving] / direction[leaving]
        inverse -= np.outer(direction, row)
        amounts -= direction * amount
        inverse[leaving], amounts[leaving], devices[leaving] = row, amount, column.sum() > 0
    costs = np.maximum(devices @ inverse, 0).tolist()
    dearest = max(float(best_fillings(zip(shares, costs, strict=True))[0][-1]), 1)
    return tuple((share, round(cost / dearest, 6)) for share, cost in zip(shares, costs, strict=True))


def _entering_column(shares: list[int], costs: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """A surplus or a pattern that would save devices, or None if the packing is the best."""
    column = np.zeros(len(shares))
    if costs.min() < -_TINY:
        column[costs.argmin()] = -1
        return column
    worth, last = best_fillings(zip(shares, costs.tolist(), strict=True))
    if worth[-1] < 1 + 1e-6:
        return None
    free = WHOLE_GPU
    while share := int(last[free]):
        column[shares.index(share)] += 1
        free -= share
    return column

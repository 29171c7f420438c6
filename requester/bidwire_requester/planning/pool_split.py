"""How many of a job's tasks each pool should have. Pure arithmetic, whose cost does not follow the count."""

from collections.abc import Mapping
from fractions import Fraction
from hashlib import blake2b
from typing import NamedTuple

_TOTAL_WEIGHT = 1000


class PoolTerms(NamedTuple):
    """`current` is how many tasks the pool has now, and `capacity` how many it could hold, those included."""

    weight: int
    min: int = 0
    max: int | None = None
    current: int = 0
    capacity: int | None = None


def capacity_weights(
    capacity: Mapping[str, int], free: Mapping[str, int], headroom: float = 1.4
) -> dict[str, int]:
    """Weights that sum to 1000 and follow free capacity, up to `headroom` times a pool's share of it all."""
    limits = _shares(capacity, _TOTAL_WEIGHT * Fraction(str(headroom)))
    wanted = _shares({pool: free.get(pool, 0) for pool in capacity})
    cut = {pool: min(wanted[pool], limits[pool]) for pool in capacity}
    weights = _shares(cut)
    # One each, since with many pools the rounding can be more than the largest has.
    error = _TOTAL_WEIGHT - sum(weights.values())
    for pool in sorted(cut, key=lambda pool: (-cut[pool], pool))[: abs(error)]:
        weights[pool] += 1 if error > 0 else -1
    return weights


def _shares(amounts: Mapping[str, int], whole: Fraction | int = _TOTAL_WEIGHT) -> dict[str, int]:
    """Each pool's part of `whole`, with halves rounded up. A zero total gives equal parts."""
    parts = {pool: max(amount, 0) for pool, amount in amounts.items()}
    if not any(parts.values()):
        parts = dict.fromkeys(parts, 1)
    total = sum(parts.values())
    return {pool: (2 * whole * part + total) // (2 * total) for pool, part in parts.items()}


def split(job: str, count: int, pools: Mapping[str, PoolTerms]) -> dict[str, int]:
    """Each pool's number of tasks. They sum to less than `count` only if the pools cannot hold so many.

    Running tasks stay where they are: only growth and shrinking move the split towards the weights.
    """
    ideal = _hand_out(job, count, pools)
    kept = {pool: _within(terms, terms.current) for pool, terms in pools.items()}
    growth = sum(ideal.values()) - sum(kept.values())
    sign = 1 if growth > 0 else -1
    movers = {
        pool: PoolTerms(weight=gap, min=max(pools[pool].min - kept[pool], 0), max=gap)
        for pool in pools
        if (gap := sign * (ideal[pool] - kept[pool])) > 0
    }
    moved = _hand_out(job, abs(growth), movers)
    return {pool: kept[pool] + sign * moved.get(pool, 0) for pool in pools}


def _within(terms: PoolTerms, tasks: int) -> int:
    return min(limit for limit in (tasks, terms.max, terms.capacity) if limit is not None)


def _hand_out(job: str, count: int, pools: Mapping[str, PoolTerms]) -> dict[str, int]:
    """The minimums, then rounds by weight. Each round but the last fills a pool, so there are few."""
    order = sorted(pools, key=lambda pool: (-pools[pool].weight, blake2b(f"{job}/{pool}".encode()).digest()))
    given = {}
    left = count
    for pool in order:
        given[pool] = _within(pools[pool], min(pools[pool].min, left))
        left -= given[pool]
    while left and (order := [pool for pool in order if _within(pools[pool], given[pool] + 1) > given[pool]]):
        # Pools without weight share only what no other can hold.
        weights = {pool: pools[pool].weight for pool in order if pools[pool].weight} or dict.fromkeys(
            order, 1
        )
        at_start, total = left, sum(weights.values())
        for pool, weight in weights.items():
            part = min(-(-at_start * weight // total), left)
            taken = _within(pools[pool], given[pool] + part) - given[pool]
            given[pool] += taken
            left -= taken
    return given

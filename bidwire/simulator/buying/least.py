"""Finds the least count that works, although one that works says nothing sure about the next."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class Least(NamedTuple):
    """No count from `checked_from` up to `added` works. The former is 0 if the answer is certain."""

    added: int
    checked_from: int


def least(works: Callable[[int], bool], low: int, high: int, step: int, checks: int) -> Least:
    """None below `low` works, and `high` does. It tries no count twice.

    Growing steps and bisection find a count that works while the one below does not. The counts below it
    are then tried in turn, until `checks` in a row have failed.
    """
    works = cache(works)
    fails, best = low - 1, low
    while best < high and not works(best):
        fails, best, step = best, min(best + step, high), step * 2
    while best - fails > 1:
        middle = (fails + best) // 2
        fails, best = (fails, middle) if works(middle) else (middle, best)
    count = best
    while count > low and best - count < checks:
        if works(count := count - 1):
            best = count
    return Least(best, count if count > low else 0)

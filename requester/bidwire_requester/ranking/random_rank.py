"""The random rank, which parts nodes that are otherwise equal."""

import random

from bidwire_requester.ranking.ranker import RankerResult

MAX_LUCK = 4


def draw_tiebreak(rng: random.Random) -> int:
    """The caller draws, so that the chain stays a pure function whose results can be cached."""
    return rng.randrange(MAX_LUCK + 1)


def rank_random(tiebreak: int) -> RankerResult:
    return RankerResult(tiebreak, "drawn at random, to break ties")

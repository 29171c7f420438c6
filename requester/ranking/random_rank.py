"""The random rank, which parts nodes that are otherwise equal."""

import random

from requester.ranking.ranker import Verdict

MAX_LUCK = 4


def draw_luck(rng: random.Random) -> int:
    """The caller draws, so that the chain stays a pure function whose results can be cached."""
    return rng.randrange(MAX_LUCK + 1)


def rank_random(luck: int) -> Verdict:
    return Verdict(luck, "drawn at random, to break ties")

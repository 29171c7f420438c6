"""What every ranker is given, and what it answers."""

import msgspec

from bidwire_shared.model.node_info import Features
from bidwire_shared.model.resources import Resources

EXCLUDED = -1
NEUTRAL = 0
SUITED = 10


class Demand(msgspec.Struct, frozen=True, cache_hash=True):
    """All that the rankers know of a job. Equal demands rank every node alike. No `pools` means any.

    An `untrusted` job would use the node's files. Its `owner` is there only if a node trusts that name,
    so that all other clients share their cached ranks and prices.
    """

    resources: Resources = Resources()
    select: str = ""
    min_version: str = ""
    features: Features = Features()
    cluster_sets_version: bool = False
    pools: tuple[str, ...] = ()
    untrusted: bool = False
    owner: str = ""


class History(msgspec.Struct, frozen=True):
    """What one task has done on one node. `refused` is the node's reason for a lasting refusal."""

    failures: int = 0
    running: bool = False
    refused: str | None = None
    rejected: bool = False
    voted: bool = False


class RankerResult(msgspec.Struct, frozen=True):
    """A reason never names the node, so that equal reasons group. `advice` would lift an exclusion."""

    rank: int
    reason: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.reason} ({self.advice})" if self.advice else self.reason

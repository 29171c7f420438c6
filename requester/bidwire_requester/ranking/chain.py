"""Runs every ranker on a node and adds up their verdicts."""

import random
from collections.abc import Callable
from functools import partial

import msgspec

from bidwire_requester.ranking.confinement import rank_confinement
from bidwire_requester.ranking.features import rank_feature
from bidwire_requester.ranking.labels import rank_labels
from bidwire_requester.ranking.max_usage import rank_max_usage
from bidwire_requester.ranking.min_version import rank_min_version
from bidwire_requester.ranking.previous_executions import rank_previous_executions
from bidwire_requester.ranking.ranker import EXCLUDED, Demand, History, RankerResult
from bidwire_requester.ranking.volumes import rank_volumes
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import parse_version
from bidwire_shared.model.node_info import Features, NodeInfo
from bidwire_shared.wire import clip

RANKERS: dict[str, Callable[[Demand, NodeInfo, History], RankerResult]] = {
    "labels": rank_labels,
    "max_usage": rank_max_usage,
    "volumes": rank_volumes,
    "min_version": rank_min_version,
    "engines": partial(rank_feature, "engines"),
    "storages": partial(rank_feature, "storages"),
    "publishers": partial(rank_feature, "publishers"),
    "verifiers": partial(rank_feature, "verifiers"),
    "confinement": rank_confinement,
    "previous_executions": rank_previous_executions,
}
_NO_HISTORY = History()
_MAX_TIEBREAK = 4


class Ranking(msgspec.Struct, frozen=True):
    """`total` counts the random rank and `rank` does not. Both are -1 when there is an `exclusion`.

    Each reason, and the exclusion, fits a `Reason` field.
    """

    ranks: dict[str, int]
    reasons: dict[str, str]
    total: int
    rank: int
    exclusion: str | None


def demand_of(spec: JobSpec, cluster_min_version: str) -> Demand:
    """What the rankers need of a job that has passed `check_job`."""
    needed = max(filter(None, (spec.min_version, spec.oldest_node)), key=parse_version, default="")
    cluster_sets_version = bool(cluster_min_version) and (
        not needed or parse_version(cluster_min_version) >= parse_version(needed)
    )
    return Demand(
        resources=spec.resources,
        select=spec.select,
        min_version=cluster_min_version if cluster_sets_version else needed,
        features=Features(
            engines=(spec.engine,),
            storages=_storages(spec) if spec.inputs else None,
            publishers=(spec.publisher,) if spec.outputs or spec.checkpoint else None,
            verifiers=("hash",) if spec.verify else None,
        ),
        cluster_sets_version=cluster_sets_version,
        pools=tuple(sorted(name for name, its in spec.pools.items() if its.max != 0)) if spec.pools else (),
    )


def _storages(spec: JobSpec) -> tuple[str, ...]:
    """Another job's output needs the storage that it was published to, too."""
    return tuple(sorted({name for i in spec.inputs for name in (i.storage, i.reads_from)} - {"cluster"}))


def uses_node_files(demand: Demand) -> bool:
    """Mounts are not counted, since only a node that holds them to the task's rights takes any."""
    features = demand.features
    places = *(features.storages or ()), *(features.publishers or ())
    return features.engines == ("process",) or "local" in places


def objections(demand: Demand, info: NodeInfo) -> list[RankerResult]:
    """The verdicts that exclude the node for any task of the job."""
    verdicts = (ranker(demand, info, _NO_HISTORY) for ranker in RANKERS.values())
    return [verdict for verdict in verdicts if verdict.rank == EXCLUDED]


def cause_in(verdicts: list[RankerResult]) -> str:
    return clip(", and ".join(verdict.reason for verdict in verdicts))


def draw_tiebreak(rng: random.Random) -> int:
    """The caller draws, so that the chain stays a pure function whose results can be cached."""
    return rng.randrange(_MAX_TIEBREAK + 1)


def rank_node(demand: Demand, info: NodeInfo, history: History = _NO_HISTORY, tiebreak: int = 0) -> Ranking:
    """Every ranker speaks, even after one has excluded the node, so that `why` shows all causes at once."""
    verdicts = {name: ranker(demand, info, history) for name, ranker in RANKERS.items()}
    verdicts["random"] = RankerResult(tiebreak, "drawn at random, to break ties")
    ranks = {name: verdict.rank for name, verdict in verdicts.items()}
    reasons = {name: clip(str(verdict)) for name, verdict in verdicts.items()}
    if excluding := [reasons[name] for name, rank in ranks.items() if rank == EXCLUDED]:
        return Ranking(ranks, reasons, EXCLUDED, EXCLUDED, clip(", and ".join(excluding)))
    total = sum(ranks.values())
    return Ranking(ranks, reasons, total, total - tiebreak, None)

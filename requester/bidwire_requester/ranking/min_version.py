"""Ranks a node by whether its version reaches the job's and the cluster's minimum."""

from functools import lru_cache

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, SUITED, Demand, History, RankerResult
from bidwire_shared.errors import InputError
from bidwire_shared.model.job_check import parse_version
from bidwire_shared.model.node_info import NodeInfo


def rank_min_version(demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    return _verdict(info.version, demand.min_version, demand.cluster_sets_version)


@lru_cache(maxsize=1024)
def _verdict(stated: str, minimum: str, cluster_sets_it: bool) -> RankerResult:
    try:
        version = parse_version(stated)
    except InputError:
        return RankerResult(NEUTRAL, f"the node gives no {'readable ' if stated else ''}version")
    if not minimum:
        return RankerResult(SUITED, "no minimum version is set")
    if (version.major, version.minor, version.patch) == (0, 0, 0):
        return RankerResult(SUITED, "a development build passes any minimum")
    if version >= parse_version(minimum):
        return RankerResult(SUITED, f"version {version} is at least {minimum}")
    whose, setting = (
        ("cluster", "the requester's min_version") if cluster_sets_it else ("job", "--min-version")
    )
    return RankerResult(
        EXCLUDED,
        f"version {version} is older than the {whose}'s minimum, {minimum}",
        f"upgrade the node, or lower {setting}",
    )

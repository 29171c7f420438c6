"""Ranks a node by whether it has the engines, storages, publishers or verifiers that a job needs."""

from typing import Literal

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, SUITED, Demand, History, RankerResult
from bidwire_shared.model.node_info import NodeInfo

FeatureKind = Literal["engines", "storages", "publishers", "verifiers"]
_OPENED_BY = {"local": "--allow-path", "http": "--allow-url", "s3": "--allow-url"}


def rank_feature(kind: FeatureKind, demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    offered: tuple[str, ...] | None = getattr(info.features, kind)
    needed: tuple[str, ...] | None = getattr(demand.features, kind)
    if offered is None:
        return RankerResult(NEUTRAL, f"the node has not said which {kind} it has")
    if not needed:
        return RankerResult(SUITED, f"the job needs no {kind}")
    if missing := [name for name in needed if name not in offered]:
        flags = " and ".join(sorted({_OPENED_BY[name] for name in missing if name in _OPENED_BY}))
        if kind == "storages" and missing == ["local"]:
            return RankerResult(
                EXCLUDED,
                "it opens none of its folders to inputs",
                "send a file from your own machine with --upload, or start the node with --allow-path",
            )
        return RankerResult(
            EXCLUDED,
            f"its {kind} ({', '.join(offered) or 'none'}) lack {' and '.join(missing)}",
            f"enable that on the node{flags and f' with {flags}'}, or add a node that has it",
        )
    return RankerResult(SUITED, f"its {kind} include {' and '.join(map(repr, needed))}")

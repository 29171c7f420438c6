"""Ranks a node by whether it can keep an untrusted client's task apart from the machine."""

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, Demand, History, RankerResult
from bidwire_shared.model.node_info import HOW_TO_TRUST, NodeInfo, is_trusted


def rank_confinement(demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    if not demand.untrusted:
        return RankerResult(NEUTRAL, "the job needs no confinement")
    if is_trusted(demand.owner, info.trusts):
        return RankerResult(NEUTRAL, "the node trusts the job's owner")
    if info.confines:
        return RankerResult(NEUTRAL, "the node confines the task")
    if not info.cannot_confine:
        return RankerResult(
            EXCLUDED, "its release cannot confine the tasks of invited clients", "upgrade the node"
        )
    if demand.features.engines != ("process",):
        return RankerResult(NEUTRAL, "the job's engine confines the task")
    return RankerResult(
        EXCLUDED, f"it cannot confine the tasks of invited clients: {info.cannot_confine}", HOW_TO_TRUST
    )

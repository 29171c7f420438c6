"""Ranks a node by what this task has already done there, so that a retry prefers another node."""

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, Demand, History, RankerResult
from bidwire_shared.model.node_info import NodeInfo

UNTRIED = 30
EXCLUDING_FAILURES = 2


def rank_previous_executions(demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    if history.running:
        return RankerResult(EXCLUDED, "the node is running this task now")
    if history.refused is not None:
        return RankerResult(EXCLUDED, f"the node refused this task: {history.refused or 'it gave no reason'}")
    if history.rejected:
        return RankerResult(EXCLUDED, "verification rejected the node's result for this task")
    if history.voted:
        return RankerResult(EXCLUDED, "the node has run a replica of this task, and each needs another node")
    if history.failures >= EXCLUDING_FAILURES:
        return RankerResult(
            EXCLUDED, f"this task failed {history.failures} times there, so it needs another node"
        )
    if history.failures:
        return RankerResult(NEUTRAL, "this task failed once there")
    return RankerResult(UNTRIED, "the node has not run this task")

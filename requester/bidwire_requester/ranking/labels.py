"""Ranks a node by the job's pools, and its required and favoured selectors."""

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, SUITED, Demand, History, RankerResult
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.selectors import parse_selectors

FAVOURED = 10


def rank_labels(demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    if demand.pools and info.pool not in demand.pools:
        return RankerResult(EXCLUDED, f"its pool is not {' or '.join(demand.pools)}", "change --pools")
    selectors = parse_selectors(demand.select)
    if not selectors:
        return RankerResult(NEUTRAL, "the job has no selectors")
    unmatched = [selector for selector in selectors if not selector.matches(info.labels)]
    if missed := ", ".join(selector.text for selector in unmatched if not selector.favoured):
        return RankerResult(
            EXCLUDED, f"its labels do not match {missed}", "change --select, or the node's --label"
        )

    rank, reasons = NEUTRAL, []
    if required := ", ".join(selector.text for selector in selectors if not selector.favoured):
        rank += SUITED
        reasons.append(f"matches {required}")
    if unmatched:
        reasons.append(f"does not match {', '.join(selector.text for selector in unmatched)}")
    elif favoured := ", ".join(selector.text for selector in selectors if selector.favoured):
        rank += FAVOURED
        reasons.append(f"matches {favoured}")
    return RankerResult(rank, "; ".join(reasons))

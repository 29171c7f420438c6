"""The order in which nodes are asked for one job's tasks."""

import heapq
from collections.abc import Collection, Iterator, Mapping

from requester.nodes.market import Candidate, GroupEntry, Market, NodeGroup, PlacementRequest
from requester.nodes.node_state import NodeState
from requester.ranking.chain import History, rank_node
from shared.pricing.pricer import Quote


def _others(first: Candidate, offered: list[GroupEntry]) -> Iterator[Candidate]:
    return (Candidate(first.minus_rank, first.price, entry, False, first.quote, None) for entry in offered)


class Shortlist:
    """Yields the nodes with room for a task, best first, from `among` or else the whole market.

    `siblings` counts the job's tasks on each node. Nodes in `barred` are passed over, and `reserved` ones
    count as full. One shortlist serves many tasks, since making it may cost a look at every node.
    """

    def __init__(
        self,
        market: Market,
        request: PlacementRequest,
        among: Collection[NodeState] | None,
        siblings: Mapping[NodeState, int],
        barred: Collection[NodeState] = (),
        reserved: Collection[NodeState] = (),
    ) -> None:
        self._market, self.request = market, request
        self._siblings, self._barred, self._reserved = siblings, barred, reserved
        self._heap: list[Candidate] = []
        self._singled_out: set[NodeState] = set()
        self._quotes: dict[tuple[NodeGroup, int], Quote | None] = {}
        self._barred_one = False
        # The nodes with a history that have come up: as they were listed, and at their lower rank.
        self._history: Mapping[NodeState, History] = {}
        self._set_aside: dict[NodeState, Candidate] = {}
        self._demoted: list[Candidate] = []
        market.lead(request)
        if among is None and not request.by_name:
            among = dict.fromkeys([*filter(self._counts_siblings, siblings), *barred, *reserved])
            self._heap = market.listing(request)
        for node in market.offered if among is None else among:
            self.add(node)

    @property
    def passed_over(self) -> bool:
        """Once it has run out: whether a node had room, but was barred or excluded by its history."""
        return self._barred_one or bool(self._set_aside)

    def for_task(self, history: Mapping[NodeState, History]) -> None:
        """From now on, rank the nodes for a task with this history."""
        for candidate in self._set_aside.values():
            heapq.heappush(self._heap, candidate)
        self._history, self._set_aside, self._demoted = history, {}, []

    def _counts_siblings(self, node: NodeState) -> bool:
        return self._market.pricer.counts_siblings(self.request.placement, node.info.hardware)

    def add(self, node: NodeState) -> None:
        """List one node by itself, at its room now. It must not be listed by itself already."""
        market, request = self._market, self.request
        self._singled_out.add(node)
        self._set_aside.pop(node, None)
        if node not in market.offered or not node.room.covers(request.need) or node in self._reserved:
            return
        if (rank := market.rank(request, node)) < 0:
            return
        group, entry = market.offered[node]
        if (quote := self._quote(node, group)) is None:
            return
        if node in self._barred:
            self._barred_one = True
        else:
            heapq.heappush(self._heap, Candidate(-rank, quote.price, entry, True, quote, None))

    def _quote(self, node: NodeState, group: NodeGroup) -> Quote | None:
        market, request, siblings = self._market, self.request, self._siblings.get(node, 0)
        if not siblings or not self._counts_siblings(node):
            market.price(request, [group])
            return group.quotes[request]
        if (group, siblings) not in self._quotes:
            state = (node.info.hardware, node.room)
            [quote] = market.pricer.quotes(request.need, [state], request.placement, request.lead, siblings)
            self._quotes[group, siblings] = quote
        return self._quotes[group, siblings]

    def pop(self) -> Candidate | None:
        """A history only lowers a rank, so a node is ranked again only when it would be next without one."""
        while (best := self._pop_listed()) and (history := self._history.get(node := best.entry.node)):
            self._set_aside[node] = best
            if (rank := rank_node(self.request.demand, node.info, history).rank) >= 0:
                heapq.heappush(self._demoted, best._replace(minus_rank=-rank))
        if self._demoted and not (best and best < self._demoted[0]):
            if best:
                self.put_back(best)
            return heapq.heappop(self._demoted)
        return best

    def _pop_listed(self) -> Candidate | None:
        while self._heap:
            best = heapq.heappop(self._heap)
            if best.rest is None:
                return best
            unseen = best.entry.node not in self._singled_out
            self._singled_out.add(best.entry.node)
            rest = _others(best, best.rest.offered.copy()) if isinstance(best.rest, NodeGroup) else best.rest
            if following := next(
                (other for other in rest if other.entry.node not in self._singled_out), None
            ):
                heapq.heappush(self._heap, following._replace(rest=rest))
            if unseen:
                return best._replace(rest=None)
        return None

    def put_back(self, candidate: Candidate) -> None:
        heapq.heappush(self._demoted if candidate.entry.node in self._set_aside else self._heap, candidate)

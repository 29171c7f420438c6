"""The order in which nodes are asked for one job's tasks."""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from bidwire_requester.nodes.node_index import (
    Candidate,
    GroupEntry,
    NodeClass,
    NodeGroup,
    NodeIndex,
    PlacementRequest,
)
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.what_if import WhatIf
from bidwire_requester.ranking.chain import rank_node
from bidwire_requester.ranking.ranker import History
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Room
from bidwire_shared.pricing.pricer import Quote


def _others(first: Candidate, offered: list[GroupEntry]) -> Iterator[Candidate]:
    return (Candidate(first.minus_rank, first.price, entry, False, first.quote, None) for entry in offered)


class Shortlist:
    """Yields the nodes with room for a task, best first, from `among` or else from all.

    `siblings` counts the job's tasks on each node. `barred` and `closed` are as in `Obstacles`: the first are
    passed over, and the second count as full. A node is cheaper by its `saving` if it holds any of
    `wanted`. One shortlist serves many tasks, since making it may cost a look at every node.
    """

    def __init__(
        self,
        node_index: NodeIndex,
        request: PlacementRequest,
        among: Collection[NodeState] | None,
        siblings: Mapping[NodeState, int],
        barred: Collection[NodeState] = (),
        closed: Mapping[NodeState, Callable[[Room], bool]] | None = None,
        what_if: WhatIf | None = None,
        wanted: tuple[str, ...] = (),
        saving: Callable[[NodeInfo, Room], float] | None = None,
    ) -> None:
        self._node_index, self.request, self._what_if = node_index, request, what_if or WhatIf()
        self._siblings, self._barred, self._closed = siblings, barred, closed or {}
        self.wanted, self._saving = wanted, saving
        self._heap: list[Candidate] = []
        # The nodes that are not to be listed as members of their group.
        self._singled_out: set[NodeState] = set()
        self._quotes: dict[tuple[NodeClass, Room, int], Quote | None] = {}
        self._barred_one = False
        # The node that was last taken. It is priced again only if another task needs a place.
        self._taken: NodeState | None = None
        # The nodes with a history that have come up: as they were listed, and at their lower rank.
        self._history: Mapping[NodeState, History] = {}
        self._set_aside: dict[NodeState, Candidate] = {}
        self._demoted: list[Candidate] = []
        node_index.lead(request)
        if among is None and not request.by_name:
            crowded = filter(self._counts_siblings, siblings)
            holders = (node for key in wanted for node in node_index.holders[key])
            among = dict.fromkeys([*crowded, *barred, *self._closed, *self._what_if.rooms, *holders])
            self._heap = node_index.listing(request)
        for node in node_index.suitable(request) if among is None else among:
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
        return self._node_index.pricer.counts_siblings(self.request.placement, node.info.hardware)

    def add(self, node: NodeState) -> None:
        """List one node by itself. It must not be listed by itself already."""
        node_index, need, room = self._node_index, self.request.need, self._what_if.room(node)
        self._singled_out.add(node)
        if node not in node_index.offered or not room.covers(need):
            return
        if (rank := node_index.rank(self.request, node)) < 0 or (quote := self._quote(node, room)) is None:
            return
        if node in self._closed and not self._closed[node](room.take(need, quote.shares, quote.picks)):
            return
        if self._saving:
            quote = replace(quote, price=quote.price - self._saving(node.info, room))
        if node in self._barred:
            self._barred_one = True
        else:
            heapq.heappush(
                self._heap, Candidate(-rank, quote.price, node_index.offered[node][1], True, quote, None)
            )

    def _quote(self, node: NodeState, room: Room) -> Quote | None:
        siblings = self._siblings.get(node, 0) + self._what_if.started[node]
        siblings = siblings if siblings and self._counts_siblings(node) else 0
        if (key := (self._node_index.class_of(node), room, siblings)) not in self._quotes:
            self._quotes[key] = self._node_index.quote(self.request, node, room, siblings)
        return self._quotes[key]

    def take(self) -> Candidate | None:
        """The best place for one more task, which the `what_if` then has there."""
        if self._taken:
            self.add(self._taken)
        best = self.pop()
        self._taken = best.entry.node if best else None
        if best:
            self._set_aside.pop(best.entry.node, None)
            self._what_if.start(best.entry.node, self.request.need, best.quote.shares, best.quote.picks)
        return best

    def peek(self, most: int, other_than: Collection[NodeState]) -> list[Candidate]:
        """The next best nodes, which stay listed."""
        seen: list[Candidate] = []
        found: list[Candidate] = []
        while len(found) < most and (candidate := self.pop()):
            seen.append(candidate)
            if candidate.entry.node not in other_than:
                found.append(candidate)
        for candidate in seen:
            self._put_back(candidate)
        return found

    def pop(self) -> Candidate | None:
        """A history only lowers a rank, so a node is ranked again only when it would be next without one."""
        while (best := self._pop_listed()) and (history := self._history.get(node := best.entry.node)):
            self._set_aside[node] = best
            if (rank := rank_node(self.request.demand, node.info, history).rank) >= 0:
                heapq.heappush(self._demoted, best._replace(minus_rank=-rank))
        if self._demoted and not (best and best < self._demoted[0]):
            if best:
                self._put_back(best)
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

    def _put_back(self, candidate: Candidate) -> None:
        heapq.heappush(self._demoted if candidate.entry.node in self._set_aside else self._heap, candidate)

"""The order in which nodes are asked for one job's tasks."""

import heapq
from collections.abc import Collection, Iterator, Mapping

from requester.nodes.market import Candidate, Cell, Market, Seat, Terms
from requester.nodes.node_state import Peer
from requester.ranking.chain import History, rank_node
from shared.pricing.pricer import Quote


def _others(first: Candidate, seats: list[Seat]) -> Iterator[Candidate]:
    return (Candidate(first.minus_merit, first.price, seat, False, first.quote, None) for seat in seats)


class Shortlist:
    """Yields the nodes with room for a task, best first, from `among` or else the whole market.

    `siblings` counts the job's tasks on each node. Nodes in `barred` are passed over, and `reserved` ones
    count as full. One shortlist serves many tasks, since making it may cost a look at every node.
    """

    def __init__(
        self,
        market: Market,
        terms: Terms,
        among: Collection[Peer] | None,
        siblings: Mapping[Peer, int],
        barred: Collection[Peer] = (),
        reserved: Collection[Peer] = (),
    ) -> None:
        self._market, self.terms = market, terms
        self._siblings, self._barred, self._reserved = siblings, barred, reserved
        self._heap: list[Candidate] = []
        self._singled_out: set[Peer] = set()
        self._quotes: dict[tuple[Cell, int], Quote | None] = {}
        self._barred_one = False
        # The nodes with a history that have come up: as they were listed, and at their lower rank.
        self._history: Mapping[Peer, History] = {}
        self._set_aside: dict[Peer, Candidate] = {}
        self._demoted: list[Candidate] = []
        market.lead(terms)
        if among is None and not terms.by_name:
            among = dict.fromkeys([*filter(self._counts_siblings, siblings), *barred, *reserved])
            self._heap = market.listing(terms)
        for peer in market.seats if among is None else among:
            self.add(peer)

    @property
    def passed_over(self) -> bool:
        """Once it has run out: whether a node had room, but was barred or excluded by its history."""
        return self._barred_one or bool(self._set_aside)

    def for_task(self, history: Mapping[Peer, History]) -> None:
        """From now on, rank the nodes for a task with this history."""
        for candidate in self._set_aside.values():
            heapq.heappush(self._heap, candidate)
        self._history, self._set_aside, self._demoted = history, {}, []

    def _counts_siblings(self, peer: Peer) -> bool:
        return self._market.pricer.counts_siblings(self.terms.placement, peer.info.hardware)

    def add(self, peer: Peer) -> None:
        """List one node by itself, at its room now. It must not be listed by itself already."""
        market, terms = self._market, self.terms
        self._singled_out.add(peer)
        self._set_aside.pop(peer, None)
        if peer not in market.seats or not peer.room.covers(terms.need) or peer in self._reserved:
            return
        if (merit := market.merit(terms, peer)) < 0:
            return
        cell, seat = market.seats[peer]
        if (quote := self._quote(peer, cell)) is None:
            return
        if peer in self._barred:
            self._barred_one = True
        else:
            heapq.heappush(self._heap, Candidate(-merit, quote.price, seat, True, quote, None))

    def _quote(self, peer: Peer, cell: Cell) -> Quote | None:
        market, terms, siblings = self._market, self.terms, self._siblings.get(peer, 0)
        if not siblings or not self._counts_siblings(peer):
            market.price(terms, [cell])
            return cell.quotes[terms]
        if (cell, siblings) not in self._quotes:
            state = (peer.info.hardware, peer.room)
            [quote] = market.pricer.quotes(terms.need, [state], terms.placement, terms.lead, siblings)
            self._quotes[cell, siblings] = quote
        return self._quotes[cell, siblings]

    def pop(self) -> Candidate | None:
        """A history only lowers a rank, so a node is ranked again only when it would be next without one."""
        while (best := self._pop_listed()) and (history := self._history.get(peer := best.seat.peer)):
            self._set_aside[peer] = best
            if (merit := rank_node(self.terms.demand, peer.info, history).merit) >= 0:
                heapq.heappush(self._demoted, best._replace(minus_merit=-merit))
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
            unseen = best.seat.peer not in self._singled_out
            self._singled_out.add(best.seat.peer)
            rest = _others(best, best.rest.seats.copy()) if isinstance(best.rest, Cell) else best.rest
            if following := next((other for other in rest if other.seat.peer not in self._singled_out), None):
                heapq.heappush(self._heap, following._replace(rest=rest))
            if unseen:
                return best._replace(rest=None)
        return None

    def put_back(self, candidate: Candidate) -> None:
        heapq.heappush(self._demoted if candidate.seat.peer in self._set_aside else self._heap, candidate)

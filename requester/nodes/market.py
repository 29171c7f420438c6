"""The nodes on offer, grouped by state, with their ranks and prices.

Nodes that differ only in name are one kind, and those of a kind with equal room are one cell. Ranks are
cached on kinds and prices on cells, so a shortlist prices only the states that are new since the last one.
"""

import random
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, count, islice
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from requester.nodes.node_state import Peer
from requester.ranking.chain import Demand, rank_node
from requester.ranking.random_rank import draw_luck
from shared.job import Placement
from shared.node_info import NodeInfo
from shared.pricing.mix import Mix
from shared.pricing.placement import Lead, lead_resource
from shared.pricing.pricer import Pricer, Quote
from shared.resources import WHOLE_GPU, Hardware, Room
from shared.selectors import parse_selectors
from shared.wire import encode

_MAX_TERMS = 20_000
_MAX_CELL_QUOTES = 512
_MAX_LISTINGS = 512
_MAX_CHANGES = 8192
_LADDER_CELLS = 64


class Terms:
    """What tasks ask of the market. There is one object for equal terms, so that it hashes by identity."""

    def __init__(self, demand: Demand, placement: Placement) -> None:
        self.demand = demand
        self.need = demand.resources
        self.placement = placement
        self.by_name = any(selector.key == "name" for selector in parse_selectors(demand.select))
        self.lead: Lead = "cpu"
        self.lead_as_of = -1


class Kind:
    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.members: dict[Peer, None] = {}
        self.merits: dict[Terms, int] = {}

    def merit(self, terms: Terms) -> int:
        merit = self.merits.get(terms)
        if merit is None:
            if len(self.merits) >= _MAX_TERMS:
                self.merits.clear()
            merit = self.merits[terms] = rank_node(terms.demand, self.info).merit
        return merit


class Seat(NamedTuple):
    """A node's place in its cell. The random rank is drawn anew each time its room changes."""

    minus_luck: int
    turn: int
    peer: Peer


class Cell:
    def __init__(self, kind: Kind, room: Room) -> None:
        self.kind = kind
        self.room = room
        self.seats: list[Seat] = []
        self.quotes: dict[Terms, Quote | None] = {}


class Market:
    """With `fixed_order` there is no random rank, and ties go to the node that joined first."""

    def __init__(self, rng: random.Random, policy: str = "auto", fixed_order: bool = False) -> None:
        self._rng = rng
        self._policy = policy
        self._fixed_order = fixed_order
        self.pricer = Pricer(Mix(), policy)
        self.supply: Counter[Hardware] = Counter()
        self.kinds: dict[Kind, None] = {}
        self.cells: dict[tuple[Kind, Room], Cell] = {}
        # The same cells by the bit length of their free CPU, so that full nodes cost a shortlist nothing.
        self._by_cpu: dict[int, dict[Cell, None]] = {}
        self.seats: dict[Peer, tuple[Cell, Seat]] = {}
        # Nodes that may take something that they could not at the last scheduling pass.
        self.opened: dict[Peer, None] = {}
        self._known_kinds: WeakValueDictionary[bytes, Kind] = WeakValueDictionary()
        self._members: dict[Peer, tuple[Kind, Kind, int]] = {}
        self._terms: dict[tuple[Demand, Placement], Terms] = {}
        self._turns = count()
        # It grows whenever a node enters or leaves.
        self.membership = 0
        # The cells whose seats changed, and each kept listing with how many of those it has seen.
        self._changes: list[Cell] = []
        self._listings: dict[Terms, tuple[int, list[Candidate]]] = {}

    def terms(self, demand: Demand, placement: Placement) -> Terms:
        terms = self._terms.get((demand, placement))
        if terms is None:
            if len(self._terms) >= _MAX_TERMS:
                self._terms.clear()
            terms = self._terms[demand, placement] = Terms(demand, placement)
        return terms

    def use_mix(self, mix: Mix) -> None:
        self.pricer = Pricer(mix, self._policy)
        self._listings.clear()
        for cell in self.cells.values():
            cell.quotes.clear()

    def enter(self, peer: Peer) -> None:
        """Count a node as part of the cluster, on offer or not, under its current info."""
        self.leave(peer)
        info = peer.info
        labels = {key: value for key, value in sorted(info.labels.items()) if key != "name"}
        nameless = replace(info, name="-", labels=labels, gpu_ids=("",) * len(info.gpu_ids), withheld_gpus={})
        kind = self._known_kinds.setdefault(encode(nameless), Kind(nameless))
        kind.members[peer] = self.kinds[kind] = None
        self._members[peer] = (kind, Kind(info), next(self._turns))
        self.supply[info.hardware] += 1
        self.membership += 1

    def leave(self, peer: Peer) -> None:
        if peer in self._members:
            self.withdraw(peer)
            kind = self._members.pop(peer)[0]
            del kind.members[peer]
            if not kind.members:
                del self.kinds[kind]
            self.supply[kind.info.hardware] -= 1
            if not self.supply[kind.info.hardware]:
                del self.supply[kind.info.hardware]
            self.membership += 1

    def offer(self, peer: Peer) -> None:
        if peer not in self.seats:
            self._seat(peer)
            self.opened[peer] = None

    def withdraw(self, peer: Peer) -> None:
        if peer in self.seats:
            self._unseat(peer)
            self.opened.pop(peer, None)

    def moved(self, peer: Peer, gained: bool = False) -> None:
        """Call after a change to a node's room."""
        if peer in self.seats and self.seats[peer][0].room != peer.room:
            self._unseat(peer)
            self._seat(peer)
        if gained and peer in self.seats:
            self.opened[peer] = None

    def _seat(self, peer: Peer) -> None:
        kind, _, joined = self._members[peer]
        cell = self.cells.get((kind, peer.room))
        if cell is None:
            cell = self.cells[kind, peer.room] = Cell(kind, peer.room)
            self._by_cpu.setdefault(peer.room.cpu_milli.bit_length(), {})[cell] = None
        seat = (
            Seat(0, joined, peer)
            if self._fixed_order
            else Seat(-draw_luck(self._rng), next(self._turns), peer)
        )
        insort(cell.seats, seat)
        self.seats[peer] = (cell, seat)
        self._note_change(cell)

    def _unseat(self, peer: Peer) -> None:
        cell, seat = self.seats.pop(peer)
        del cell.seats[bisect_left(cell.seats, seat)]
        if not cell.seats:
            del self.cells[cell.kind, cell.room], self._by_cpu[cell.room.cpu_milli.bit_length()][cell]
            cell.quotes.clear()
        self._note_change(cell)

    def _note_change(self, cell: Cell) -> None:
        if len(self._changes) >= _MAX_CHANGES:
            self._changes.clear()
            self._listings.clear()
        self._changes.append(cell)

    def luck(self, peer: Peer) -> int:
        return -self.seats[peer][1].minus_luck if peer in self.seats else 0

    def merit(self, terms: Terms, peer: Peer) -> int:
        """The chain's total without the random rank, for a task with no history there."""
        kind, its_own, _ = self._members[peer]
        return (its_own if terms.by_name else kind).merit(terms)

    def suitable(self, terms: Terms) -> Iterator[Peer]:
        """The nodes that could take such a task if they were empty, on offer now or not."""
        for kind in self.kinds:
            if terms.by_name:
                yield from (peer for peer in kind.members if self.merit(terms, peer) >= 0)
            elif kind.merit(terms) >= 0:
                yield from kind.members

    def lead(self, terms: Terms) -> Lead:
        if terms.lead_as_of != self.membership:
            priced, terms.lead_as_of = terms.lead_as_of >= 0, self.membership
            sizes = [
                (k.info.hardware, len(k.members)) for k in self.kinds if terms.by_name or k.merit(terms) >= 0
            ]
            lead = lead_resource(
                terms.need,
                sum(hardware.cpu_milli * n for hardware, n in sizes),
                sum(hardware.memory_bytes * n for hardware, n in sizes),
                sum(len(hardware.gpus) * WHOLE_GPU * n for hardware, n in sizes),
            )
            if lead != terms.lead:
                terms.lead = lead
                self._listings.pop(terms, None)
                for cell in self.cells.values() if priced else ():
                    cell.quotes.pop(terms, None)
        return terms.lead

    def price(self, terms: Terms, cells: list[Cell]) -> None:
        """Fill in `quotes` for the cells, for a job with no task there yet."""
        missing = [cell for cell in cells if terms not in cell.quotes]
        if missing:
            states = [(cell.kind.info.hardware, cell.room) for cell in missing]
            quotes = self.pricer.quotes(terms.need, states, terms.placement, terms.lead)
            for cell, quote in zip(missing, quotes, strict=True):
                if len(cell.quotes) >= _MAX_CELL_QUOTES:
                    cell.quotes.clear()
                cell.quotes[terms] = quote

    def _roomy(self, terms: Terms) -> list[dict[Cell, None]]:
        least = terms.need.cpu_milli.bit_length()
        return [cells for bits, cells in self._by_cpu.items() if bits >= least]

    def breadth(self, terms: Terms) -> int:
        """At most how many cells a listing has to look at."""
        return sum(map(len, self._roomy(terms)))

    def listing(self, terms: Terms) -> "list[Candidate]":
        """The first node of each cell with room, best first, in a list that the caller may change."""
        seen, listed = self._listings.pop(terms, (None, []))
        if seen is None or len(self._changes) - seen > self.breadth(terms):
            changed, listed = dict.fromkeys(chain.from_iterable(self._roomy(terms))), []
        else:
            changed = dict.fromkeys(self._changes[seen:])
        cells = [c for c in changed if c.seats and c.room.covers(terms.need) and c.kind.merit(terms) >= 0]
        if not listed and (ladders := self._ladders(terms, cells)):
            return ladders
        self.price(terms, cells)
        listed = [candidate for candidate in listed if candidate.rest not in changed]
        listed += [
            Candidate(-cell.kind.merit(terms), quote.price, cell.seats[0], False, quote, cell)
            for cell in cells
            if (quote := cell.quotes[terms])
        ]
        listed.sort()
        if len(self._listings) >= _MAX_LISTINGS:
            del self._listings[next(iter(self._listings))]
        self._listings[terms] = (len(self._changes), listed)
        return listed.copy()

    def _ladders(self, terms: Terms, cells: list[Cell]) -> "list[Candidate] | None":
        """A listing that prices cells only as they are reached, where that saves much.

        On nodes of one kind without GPUs, the price follows the free amount of the lead resource.
        """
        if len(cells) < _LADDER_CELLS or self._policy != "auto":
            return None
        by_kind: defaultdict[Kind, list[Cell]] = defaultdict(list)
        for cell in cells:
            by_kind[cell.kind].append(cell)
        saved = sum(len(its) - 1 for kind, its in by_kind.items() if not kind.info.hardware.gpus)
        if saved * 2 < len(cells):
            return None
        amount = attrgetter("room.memory_bytes" if terms.lead == "memory" else "room.cpu_milli")
        listed = []
        for kind, its in by_kind.items():
            if kind.info.hardware.gpus:
                self.price(terms, its)
                ladders = [[cell] for cell in its]
            else:
                ladders = [sorted(its, key=amount, reverse=terms.placement == "spread")]
            for ladder in ladders:
                rest = self._climb(terms, ladder)
                listed += [first._replace(rest=rest) for first in islice(rest, 1)]
        return sorted(listed)

    def _climb(self, terms: Terms, cells: list[Cell]) -> "Iterator[Candidate]":
        for cell in cells:
            self.price(terms, [cell])
            if quote := cell.quotes[terms]:
                for seat in cell.seats.copy():
                    yield Candidate(-cell.kind.merit(terms), quote.price, seat, False, quote, None)


class Candidate(NamedTuple):
    """Sorts best first: by the chain's total, then the estimated price, then the random rank."""

    minus_merit: int
    price: float
    seat: Seat
    # A node may be listed both by itself and as its cell's first, and the two must differ by here.
    alone: bool
    quote: Quote
    # The nodes that follow this one, such as the others of its cell. They are listed only when needed.
    rest: "Cell | Iterator[Candidate] | None"

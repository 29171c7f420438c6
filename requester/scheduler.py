"""The scheduling pass: which waiting tasks go to auction now, in order of priority and age."""

import heapq
from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from requester.auction.auctions import Auctions
from requester.auction.prefetch import feed
from requester.nodes.market import Terms
from requester.nodes.node_state import Peer
from requester.planning.history import histories
from requester.planning.pool_split import split
from requester.planning.pools import pool_terms, terms_in
from requester.planning.reservations import closed_to
from requester.planning.shortlist import Shortlist
from requester.queue.openings import Openings
from requester.queue.waiting import Shape, Ticket, Turn
from requester.scheduler_state import Books
from shared.job import JobSpec
from shared.messages import MAX_AUCTION_TASKS
from shared.pricing.mix import MixLearner

# A pass stops at this much work, in tasks placed or their like, so that messages are not kept waiting.
_BUDGET = 512
_CELLS_PER_WORK = 40
_MAX_OPEN_AUCTIONS = 512
# A look at one node costs as much as a look at this many cells.
_CELLS_PER_NODE = 16
_RERUNS_PER_PASS = 64
_RERUN_WORK = _BUDGET // _RERUNS_PER_PASS + 1
_RECHECK_S = 1.0


class Scheduler:
    def __init__(self, books: Books, auctions: Auctions) -> None:
        self._books = books
        self._auctions = auctions
        self._learner = MixLearner()
        self._work = 0

    def observe(self, spec: JobSpec) -> None:
        self._learner.observe(spec.resources, spec.count)

    @property
    def has_work(self) -> bool:
        books = self._books
        waiting = books.queue.fresh or (books.market.opened and books.queue.order)
        return bool(waiting) and len(self._auctions.running) < _MAX_OPEN_AUCTIONS

    def run(self) -> None:
        market, queue = self._books.market, self._books.queue
        self._renew_mix()
        if self.has_work:
            self._place()
        if not queue.order:
            market.opened.clear()
        if queue.feeding and not self.has_work:
            feed(self._books, self._auctions)

    def _renew_mix(self) -> None:
        books = self._books
        wanted = self._learner.due(books.now.mono) and any(hardware.gpus for hardware in books.market.supply)
        if wanted and (mix := self._learner.renew(books.market.supply, books.now.mono)):
            books.market.use_mix(replace(mix, version=books.first_number + mix.version))

    def _place(self) -> None:
        """Serve the first job of all shapes that could go anywhere, again and again, until none can."""
        market, queue = self._books.market, self._books.queue
        opened = Openings(market.opened, queue.least_cpu_milli)
        later: list[tuple[Turn, int, Shape]] = []
        passed: list[Ticket] = []
        self._work = 0
        for shape in self._in_turn(later, opened):
            if self._work >= _BUDGET or len(self._auctions.running) >= _MAX_OPEN_AUCTIONS:
                market.opened = dict.fromkeys(opened.pruned())
                break
            if not (ticket := shape.head()):
                queue.relist(shape)
                continue
            breadth = market.breadth(shape.terms)
            few = len(opened) <= breadth // _CELLS_PER_NODE + len(ticket.placed)
            among = opened.pruned() if few and shape not in queue.fresh else None
            work, fresh = self._work, shape in queue.fresh
            no_room = self._serve(ticket, among)
            # Only a look that got somewhere counts, or a pass could stop at the same place for ever.
            if among is None and (self._work > work or (fresh and no_room)):
                self._work += 1 + breadth // _CELLS_PER_WORK
            if no_room:
                if among is None:
                    shape.blocked = not any(other.shape is shape for other in passed)
                queue.fresh.pop(shape, None)
                continue
            if shape.head() is ticket and self._work < _BUDGET:
                shape.pop()
                passed.append(ticket)
                shape.blocked = False
            if head := shape.head():
                heapq.heappush(later, (head.turn, id(shape), shape))
            queue.relist(shape)
        else:
            market.opened.clear()
        for ticket in passed:
            queue.put_back(ticket)
            self._recheck_soon(ticket)

    def _in_turn(self, later: list[tuple[Turn, int, Shape]], opened: Openings) -> Iterator[Shape]:
        """The fresh shapes, and those that an opened node may help, merged with those put into `later`."""
        queue = self._books.queue
        later.extend((shape.listed_at, id(shape), shape) for shape in queue.fresh if shape.listed_at)
        heapq.heapify(later)
        was_fresh = set(queue.fresh)
        for turn, shape in list(queue.order) if opened else ():
            while later and later[0][0] <= turn:
                yield heapq.heappop(later)[2]
            if shape not in was_fresh and opened.could_take(shape.terms.need):
                yield shape
            elif not opened:
                break
        while later:
            yield heapq.heappop(later)[2]

    def _serve(self, ticket: Ticket, among: list[Peer] | None) -> bool:
        """Auction what the job has waiting. True if that stopped because no node has room for its shape."""
        if ticket.pins is not None:
            self._serve_pinned(ticket, ticket.pins, among)
            return False
        if ticket.job.spec.pools is not None:
            return self._serve_pooled(ticket, among)
        return self._auction(ticket, ticket.terms, among, ticket.wanted)

    def _serve_pinned(self, ticket: Ticket, pins: dict[str, int], among: list[Peer] | None) -> None:
        books, tasks, need = self._books, ticket.job.tasks, ticket.terms.need
        names = [tasks[index].node for index in ticket.due] if among is None else [p.name for p in among]
        for name in names:
            index, peer = pins.get(name), books.peers.get(name)
            if index in ticket.due and peer and peer.room.covers(need) and self._work < _BUDGET:
                shortlist = self._shortlist(ticket, ticket.terms, [peer])
                shortlist.for_task(histories(books, ticket, index))
                self._work += _RERUN_WORK * self._auctions.open(ticket, index, 1, shortlist)

    def _serve_pooled(self, ticket: Ticket, among: list[Peer] | None) -> bool:
        """Give each pool its part. When one cannot hold that, split what is left over the others."""
        books = self._books
        pools, count = pool_terms(books, ticket, ticket.by_pool), ticket.active + ticket.wanted
        full: dict[str, bool] = {}
        while ticket.wanted and self._work < _BUDGET:
            parts = split(ticket.job.id, count, pools)
            pool = next((name for name, part in parts.items() if part > pools[name].current), None)
            if pool is None:
                return len(full) == len(pools) and all(full.values())
            before, current = ticket.active, pools[pool].current
            no_room = self._auction(ticket, terms_in(books, ticket.terms, pool), among, parts[pool] - current)
            current += ticket.active - before
            pools[pool] = pools[pool]._replace(current=current)
            if current < parts[pool]:
                pools[pool], full[pool] = pools[pool]._replace(capacity=current), no_room
        return False

    def _auction(self, ticket: Ticket, terms: Terms, among: list[Peer] | None, most: int) -> bool:
        shortlist = self._shortlist(ticket, terms, among)
        for index in list(islice(ticket.due, _RERUNS_PER_PASS)):
            if not most:
                break
            shortlist.for_task(histories(self._books, ticket, index))
            if self._auctions.open(ticket, index, 1, shortlist):
                self._work += _RERUN_WORK
                most -= 1
            elif not shortlist.passed_over:
                return True
            else:
                ticket.due[index] = ticket.due.pop(index)
        shortlist.for_task({})
        most = min(most, ticket.unplanned)
        while most and self._work < _BUDGET:
            wanted = min(most, MAX_AUCTION_TASKS)
            placed = self._auctions.open(ticket, None, wanted, shortlist)
            self._work += placed
            most -= placed
            if placed < wanted:
                return not shortlist.passed_over
        return False

    def _shortlist(self, ticket: Ticket, terms: Terms, among: list[Peer] | None) -> Shortlist:
        books = self._books
        barred, reserved = ticket.barred(books.now.mono), closed_to(books, ticket) if books.reserved else ()
        barred, closed = barred + books.health.barred(ticket), [*reserved, *books.health.closed_to(ticket)]
        return Shortlist(
            books.market, terms, among, ticket.placed, dict.fromkeys(barred), dict.fromkeys(closed)
        )

    def _recheck_soon(self, ticket: Ticket) -> None:
        """A job that passed over a node with room may get it without any event, as its history changes."""
        books = self._books
        if ticket.due and ticket.recheck_at <= books.now.mono:
            ticket.recheck_at = books.now.mono + _RECHECK_S
            books.after(_RECHECK_S, partial(books.queue.wake, ticket))

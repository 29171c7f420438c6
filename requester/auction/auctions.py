"""Auctions: ask the shortlisted nodes, weigh their answers, and award the tasks.

An auction opens with a plan, the best estimated place for each task, and holds that room in the
requester's books. What a node knows only raises its price, so once every planned node has bid as
estimated, no other answer could change the result.
"""

import heapq
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from requester.attempts.reports import Attempts
from requester.nodes.market import Candidate
from requester.nodes.node_state import Lane, Peer
from requester.planning.history import may_run
from requester.planning.shortlist import Shortlist
from requester.queue.waiting import Ticket
from requester.scheduler_state import Books
from requester.state import ranges
from shared.messages import Ask, Bid, Decline, Grant, Introduce, NewMix, Offer
from shared.offers import offer_details
from shared.pricing.placement import Lead
from shared.pricing.pricer import Quote
from shared.resources import Room, suits
from shared.views import BidEvent

DEADLINE_S = 2.5
_MAX_ASKED_BEYOND_PLAN = 16
_MAX_OFFERS = 512
_DECLINES_BEFORE_REST = 32
_REST_S = 1.0


@dataclass(slots=True)
class Bidder:
    """An asked node. `plan` has the room held for it, by the key of each claim."""

    peer: Peer
    merit: int
    luck: int
    estimate: float
    room: Room
    siblings: int
    plan: dict[int, Quote] = field(default_factory=dict)
    answer: Bid | Decline | None = None

    @property
    def offers(self) -> list[Offer]:
        return self.answer.offers if isinstance(self.answer, Bid) else []

    def confirms_plan(self) -> bool:
        return len(self.offers) >= len(self.plan) and all(
            offer.price <= quote.price and offer.shares == quote.shares
            for offer, quote in zip(self.offers, self.plan.values(), strict=False)
        )


@dataclass(slots=True)
class Auction:
    """For `tasks` unstarted tasks of one job, or for the one task `index` that runs again.

    With a `lane` it is for follow-on work on one node. It stays on after closing, to log late answers.
    """

    ticket: Ticket
    index: int | None
    tasks: int
    deadline: float
    bidders: dict[Peer, Bidder]
    lane: Lane | None = None
    closed: bool = False


class Auctions:
    def __init__(self, books: Books, attempts: Attempts) -> None:
        self._books = books
        self._attempts = attempts
        self._numbers = count(books.first_number + 1)
        self._claim_keys = count(-1, -1)
        self.running = books.auctions

    def open(self, ticket: Ticket, index: int | None, most: int, shortlist: Shortlist) -> int:
        """Auction up to `most` tasks, and return for how many there is room."""
        market, need = self._books.market, ticket.job.spec.resources
        bidders: dict[Peer, Bidder] = {}
        tasks = 0
        while tasks < most and (best := shortlist.pop()):
            peer = best.seat.peer
            bidder = bidders.get(peer) or bidders.setdefault(peer, _bidder(best, ticket))
            key = next(self._claim_keys)
            bidder.plan[key] = best.quote
            peer.claim(key, need, best.quote.shares)
            market.moved(peer)
            ticket.count_placed(peer, 1)
            shortlist.add(peer)
            tasks += 1
        if tasks:
            asked = min(tasks * self._books.config.over_ask, len(bidders) + _MAX_ASKED_BEYOND_PLAN)
            seen = []
            while len(bidders) < asked and (runner_up := shortlist.pop()):
                seen.append(runner_up)
                bidders.setdefault(runner_up.seat.peer, _bidder(runner_up, ticket))
            for runner_up in seen:
                shortlist.put_back(runner_up)
            self._ask(
                Auction(ticket, index, tasks, self._books.now.mono + DEADLINE_S, bidders),
                shortlist.terms.lead,
            )
        return tasks

    def open_follow_on(self, ticket: Ticket, peer: Peer, lane: Lane, tasks: int) -> None:
        market = self._books.market
        merit = market.merit(ticket.shape.terms, peer)
        bidder = Bidder(peer, merit, market.luck(peer), 0.0, peer.room, ticket.placed.get(peer, 0))
        lane.asked += tasks
        self._ask(
            Auction(ticket, None, tasks, self._books.now.mono + DEADLINE_S, {peer: bidder}, lane),
            ticket.terms.lead,
        )

    def _ask(self, auction: Auction, lead: Lead) -> None:
        books, ticket = self._books, auction.ticket
        number = next(self._numbers)
        self.running[number] = auction
        if auction.index is None:
            ticket.planned += auction.tasks
        else:
            del ticket.due[auction.index]
        job, mix = ticket.job, books.market.pricer.mix
        spec = job.spec.without_values().without_secrets()
        spare = min(auction.tasks, _MAX_OFFERS // len(auction.bidders))
        for peer, bidder in auction.bidders.items():
            if peer.info.hardware.gpus and peer.mix_version != mix.version:
                peer.mix_version = mix.version
                books.send(peer, NewMix(mix))
            now, later = (0, auction.tasks) if auction.lane else (max(len(bidder.plan), spare), 0)
            books.send(peer, Ask(number, job.id, spec, bidder.room, now, later, bidder.siblings, lead))
            estimate = None if auction.lane else bidder.estimate
            self._log("asked", auction, bidder, tasks=now + later, price=estimate)

    def answered(self, peer: Peer, answer: Bid | Decline) -> None:
        auction = self.running.get(answer.auction)
        bidder = auction.bidders.get(peer) if auction else None
        if not auction or not bidder or bidder.answer:
            return
        bidder.answer = answer
        if isinstance(answer, Decline):
            self._log("declined", auction, bidder, reason=answer.reason)
            self._books.output.declines.append(answer.cause)
            if not auction.lane:
                self._declined(auction.ticket, peer, answer)
        else:
            peer.mix_version, peer.declined_jobs = answer.mix_version, 0
            self._log_offers("bid", auction, bidder, answer.offers, answer.follow_on)
        silent = [other for other in auction.bidders.values() if not other.answer]
        if not auction.closed and not any(other.plan for other in silent):
            self._decide(auction, silent)
        if not silent:
            del self.running[answer.auction]

    def _declined(self, ticket: Ticket, peer: Peer, decline: Decline) -> None:
        # A node that declines everything, such as one with a full disk, goes through the backlog slowly.
        # Only a job's first decline counts, or those at the front would keep the others from being asked.
        if not decline.busy and peer not in ticket.declines:
            peer.declined_jobs += 1
            if peer.declined_jobs % _DECLINES_BEFORE_REST == 0 and not peer.resting:
                self._rest(peer, True)
                self._books.after(_REST_S, partial(self._rest, peer, False))
        self._attempts.back_off(ticket, peer, decline)

    def _rest(self, peer: Peer, resting: bool) -> None:
        if self._books.peers.get(peer.name) is peer:
            peer.resting = resting
            self._books.refresh_offer(peer)

    def next_deadline(self) -> float:
        return next((auction.deadline for auction in self.running.values()), float("inf"))

    def expire(self) -> None:
        books = self._books
        while self.next_deadline() <= books.now.mono:
            auction = self.running.pop(next(iter(self.running)))
            for peer, bidder in auction.bidders.items():
                if not bidder.answer:
                    self._log("no_reply", auction, bidder, reason=f"no answer within {DEADLINE_S} s")
                    if peer.connected:
                        peer.connected = False
                        books.market.withdraw(peer)
                        books.send(peer, Introduce())
            if not auction.closed:
                self._decide(auction, [])

    def _decide(self, auction: Auction, silent: list[Bidder]) -> None:
        """Close the auction, unless a node that is still silent could win."""
        bidders = list(auction.bidders.values())
        if all(bidder.confirms_plan() for bidder in bidders):
            winners = [(bidder, offer) for bidder in bidders for offer in bidder.offers[: len(bidder.plan)]]
        else:
            winners = _best_offers(bidders, auction.tasks)
            if silent and (
                len(winners) < auction.tasks
                or max((-bidder.merit, offer.price) for bidder, offer in winners)
                > min((-bidder.merit, bidder.estimate) for bidder in silent)
            ):
                return
        self._close(auction, winners)

    def _close(self, auction: Auction, winners: list[tuple[Bidder, Offer]]) -> None:
        books, ticket = self._books, auction.ticket
        job, market = ticket.job, books.market
        auction.closed = True
        books.output.auction_times.append(books.now.mono - (auction.deadline - DEADLINE_S))
        held = {peer: peer.room for peer in auction.bidders}
        for peer, bidder in auction.bidders.items():
            for key in bidder.plan:
                peer.release(key)
                ticket.count_placed(peer, -1)
        if auction.index is None:
            ticket.planned -= auction.tasks
            indices = ranges.first(job.unstarted, auction.tasks)
        else:
            indices = [auction.index] if auction.index in job.again else []
        if ticket.closed:
            indices = []
        won: dict[Peer, list[Offer]] = {}
        for bidder, offer in winners:
            won.setdefault(bidder.peer, []).append(offer)
        for peer, bidder in auction.bidders.items():
            if peer in market.seats:
                if auction.lane:
                    self._award_follow_on(auction, bidder, indices)
                elif auction.index is None or may_run(job, auction.index, peer.name):
                    self._award(auction, bidder, won.get(peer, []), indices)
        if auction.lane:
            auction.lane.asked -= auction.tasks
        if auction.index is not None:
            if auction.index in job.again and not ticket.closed:
                ticket.make_due(auction.index)
            else:
                ticket.due.pop(auction.index, None)
        # Room that was held for nothing is open again, also to this job's own shape.
        for peer, bidder in auction.bidders.items():
            market.moved(peer, gained=peer.room != held[peer] and bool(bidder.plan))
        books.queue.wake(ticket)

    def _award(self, auction: Auction, bidder: Bidder, offers: list[Offer], indices: list[int]) -> None:
        """Award the offers that the books have room for, taking their tasks out of `indices`."""
        peer, job = bidder.peer, auction.ticket.job
        need, room = job.spec.resources, peer.room
        offers = offers[: self._books.health.most_tasks(auction.ticket, peer)] if offers else offers
        grants: list[Grant] = []
        for offer in offers[: len(indices)]:
            if not (room.holds(need, offer.shares) and suits(peer.info.hardware, need, offer.shares)):
                break
            room = room.take(need, offer.shares)
            task = job.tasks.get(index := indices.pop(0))
            grants.append(Grant(index, task.last_number + 1 if task else 1, offer.shares))
        if grants:
            auction.ticket.declines.pop(peer, None)
            self._attempts.award(auction.ticket, peer, grants)
            self._log_offers("awarded", auction, bidder, offers[: len(grants)], 0)
        elif bidder.plan and indices and isinstance(bidder.answer, Bid) and (offers or not bidder.offers):
            self._attempts.back_off(
                auction.ticket, peer, Decline(0, "its bid did not fit the room that it has", busy=True)
            )

    def _award_follow_on(self, auction: Auction, bidder: Bidder, indices: list[int]) -> None:
        peer, ticket = bidder.peer, auction.ticket
        tasks = bidder.answer.follow_on if isinstance(bidder.answer, Bid) else 0
        if tasks and indices and ticket.job.spec.resources in peer.lanes:
            grants = [Grant(index, 1, (), True) for index in indices[:tasks]]
            self._attempts.award(ticket, peer, grants)
            self._log_offers("awarded", auction, bidder, [], len(grants))

    def _log_offers(
        self, event: str, auction: Auction, bidder: Bidder, offers: list[Offer], later: int
    ) -> None:
        self._log(event, auction, bidder, **offer_details(offers, later, bidder.peer.info.gpu_ids))

    def _log(self, event: Any, auction: Auction, bidder: Bidder, **details: Any) -> None:
        job = auction.ticket.job
        rank = bidder.merit + bidder.luck
        self._books.output.bids.append(
            BidEvent(
                self._books.date, event, job.id, bidder.peer.name, rank, job_name=job.spec.name, **details
            )
        )


def _bidder(candidate: Candidate, ticket: Ticket) -> Bidder:
    peer = candidate.seat.peer
    siblings = ticket.placed.get(peer, 0)
    return Bidder(
        peer, -candidate.minus_merit, -candidate.seat.minus_luck, candidate.price, peer.room, siblings
    )


def _best_offers(bidders: list[Bidder], tasks: int) -> list[tuple[Bidder, Offer]]:
    """The winning offers, best first. A node's later offers count only after its earlier ones."""
    ladders = [[(bidder, offer) for offer in bidder.offers] for bidder in bidders]
    best_first = heapq.merge(*ladders, key=lambda pair: (-pair[0].merit, pair[1].price, -pair[0].luck))
    return [pair for pair, _ in zip(best_first, range(tasks), strict=False)]

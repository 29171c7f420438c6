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
from requester.nodes.node_state import NodeState, PrefetchQueue
from requester.planning.history import may_run
from requester.planning.shortlist import Shortlist
from requester.queue.waiting import QueuedJob
from requester.scheduler_state import SchedulerState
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

    node: NodeState
    rank: int
    tiebreak: int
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

    With a `prefetch_queue` it is for follow-on work on one node. It stays on after closing, to log late answers.
    """

    queued: QueuedJob
    index: int | None
    tasks: int
    deadline: float
    bidders: dict[NodeState, Bidder]
    prefetch_queue: PrefetchQueue | None = None
    closed: bool = False


class Auctions:
    def __init__(self, cluster: SchedulerState, attempts: Attempts) -> None:
        self._cluster = cluster
        self._attempts = attempts
        self._numbers = count(cluster.first_number + 1)
        self._claim_keys = count(-1, -1)
        self.running = cluster.auctions

    def open(self, queued: QueuedJob, index: int | None, most: int, shortlist: Shortlist) -> int:
        """Auction up to `most` tasks, and return for how many there is room."""
        market, need = self._cluster.market, queued.job.spec.resources
        bidders: dict[NodeState, Bidder] = {}
        tasks = 0
        while tasks < most and (best := shortlist.pop()):
            node = best.entry.node
            bidder = bidders.get(node) or bidders.setdefault(node, _bidder(best, queued))
            key = next(self._claim_keys)
            bidder.plan[key] = best.quote
            node.claim(key, need, best.quote.shares)
            market.moved(node)
            queued.count_placed(node, 1)
            shortlist.add(node)
            tasks += 1
        if tasks:
            asked = min(tasks * self._cluster.config.over_ask, len(bidders) + _MAX_ASKED_BEYOND_PLAN)
            seen = []
            while len(bidders) < asked and (runner_up := shortlist.pop()):
                seen.append(runner_up)
                bidders.setdefault(runner_up.entry.node, _bidder(runner_up, queued))
            for runner_up in seen:
                shortlist.put_back(runner_up)
            self._ask(
                Auction(queued, index, tasks, self._cluster.now.mono + DEADLINE_S, bidders),
                shortlist.request.lead,
            )
        return tasks

    def open_follow_on(
        self, queued: QueuedJob, node: NodeState, prefetch_queue: PrefetchQueue, tasks: int
    ) -> None:
        market = self._cluster.market
        rank = market.rank(queued.shape.request, node)
        bidder = Bidder(node, rank, market.tiebreak(node), 0.0, node.room, queued.placed.get(node, 0))
        prefetch_queue.asked += tasks
        self._ask(
            Auction(queued, None, tasks, self._cluster.now.mono + DEADLINE_S, {node: bidder}, prefetch_queue),
            queued.request.lead,
        )

    def _ask(self, auction: Auction, lead: Lead) -> None:
        cluster, queued = self._cluster, auction.queued
        number = next(self._numbers)
        self.running[number] = auction
        if auction.index is None:
            queued.planned += auction.tasks
        else:
            del queued.due[auction.index]
        job, mix = queued.job, cluster.market.pricer.mix
        spec = job.spec.without_values().without_secrets()
        spare = min(auction.tasks, _MAX_OFFERS // len(auction.bidders))
        for node, bidder in auction.bidders.items():
            if node.info.hardware.gpus and node.mix_version != mix.version:
                node.mix_version = mix.version
                cluster.send(node, NewMix(mix))
            now, later = (0, auction.tasks) if auction.prefetch_queue else (max(len(bidder.plan), spare), 0)
            cluster.send(node, Ask(number, job.id, spec, bidder.room, now, later, bidder.siblings, lead))
            estimate = None if auction.prefetch_queue else bidder.estimate
            self._log("asked", auction, bidder, tasks=now + later, price=estimate)

    def answered(self, node: NodeState, answer: Bid | Decline) -> None:
        auction = self.running.get(answer.auction)
        bidder = auction.bidders.get(node) if auction else None
        if not auction or not bidder or bidder.answer:
            return
        bidder.answer = answer
        if isinstance(answer, Decline):
            self._log("declined", auction, bidder, reason=answer.reason)
            self._cluster.output.declines.append(answer.cause)
            if not auction.prefetch_queue:
                self._declined(auction.queued, node, answer)
        else:
            node.mix_version, node.declined_jobs = answer.mix_version, 0
            self._log_offers("bid", auction, bidder, answer.offers, answer.follow_on)
        silent = [other for other in auction.bidders.values() if not other.answer]
        if not auction.closed and not any(other.plan for other in silent):
            self._decide(auction, silent)
        if not silent:
            del self.running[answer.auction]

    def _declined(self, queued: QueuedJob, node: NodeState, decline: Decline) -> None:
        # A node that declines everything, such as one with a full disk, goes through the backlog slowly.
        # Only a job's first decline counts, or those at the front would keep the others from being asked.
        if not decline.busy and node not in queued.declines:
            node.declined_jobs += 1
            if node.declined_jobs % _DECLINES_BEFORE_REST == 0 and not node.resting:
                self._rest(node, True)
                self._cluster.after(_REST_S, partial(self._rest, node, False))
        self._attempts.back_off(queued, node, decline)

    def _rest(self, node: NodeState, resting: bool) -> None:
        if self._cluster.nodes.get(node.name) is node:
            node.resting = resting
            self._cluster.refresh_offer(node)

    def next_deadline(self) -> float:
        return next((auction.deadline for auction in self.running.values()), float("inf"))

    def expire(self) -> None:
        cluster = self._cluster
        while self.next_deadline() <= cluster.now.mono:
            auction = self.running.pop(next(iter(self.running)))
            for node, bidder in auction.bidders.items():
                if not bidder.answer:
                    self._log("no_reply", auction, bidder, reason=f"no answer within {DEADLINE_S} s")
                    if node.connected:
                        node.connected = False
                        cluster.market.withdraw(node)
                        cluster.send(node, Introduce())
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
                or max((-bidder.rank, offer.price) for bidder, offer in winners)
                > min((-bidder.rank, bidder.estimate) for bidder in silent)
            ):
                return
        self._close(auction, winners)

    def _close(self, auction: Auction, winners: list[tuple[Bidder, Offer]]) -> None:
        cluster, queued = self._cluster, auction.queued
        job, market = queued.job, cluster.market
        auction.closed = True
        cluster.output.auction_times.append(cluster.now.mono - (auction.deadline - DEADLINE_S))
        held = {node: node.room for node in auction.bidders}
        for node, bidder in auction.bidders.items():
            for key in bidder.plan:
                node.release(key)
                queued.count_placed(node, -1)
        if auction.index is None:
            queued.planned -= auction.tasks
            indices = ranges.first(job.unstarted, auction.tasks)
        else:
            indices = [auction.index] if auction.index in job.again else []
        if queued.closed:
            indices = []
        won: dict[NodeState, list[Offer]] = {}
        for bidder, offer in winners:
            won.setdefault(bidder.node, []).append(offer)
        for node, bidder in auction.bidders.items():
            if node in market.offered:
                if auction.prefetch_queue:
                    self._award_follow_on(auction, bidder, indices)
                elif auction.index is None or may_run(job, auction.index, node.name):
                    self._award(auction, bidder, won.get(node, []), indices)
        if auction.prefetch_queue:
            auction.prefetch_queue.asked -= auction.tasks
        if auction.index is not None:
            if auction.index in job.again and not queued.closed:
                queued.make_due(auction.index)
            else:
                queued.due.pop(auction.index, None)
        # Room that was held for nothing is open again, also to this job's own shape.
        for node, bidder in auction.bidders.items():
            market.moved(node, gained=node.room != held[node] and bool(bidder.plan))
        cluster.queue.wake(queued)

    def _award(self, auction: Auction, bidder: Bidder, offers: list[Offer], indices: list[int]) -> None:
        """Award the offers that the books have room for, taking their tasks out of `indices`."""
        node, job = bidder.node, auction.queued.job
        need, room = job.spec.resources, node.room
        offers = offers[: self._cluster.health.most_tasks(auction.queued, node)] if offers else offers
        grants: list[Grant] = []
        for offer in offers[: len(indices)]:
            if not (room.holds(need, offer.shares) and suits(node.info.hardware, need, offer.shares)):
                break
            room = room.take(need, offer.shares)
            task = job.tasks.get(index := indices.pop(0))
            grants.append(Grant(index, task.last_number + 1 if task else 1, offer.shares))
        if grants:
            auction.queued.declines.pop(node, None)
            self._attempts.award(auction.queued, node, grants)
            self._log_offers("awarded", auction, bidder, offers[: len(grants)], 0)
        elif bidder.plan and indices and isinstance(bidder.answer, Bid) and (offers or not bidder.offers):
            self._attempts.back_off(
                auction.queued, node, Decline(0, "its bid did not fit the room that it has", busy=True)
            )

    def _award_follow_on(self, auction: Auction, bidder: Bidder, indices: list[int]) -> None:
        node, queued = bidder.node, auction.queued
        tasks = bidder.answer.follow_on if isinstance(bidder.answer, Bid) else 0
        if tasks and indices and queued.job.spec.resources in node.prefetch_queues:
            grants = [Grant(index, 1, (), True) for index in indices[:tasks]]
            self._attempts.award(queued, node, grants)
            self._log_offers("awarded", auction, bidder, [], len(grants))

    def _log_offers(
        self, event: str, auction: Auction, bidder: Bidder, offers: list[Offer], later: int
    ) -> None:
        self._log(event, auction, bidder, **offer_details(offers, later, bidder.node.info.gpu_ids))

    def _log(self, event: Any, auction: Auction, bidder: Bidder, **details: Any) -> None:
        job = auction.queued.job
        rank = bidder.rank + bidder.tiebreak
        self._cluster.output.bids.append(
            BidEvent(
                self._cluster.date, event, job.id, bidder.node.name, rank, job_name=job.spec.name, **details
            )
        )


def _bidder(candidate: Candidate, queued: QueuedJob) -> Bidder:
    node = candidate.entry.node
    siblings = queued.placed.get(node, 0)
    return Bidder(
        node, -candidate.minus_rank, -candidate.entry.minus_tiebreak, candidate.price, node.room, siblings
    )


def _best_offers(bidders: list[Bidder], tasks: int) -> list[tuple[Bidder, Offer]]:
    """The winning offers, best first. A node's later offers count only after its earlier ones."""
    series = [[(bidder, offer) for offer in bidder.offers] for bidder in bidders]
    best_first = heapq.merge(*series, key=lambda pair: (-pair[0].rank, pair[1].price, -pair[0].tiebreak))
    return [pair for pair, _ in zip(best_first, range(tasks), strict=False)]

"""Auctions: ask the planned nodes and the runners-up, and weigh their answers.

An auction holds its lot's room in the requester's count. What a node knows only raises its price, so once
every planned node has bid as estimated, no other answer could change the result.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

from bidwire_requester.nodes.node_index import Candidate
from bidwire_requester.nodes.node_state import NodeState, PrefetchQueue
from bidwire_requester.planning.plan import Lot
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import Room
from bidwire_shared.pricing.holdings import describe_held
from bidwire_shared.pricing.placement import Lead
from bidwire_shared.pricing.pricer import Quote
from bidwire_shared.protocol.auction_views import BidEvent, StoppedTask
from bidwire_shared.protocol.messages import Ask, Bid, Decline, Introduce, NewMix, Offer
from bidwire_shared.protocol.offers import offer_details

DEADLINE_S = 2.5
_MAX_OPEN = 512
_MAX_OFFERS = 512
_DECLINES_BEFORE_REST = 32
_REST_S = 1.0


@dataclass(slots=True)
class Bidder:
    """An asked node. `room` and `siblings`, the job's tasks there, are as they were before this auction."""

    node: NodeState
    rank: int
    tiebreak: int
    estimate: float
    room: Room
    siblings: int
    # The room held for it, by the key of each claim.
    plan: dict[int, Quote] = field(default_factory=dict)
    answer: Bid | Decline | None = None
    # Its winning offers, once the auction is closed.
    won: list[Offer] = field(default_factory=list)

    @property
    def offers(self) -> list[Offer]:
        return self.answer.offers if isinstance(self.answer, Bid) else []

    def confirms_plan(self) -> bool:
        return len(self.offers) >= len(self.plan) and all(
            offer.price <= quote.price and offer.shares == quote.shares and offer.picks == quote.picks
            for offer, quote in zip(self.offers, self.plan.values(), strict=False)
        )


@dataclass(slots=True, eq=False)
class Auction:
    """For `tasks` unstarted tasks of one job, or for the one task `index` that runs again."""

    queued: QueuedJob
    index: int | None
    tasks: int
    deadline: float
    bidders: dict[NodeState, Bidder]
    # Set if it is for work that is sent ahead to one node.
    prefetch_queue: PrefetchQueue | None = None
    # It stays on after closing, to log late answers.
    closed: bool = False
    # What a node bids lower for, if it holds that.
    wanted: tuple[str, ...] = ()
    # Set if it is part of a preemption: the seqs that are to leave each of its nodes first.
    stopping: dict[NodeState, list[int]] | None = None
    # Its number, as the bid stream has it.
    id: str = ""

    def log(self, cluster: SchedulerState, event: Any, bidder: Bidder, **details: Any) -> None:
        job, name, rank = self.queued.job, bidder.node.name, bidder.rank + bidder.tiebreak
        if self.wanted and "reason" not in details:
            details["reason"] = describe_held(bidder.node.info, self.wanted)
        details["auction"], details["tiebreak"] = self.id, bidder.tiebreak
        cluster.output.bids.append(
            BidEvent(cluster.clock.date, event, job.id, name, rank, job_name=job.spec.name, **details)
        )


class Auctions:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._numbers = count(cluster.first_number + 1)
        self._claim_keys = count(-1, -1)
        # Those that still await an answer, by number.
        self.running: dict[int, Auction] = {}

    @property
    def may_open(self) -> bool:
        return len(self.running) < _MAX_OPEN

    def open(self, queued: QueuedJob, lot: Lot) -> None:
        self._ask(self._hold(queued, lot), lot.lead)

    def open_after_stops(
        self, queued: QueuedJob, lot: Lot, rooms: dict[NodeState, Room], stopping: dict[NodeState, list[int]]
    ) -> Auction:
        """For one task, whose nodes will have these `rooms`. The caller commits it."""
        auction = self._hold(queued, lot)
        auction.stopping = stopping
        for node, room in rooms.items():
            auction.bidders[node].room = room
        self._ask(auction, lot.lead)
        return auction

    def _hold(self, queued: QueuedJob, lot: Lot) -> Auction:
        cluster, bidders = self._cluster, {}
        for candidate in lot.placements + lot.runners_up:
            if (node := candidate.entry.node) not in bidders:
                bidders[node] = _bidder(candidate, queued)
        for placement in lot.placements:
            node, key = placement.entry.node, next(self._claim_keys)
            bidders[node].plan[key] = placement.quote
            node.claim(key, queued.request.need, placement.quote.shares, placement.quote.picks)
            cluster.planned[key] = node, queued.job
        for node, bidder in bidders.items():
            if bidder.plan:
                cluster.node_index.moved(node)
                cluster.queue.count_placed(queued, node, len(bidder.plan))
        deadline = cluster.clock.mono + DEADLINE_S
        return Auction(queued, lot.task, lot.tasks, deadline, bidders, wanted=lot.wanted)

    def open_prefetch(self, queued: QueuedJob, node: NodeState, ahead: PrefetchQueue, tasks: int) -> None:
        node_index, deadline = self._cluster.node_index, self._cluster.clock.mono + DEADLINE_S
        rank, siblings = node_index.rank(queued.request, node), queued.placed.get(node, 0)
        bidder = Bidder(node, rank, node_index.tiebreak(node), 0.0, node.room, siblings)
        ahead.asked += tasks
        self._ask(Auction(queued, None, tasks, deadline, {node: bidder}, ahead), queued.request.lead)

    def _ask(self, auction: Auction, lead: Lead) -> None:
        cluster, queued = self._cluster, auction.queued
        number = next(self._numbers)
        self.running[number], auction.id = auction, f"{number:x}"
        if auction.index is None:
            queued.planned += auction.tasks
        else:
            queued.due.pop(auction.index, None)  # One that is to move still runs.
        job, mix, is_prefetch = queued.job, cluster.node_index.pricer.mix, auction.prefetch_queue is not None
        spec = job.spec.without_values().without_secrets()
        terms = lead, job.owner, cluster.config.distrusts(job.owner), auction.wanted
        spare = min(auction.tasks, _MAX_OFFERS // len(auction.bidders))
        for node, bidder in auction.bidders.items():
            if node.info.hardware.gpus and node.mix_version != mix.version:
                node.mix_version = mix.version
                cluster.send(node, NewMix(mix))
            now, later = (0, auction.tasks) if is_prefetch else (max(len(bidder.plan), spare), 0)
            stopping = auction.stopping[node] if auction.stopping else []
            cluster.send(
                node, Ask(number, job.id, spec, bidder.room, now, later, bidder.siblings, *terms, stopping)
            )
            auction.log(
                cluster, "asked", bidder, tasks=now + later, price=None if is_prefetch else bidder.estimate
            )

    def answered(self, node: NodeState, answer: Bid | Decline) -> Auction | None:
        """The auction, if this answer closes it."""
        cluster, auction = self._cluster, self.running.get(answer.auction)
        bidder = auction.bidders.get(node) if auction else None
        if not auction or not bidder or bidder.answer:
            return None
        bidder.answer = answer
        if isinstance(answer, Decline):
            auction.log(cluster, "declined", bidder, reason=answer.reason)
            cluster.output.declines.append(answer.cause)
            if not auction.prefetch_queue:
                self._declined(auction.queued, node, answer)
        else:
            node.mix_version, node.declined_jobs = answer.mix_version, 0
            details = offer_details(answer.offers, answer.follow_on, node.info.gpu_ids)
            if answer.stops:
                stopped = filter(None, map(cluster.state.live.get(node.name, {}).get, answer.stops))
                details["stops"] = [StoppedTask(each.job, each.index) for each in stopped]
            auction.log(cluster, "bid", bidder, **details)
        silent = [other for other in auction.bidders.values() if not other.answer]
        if not silent:
            del self.running[answer.auction]
        return None if auction.closed or any(other.plan for other in silent) else _decide(auction, silent)

    def _declined(self, queued: QueuedJob, node: NodeState, decline: Decline) -> None:
        # A node that declines everything, such as one with a full disk, goes through the backlog slowly.
        # Only a job's first decline counts, or those at the front would keep the others from being asked.
        if not decline.busy and node not in queued.declines:
            node.declined_jobs += 1
            if node.declined_jobs % _DECLINES_BEFORE_REST == 0 and not node.resting:
                self._rest(node, True)
                self._cluster.clock.after(_REST_S, partial(self._rest, node, False))
        self._cluster.queue.back_off(queued, node, decline)

    def _rest(self, node: NodeState, resting: bool) -> None:
        if self._cluster.nodes.get(node.name) is node:
            node.resting = resting
            self._cluster.refresh_offer(node)

    def next_deadline(self) -> float:
        return next((auction.deadline for auction in self.running.values()), math.inf)

    def expire(self) -> Iterator[Auction]:
        cluster = self._cluster
        while self.next_deadline() <= cluster.clock.mono:
            auction = self.running.pop(next(iter(self.running)))
            for node, bidder in auction.bidders.items():
                if not bidder.answer:
                    auction.log(cluster, "no_reply", bidder, reason=f"no answer within {DEADLINE_S} s")
                    if node.connected:
                        cluster.set_connected(node, False)
                        cluster.send(node, Introduce())
            if not auction.closed and _decide(auction, []):
                yield auction


def _bidder(candidate: Candidate, queued: QueuedJob) -> Bidder:
    node, tiebreak = candidate.entry.node, -candidate.entry.minus_tiebreak
    return Bidder(
        node, -candidate.minus_rank, tiebreak, candidate.price, node.room, queued.placed.get(node, 0)
    )


def _decide(auction: Auction, silent: list[Bidder]) -> Auction | None:
    """Close the auction, unless a node that is still silent could win."""
    bidders = auction.bidders.values()
    if all(bidder.confirms_plan() for bidder in bidders):
        for bidder in bidders:
            bidder.won = bidder.offers[: len(bidder.plan)]
    else:
        # A node's later offers count only after its earlier ones.
        nodes = auction.queued.job.spec.nodes
        most = 1 if nodes > 1 else None
        each_nodes = [[(bidder, offer) for offer in bidder.offers[:most]] for bidder in bidders]
        merged = heapq.merge(*each_nodes, key=lambda pair: (-pair[0].rank, pair[1].price, -pair[0].tiebreak))
        best = list(islice(merged, auction.tasks * nodes))
        if silent and (
            len(best) < auction.tasks * nodes
            or max((-bidder.rank, offer.price) for bidder, offer in best)
            > min((-bidder.rank, bidder.estimate) for bidder in silent)
        ):
            return None
        for bidder, offer in best:
            bidder.won.append(offer)
    auction.closed = True
    return auction

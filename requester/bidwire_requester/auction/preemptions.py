"""Stops tasks to make room, once the nodes have bid for what is to start there.

The auctions keep their hold on the room until the stopped tasks have gone, or those would come back
first. That hold lives in the leader's memory alone: a new leader gives the room out in fair order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.auction.auctions import Auction, Auctions
from bidwire_requester.auction.commit import commit
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.moves import MovePlanner
from bidwire_requester.planning.plan import Lot
from bidwire_requester.planning.preemption import Displacement, plan_preemption
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt
from bidwire_requester.state.records import Preempted
from bidwire_shared.model.node_info import OUTSIDE_USE
from bidwire_shared.model.resources import Room

MAX_MOVES = 8
# A task chooses its own grace, and must not keep the room that way.
MAX_GRACE_S = 900.0
# A review looks at so many shapes, and makes room for so many tasks.
_SHAPES, _TASKS = 64, 64
# It ends once searches for victims have looked at so many nodes and attempts in vain.
_FRUITLESS_LOOKS = 5000
# A search for moves is dear. So many may fail in a review, and each such shape then waits for its next.
_FAILED_SEARCHES = 4
_SEARCH_AGAIN_S = 30.0


@dataclass(slots=True)
class _Hold:
    """The auction is committed once these seqs have left its nodes, and the `moved` attempt has ended."""

    auction: Auction
    awaited: dict[NodeState, list[int]]
    moved: Attempt | None = None

    def awaited_attempts(self, cluster: SchedulerState) -> Iterator[Attempt]:
        for node, seqs in self.awaited.items():
            yield from filter(None, map(cluster.state.live.get(node.name, {}).get, seqs))


@dataclass(slots=True)
class _Asking:
    """The first of its `holds` is the waiting job's. `stops` has the plan's, with their nodes and shapes."""

    plan: Displacement
    holds: list[_Hold]
    stops: list[tuple[Attempt, NodeState, Shape]]


class Preemptions:
    def __init__(self, cluster: SchedulerState, auctions: Auctions, delivery: Delivery) -> None:
        self._cluster, self._auctions, self._delivery = cluster, auctions, delivery
        self._asking: list[_Asking] = []
        self.holds: list[_Hold] = []
        self._move_planner: MovePlanner | None = None
        self._searches_left = self._looks_left = 0
        # What reviews that were cut short have searched for, so that the next goes on from there.
        self._searched: set[Shape] = set()

    def review(self, may_grow_for: Callable[[Shape], bool]) -> None:
        """Call at intervals, after a scheduling pass. A new node comes before anything is stopped."""
        cluster, left = self._cluster, _TASKS
        if not (cluster.preemptible or cluster.leaving):
            return
        self._leave_withheld_gpus()
        self._move_planner, self._searches_left = None, _FAILED_SEARCHES
        self._looks_left = _FRUITLESS_LOOKS
        for shape in islice(cluster.queue.order, _SHAPES):
            if shape in cluster.queue.fresh or shape in self._searched or may_grow_for(shape):
                continue
            while left and self._auctions.may_open and (queued := shape.head()) and self._ask(queued):
                left -= 1
            cluster.queue.relist(shape)
            self._searched.add(shape)
            if self._looks_left <= 0:
                return
        self._searched.clear()

    def all_holds(self) -> list[_Hold]:
        """With those whose bids are not yet in."""
        return [*self.holds, *(hold for asking in self._asking for hold in asking.holds)]

    def _leave_withheld_gpus(self) -> None:
        cluster = self._cluster
        for node in cluster.node_index.withholding:
            reasons = node.info.withheld_gpus.items()
            withheld = {node.info.gpu_ids[device] for device, why in reasons if OUTSIDE_USE in why}
            live = (each for each in cluster.state.live[node.name].values() if not each.stop)
            there = (each for each in live if not withheld.isdisjoint(each.gpu_ids))
            if seqs := [each.seq for each in there if cluster.state.jobs[each.job].spec.is_preemptible]:
                cluster.record(Preempted(node.name, seqs, MAX_GRACE_S))
                self._delivery.send_pending(node)

    def _plan_moves(self, queued: QueuedJob) -> Displacement | None:
        cluster, shape = self._cluster, queued.shape
        has_waited = cluster.clock.wall >= queued.job.ready_at + cluster.config.reserve_after_s
        if not (has_waited and self._searches_left and cluster.clock.mono >= shape.search_moves_at):
            return None
        planner = self._move_planner = self._move_planner or MovePlanner(cluster)
        if not planner.is_enough_free(queued.request.need, shape.key.nodes):
            return None
        if not (
            plan := planner.plan(queued, MAX_MOVES - sum(hold.moved is not None for hold in self.all_holds()))
        ):
            self._searches_left -= 1
            shape.search_moves_at = cluster.clock.mono + _SEARCH_AGAIN_S
        return plan

    def _ask(self, queued: QueuedJob) -> bool:
        cluster = self._cluster
        plan, looked_at = plan_preemption(cluster, queued)
        if not (plan := plan or self._plan_moves(queued)):
            self._looks_left -= looked_at
            return False
        self._move_planner = None
        # Until the bids are in, the stops count as made, so that the next plan takes others and no more.
        stops = [(each, cluster.nodes[each.node], cluster.queue.jobs[each.job].shape) for each in plan.stops]
        for attempt, node, shape in stops:
            cluster.leaving.setdefault(node, {})[attempt.seq] = None
            cluster.queue.charge(shape, -1)
        holds = [self._open(queued, plan.lot, plan.rooms, plan, None)]
        for move in plan.moves:
            moved, node = cluster.queue.jobs[move.attempt.job], move.lot.placements[0].entry.node
            holds.append(self._open(moved, move.lot, {node: move.room}, plan, move.attempt))
        self._asking.append(_Asking(plan, holds, stops))
        return True

    def _open(
        self,
        queued: QueuedJob,
        lot: Lot,
        rooms: dict[NodeState, Room],
        plan: Displacement,
        moved: Attempt | None,
    ) -> _Hold:
        leaving = self._cluster.leaving
        awaited = {node: list(leaving.get(node, ())) if node in plan.rooms else [] for node in rooms}
        return _Hold(self._auctions.open_after_stops(queued, lot, rooms, awaited), awaited, moved)

    def settle(self) -> None:
        """Call before each scheduling pass, so that nothing else gets the room."""
        for asking in [each for each in self._asking if all(hold.auction.closed for hold in each.holds)]:
            self._asking.remove(asking)
            self._decide(asking)
        for hold in [hold for hold in self.holds if self._is_over(hold)]:
            self.holds.remove(hold)
            commit(self._cluster, self._delivery, hold.auction)

    def _decide(self, asking: _Asking) -> None:
        cluster, plan = self._cluster, asking.plan
        for attempt, node, shape in asking.stops:
            cluster.queue.charge(shape, 1)
            if attempt.yields_to is None:
                cluster.has_left(node, attempt.seq)
        # It may count on the stops of another plan, which has come to nothing.
        others = (each for each in asking.holds[0].awaited_attempts(cluster) if each not in plan.stops)
        if not all(each.stop for each in others) or not all(map(self._would_start, asking.holds)):
            for hold in asking.holds:
                for bidder in hold.auction.bidders.values():
                    bidder.won.clear()
                commit(cluster, self._delivery, hold.auction)
            return
        job = asking.holds[0].auction.queued.job
        for node in plan.rooms:
            # An earlier node's record may have stopped a member here.
            there = (each for each in plan.stops if each.node == node.name and self._is_live(each))
            if seqs := [each.seq for each in there if not each.stop]:
                cluster.record(Preempted(node.name, seqs, MAX_GRACE_S, job.id, bool(plan.moves)))
                self._delivery.send_pending(node)
        self.holds += asking.holds

    def _would_start(self, hold: _Hold) -> bool:
        """On the devices and volumes that are held for it."""
        return not hold.auction.queued.closed and all(
            [(offer.shares, offer.picks) for offer in bidder.won]
            == [(quote.shares, quote.picks) for quote in bidder.plan.values()]
            and node in self._cluster.node_index.offered
            for node, bidder in hold.auction.bidders.items()
        )

    def _is_live(self, attempt: Attempt) -> bool:
        return self._cluster.state.live.get(attempt.node, {}).get(attempt.seq) is attempt

    def _is_over(self, hold: _Hold) -> bool:
        if hold.auction.queued.closed or any(map(self._is_gone, hold.awaited)):
            return True
        is_clear = all(node.claims.keys().isdisjoint(seqs) for node, seqs in hold.awaited.items())
        return is_clear and not (hold.moved and self._is_live(hold.moved))

    def _is_gone(self, node: NodeState) -> bool:
        cluster = self._cluster
        if cluster.nodes.get(node.name) is not node:
            return True
        return cluster.stored(node).draining or cluster.stored(node).lost_at is not None

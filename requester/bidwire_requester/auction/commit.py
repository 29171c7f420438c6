"""Turns a closed auction into one record, after checking its winners against the cluster as it is now."""

from msgspec.structs import replace

from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.auction.auctions import DEADLINE_S, Auction, Bidder
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import ranges
from bidwire_requester.state.records import Awarded, Placed
from bidwire_shared.model.resources import suits
from bidwire_shared.protocol.messages import Bid, Decline, Grant
from bidwire_shared.protocol.offers import offer_details


def commit(cluster: SchedulerState, delivery: Delivery, auction: Auction) -> None:
    queued, job, output = auction.queued, auction.queued.job, cluster.output
    if auction.stopping is None:
        output.auction_times.append(cluster.clock.mono - (auction.deadline - DEADLINE_S))
    held = {node: node.room for node in auction.bidders}
    indices = _release(cluster, auction)
    awards = []
    for bidder, grants in _winners(cluster, auction, indices):
        node = bidder.node
        awards.append(Awarded(job.id, node.name, cluster.stored(node).last_seq + 1, grants))
        if auction.prefetch_queue:
            auction.log(cluster, "awarded", bidder, **offer_details([], len(grants), ()))
        else:
            queued.declines.pop(node, None)
            details = offer_details(bidder.won[: len(grants)], 0, node.info.gpu_ids)
            auction.log(cluster, "awarded", bidder, **details)
        first_runs = sum(grant.number == job.numbered_after + 1 and not grant.rank for grant in grants)
        output.waits += [max(cluster.clock.wall - job.ready_at, 0)] * first_runs
    if awards:
        cluster.record(Placed(awards))
        for award in awards:
            delivery.send_award(award)
    if auction.index in job.again and auction.index is not None and not queued.closed:
        queued.make_due(auction.index)
    elif auction.index is not None:
        queued.due.pop(auction.index, None)
    # Room that was held for nothing is open again, also to this job's own shape.
    for node, bidder in auction.bidders.items():
        cluster.node_index.moved(node, gained=node.room != held[node] and bool(bidder.plan))
    cluster.queue.wake(queued)


def _winners(
    cluster: SchedulerState, auction: Auction, indices: list[int]
) -> list[tuple[Bidder, list[Grant]]]:
    queued, node_index, nodes = auction.queued, cluster.node_index, auction.queued.job.spec.nodes
    grant = _prefetched if auction.prefetch_queue else _granted
    winners = [
        (bidder, grants)
        for node, bidder in auction.bidders.items()
        # Its labels may have changed since it was asked.
        if node in node_index.offered and node_index.rank(queued.request, node) >= 0
        # Each member is granted the same task.
        if (grants := grant(cluster, auction, bidder, indices if nodes == 1 else indices.copy()))
    ]
    if nodes == 1:
        return winners
    if len(winners) < nodes or len({bidder.node.info.pool for bidder, _ in winners}) > 1:
        return []
    winners.sort(key=lambda winner: winner[0].node.name)
    return [(bidder, [replace(grants[0], rank=rank)]) for rank, (bidder, grants) in enumerate(winners)]


def _release(cluster: SchedulerState, auction: Auction) -> list[int]:
    """Give back what the auction held. Returns the indices of its tasks that still wait."""
    queued, job = auction.queued, auction.queued.job
    for node, bidder in auction.bidders.items():
        for key in bidder.plan:
            node.release(key)
            del cluster.planned[key]
        if bidder.plan:
            cluster.queue.count_placed(queued, node, -len(bidder.plan))
    if auction.prefetch_queue:
        auction.prefetch_queue.asked -= auction.tasks
    if auction.index is None:
        queued.planned -= auction.tasks
        return [] if queued.closed else ranges.first(job.unstarted, auction.tasks)
    return [auction.index] if auction.index in job.again and not queued.closed else []


def _granted(cluster: SchedulerState, auction: Auction, bidder: Bidder, indices: list[int]) -> list[Grant]:
    """For the winning offers that the node has room for, taking their tasks out of `indices`."""
    node, queued, job = bidder.node, auction.queued, auction.queued.job
    if indices and auction.index is not None and not queued.kind.may_run(job.tasks[auction.index], node.name):
        return []
    need, grants = job.spec.resources, []
    # A later preemption's hold counts on attempts that have yet to leave, and not on this one's room.
    room = node.room if auction.stopping is None else node.unused_room()
    offers = bidder.won[: cluster.suspensions.most_tasks(queued, node)] if bidder.won else []
    for offer in offers[: len(indices)]:
        if not (
            room.holds(need, offer.shares, offer.picks) and suits(node.info.hardware, need, offer.shares)
        ):
            break
        room = room.take(need, offer.shares, offer.picks)
        index = indices.pop(0)
        ids = tuple(node.info.volume_ids[at] for at in offer.picks) if offer.picks else ()
        grants.append(Grant(index, job.next_number(index), offer.shares, volume_ids=ids))
    is_unfit = not grants and bidder.plan and indices and (offers or not bidder.offers)
    if is_unfit and isinstance(bidder.answer, Bid):
        cluster.queue.back_off(
            queued, node, Decline(0, "its bid did not fit the room that it has", busy=True)
        )
    return grants


def _prefetched(cluster: SchedulerState, auction: Auction, bidder: Bidder, indices: list[int]) -> list[Grant]:
    is_at_work = auction.queued.job.spec.resources in bidder.node.prefetch_queues
    tasks = bidder.answer.follow_on if isinstance(bidder.answer, Bid) and is_at_work else 0
    first = auction.queued.job.numbered_after + 1
    return [Grant(index, first, (), True) for index in indices[:tasks]]

"""Offers nodes that are getting through short tasks a few more, to start as those end."""

from itertools import islice

from requester.auction.auctions import Auctions
from requester.nodes.node_state import Lane, Peer
from requester.queue.waiting import Shape, Ticket
from requester.scheduler_state import Books
from shared.messages import MAX_AUCTION_TASKS

FOLLOW_ON_S = 0.02
_MAX_PER_SLOT = 32
_HUNGER_S = 0.05
_MAX_SHAPES_AHEAD = 32


def is_short(shape: Shape) -> bool:
    """Whether its tasks need no GPU, and have lately taken so little time that round trips matter."""
    return (shape.runtime_s or FOLLOW_ON_S) * 2 <= FOLLOW_ON_S and not shape.terms.need.gpu_count


def feed(books: Books, auctions: Auctions) -> None:
    """Call when no node has room for anything that waits."""
    shapes, books.queue.feeding = books.queue.feeding, {}
    for shape in shapes:
        hungry, shape.hungry = shape.hungry, {}
        if not is_short(shape):
            continue
        runtime_s = max(shape.runtime_s or 0, FOLLOW_ON_S / _MAX_PER_SLOT)
        for peer, since in hungry.items():
            if books.now.mono - since > _HUNGER_S or not _is_next_on(books, peer, shape):
                continue
            if lane := peer.lanes.get(shape.terms.need):
                _top_up(books, auctions, peer, lane, shape, int(FOLLOW_ON_S / runtime_s))
            else:
                # Its last task has ended, so there is nothing to follow until the next is awarded.
                shape.hungry[peer], books.queue.feeding[shape] = since, None


def _is_next_on(books: Books, peer: Peer, shape: Shape) -> bool:
    """Whether no job of another shape would be served first with the room that this node frees."""
    if peer in books.market.seats and peer not in books.reserved:
        for _, other in islice(books.queue.order, _MAX_SHAPES_AHEAD):
            if books.market.merit(other.terms, peer) >= 0:
                if other is shape:
                    return True
                if (head := other.head()) and head.wants(peer):
                    return False
    return False


def _may_follow(ticket: Ticket) -> bool:
    """Only plain tasks: none that has to be counted, compared or prepared before it starts."""
    spec = ticket.job.spec
    staged = spec.engine != "process" or spec.inputs or spec.outputs or spec.verify
    return spec.type == "batch" and spec.pools is None and not (staged or ticket.limit or ticket.due)


def _top_up(books: Books, auctions: Auctions, peer: Peer, lane: Lane, shape: Shape, per_slot: int) -> None:
    depth = min(lane.slots * per_slot, MAX_AUCTION_TASKS)
    wanted = depth - len(lane.behind) - lane.asked
    if wanted * 3 < depth:
        return
    while wanted and (ticket := shape.head()) and _may_follow(ticket) and peer not in ticket.declines:
        if books.health.most_tasks(ticket, peer) is not None:
            break
        tasks = min(wanted, ticket.unplanned)
        auctions.open_follow_on(ticket, peer, lane, tasks)
        wanted -= tasks
        books.queue.relist(shape)
        if not _is_next_on(books, peer, shape):
            break

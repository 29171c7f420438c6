"""Keeps a node for a starved shape until it has room, and says who may use the node meanwhile."""

import math
from collections.abc import Iterator
from itertools import islice

from requester.nodes.node_state import Peer
from requester.planning.forecast import MAX_RESERVATIONS, Forecast, Tenant, forecast, outgrows, yields_to
from requester.planning.history import histories, next_task
from requester.planning.pools import full_pools
from requester.queue.waiting import Shape, Ticket, longest_run_s
from requester.ranking.chain import rank_node
from requester.scheduler_state import Books
from shared.resources import Resources

# A review stops after looking at this many shapes and nodes, and forecasts only the emptiest nodes.
_BUDGET = 10_000
_FORECASTS = 32
_NODES_PER_S = 500
_MAX_DOUBLINGS = 7


def forecast_on(books: Books, peer: Peer, need: Resources) -> Forecast | None:
    """In wall time. None if services that never end are in the way."""
    now, live = books.now.wall, books.state.live[peer.name]
    tenants = []
    for key, claim in peer.claims.items():
        if not (attempt := live.get(key)):  # An open auction's.
            tenants.append(Tenant(now, *claim))
            continue
        spec = books.state.jobs[attempt.job].spec
        if attempt.stop:
            tenants.append(Tenant(now + spec.kill_grace_s, *claim))
        elif spec.timeout_s or not spec.keeps_running:
            tenants.append(Tenant((attempt.started_at or now) + longest_run_s(spec), *claim))
    return forecast(peer.info.hardware, peer.room, need, tenants, now)


def closed_to(books: Books, ticket: Ticket) -> list[Peer]:
    """The reserved nodes where the job's next task could delay the shape that they are kept for."""
    closed, shape = [], ticket.shape
    for peer, starved in books.reserved.items():
        if (holder := starved.shape) is shape or holder.listed_at is None:
            continue
        if yields_to(ticket.turn, shape.terms.need, holder.listed_at, holder.terms.need):
            found = forecast_on(books, peer, holder.terms.need) if shape.longest_s < math.inf else None
            if not (found and found.admits(books.now.wall + shape.longest_s)):
                closed.append(peer)
    return closed


def takers(books: Books, ticket: Ticket, among: list[Peer] | None = None) -> Iterator[Peer]:
    """The nodes that would be given the job's next task if they had room."""
    market, terms = books.market, ticket.terms
    history, full = histories(books, ticket, next_task(ticket)), full_pools(ticket)
    suspended = books.health.reasons(ticket)
    for peer in market.suitable(terms) if among is None else among:
        if peer not in market.seats or peer in suspended or peer.info.pool in full or not ticket.wants(peer):
            continue
        if _may_decline_again(books, ticket, peer) or market.merit(terms, peer) < 0:
            continue
        if peer not in history or not rank_node(terms.demand, peer.info, history[peer]).exclusion:
            yield peer


def _may_decline_again(books: Books, ticket: Ticket, peer: Peer) -> bool:
    """A full node is not asked, so only a reservation finds out. That idles it, so each try waits longer."""
    if not (declined := ticket.declines.get(peer)):
        return False
    pause_s = books.config.reserve_after_s * 2.0 ** min(declined.times, _MAX_DOUBLINGS)
    return books.now.mono < declined.until + pause_s


def soonest(books: Books, peers: list[Peer], need: Resources) -> tuple[Forecast, Peer] | None:
    """The node that will have room first, as far as a look at the emptiest tells."""
    peers = sorted(peers, key=lambda peer: (-sum(peer.room.gpu_milli) * need.gpu_count, -peer.room.cpu_milli))
    found = ((its, peer) for peer in peers if (its := forecast_on(books, peer, need)))
    return min(islice(found, _FORECASTS), key=lambda pair: pair[0], default=None)


def review(books: Books, period_s: float) -> None:
    """Call every `period_s`. A node is reserved at the last review before a shape's patience is up."""
    for peer, holder in list(books.reserved.items()):
        if (
            holder.wanted
            and any(takers(books, holder, [peer]))
            and forecast_on(books, peer, holder.terms.need)
        ):
            # What may backfill it changes with the time.
            books.market.moved(peer, gained=True)
        else:
            books.release_reservation(peer)
    patience_s, work = books.config.reserve_after_s - period_s, 0
    for _, shape in books.queue.order:
        if len(books.reserved) >= MAX_RESERVATIONS or (work := work + 1) > _BUDGET:
            break
        if books.now.mono < max(shape.awarded_at + patience_s, shape.review_at):
            continue
        starved = [ticket for ticket in shape.front() if books.now.wall >= ticket.job.ready_at + patience_s]
        if starved and not _follows_one(books, shape):
            work += _reserve(books, starved)


def _follows_one(books: Books, shape: Shape) -> bool:
    """Whether it has a node, or competes for one with an earlier shape, which must then start first."""
    assert shape.listed_at
    return any(
        holder.shape.listed_at
        and holder.shape.listed_at <= shape.listed_at
        and books.market.merit(shape.terms, peer) >= 0
        for peer, holder in books.reserved.items()
    )


def _reserve(books: Books, starved: list[Ticket]) -> int:
    """For the first of these equal jobs that some node would take. Returns how many nodes it looked at."""
    looked_at = 0
    for ticket in starved:
        peers = list(takers(books, ticket))
        looked_at += len(peers) + len(ticket.declines)
        if peers:
            break
    need = ticket.terms.need
    crowded = [
        p for p in peers if p not in books.reserved and any(outgrows(need, other) for other in p.lanes)
    ]
    if found := soonest(books, crowded, need):
        books.reserved[found[1]] = ticket
        books.note("info", "node reserved", node=found[1].name, job=ticket.job.id)
    else:
        ticket.shape.review_at = books.now.mono + looked_at / _NODES_PER_S
    return looked_at + len(books.market.kinds)

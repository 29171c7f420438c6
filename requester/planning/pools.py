"""The pools as they stand: their capacity, their weights, and each one's part of a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from requester.nodes.market import Terms
from requester.nodes.node_state import Peer
from requester.planning.pool_split import PoolTerms, capacity_weights
from requester.queue.waiting import Ticket
from requester.scheduler_state import Books
from shared.job import PoolShare
from shared.resources import WHOLE_GPU, Room, whole_room
from shared.views import Amounts, PoolView

_ANY_SHARE = PoolShare()


def _amount(room: Room, gpu: bool) -> int:
    return sum(milli for milli in room.gpu_milli if milli > 0) if gpu else max(room.cpu_milli, 0)


def full_pools(ticket: Ticket) -> list[str]:
    """Those that have as many of the job's tasks as it allows them."""
    limited = {name: its.max for name, its in (ticket.job.spec.pools or {}).items() if its.max is not None}
    return [name for name, most in limited.items() if ticket.by_pool.get(name, 0) >= most]


def terms_in(books: Books, terms: Terms, pool: str) -> Terms:
    return books.market.terms(replace(terms.demand, pools=(pool,)), terms.placement)


def pool_terms(books: Books, ticket: Ticket, current: Mapping[str, int]) -> dict[str, PoolTerms]:
    """What the split needs of each pool that has a task of the job, or a node on offer that suits it."""
    market, terms, shares = books.market, ticket.terms, ticket.job.spec.pools or {}
    need = terms.need
    gpu = bool(need.gpu_count)
    # The job's own tasks count as free, or its weights would drift as it grows and shrinks.
    each = (need.gpu_milli or WHOLE_GPU) if gpu else need.cpu_milli
    free = Counter({pool: tasks * each for pool, tasks in current.items()})
    capacity = Counter(dict.fromkeys(current, 0))
    for cell in market.cells.values():
        if terms.by_name:
            nodes = sum(market.merit(terms, seat.peer) >= 0 for seat in cell.seats)
        else:
            nodes = len(cell.seats) if cell.kind.merit(terms) >= 0 else 0
        if nodes:
            pool, hardware = cell.kind.info.pool, cell.kind.info.hardware
            capacity[pool] += nodes * (len(hardware.gpus) * WHOLE_GPU if gpu else hardware.cpu_milli)
            free[pool] += nodes * _amount(cell.room, gpu)
    weights = capacity_weights(capacity, free)
    found = {}
    for pool in sorted(capacity):
        # A node that moves to a pool which the job does not name takes its tasks along, and gets no more.
        share = shares.get(pool) or (PoolShare(0, max=current[pool]) if shares else _ANY_SHARE)
        weight = weights[pool] if share.weight is None else share.weight
        found[pool] = PoolTerms(weight, share.min, share.max, current.get(pool, 0))
    return found


def known_pools(books: Books) -> set[str]:
    return {peer.info.pool for peer in books.peers.values()} | books.config.pools.keys()


def amounts(*rooms: Room) -> Amounts:
    return Amounts(
        sum(_amount(room, gpu=False) for room in rooms),
        sum(max(room.memory_bytes, 0) for room in rooms),
        sum(max(room.disk_bytes, 0) for room in rooms),
        sum(_amount(room, gpu=True) for room in rooms),
    )


def pool_views(books: Books) -> list[PoolView]:
    """Lost nodes are left out. Only nodes on offer have anything free, or count towards a weight."""
    members: defaultdict[str, list[Peer]] = defaultdict(list)
    for peer in books.peers.values():
        if books.node(peer).lost_at is None:
            members[peer.info.pool].append(peer)
    names = sorted(known_pools(books))
    offered = {name: [peer for peer in members[name] if peer in books.market.seats] for name in names}
    size = {name: amounts(*(whole_room(peer.info.hardware) for peer in offered[name])) for name in names}
    free = {name: amounts(*(peer.unused_room() for peer in offered[name])) for name in names}

    def weights(field: str) -> dict[str, int]:
        capacity = {name: amount for name in names if (amount := getattr(size[name], field))}
        return capacity_weights(capacity, {name: getattr(free[name], field) for name in capacity})

    by_cpu, by_gpu = weights("cpu_milli"), weights("gpu_milli")
    return [
        PoolView(
            name=name,
            nodes=len(members[name]),
            total=amounts(*(whole_room(peer.info.hardware) for peer in members[name])),
            free=free[name],
            weight=by_cpu.get(name, 0),
            gpu_weight=by_gpu.get(name, 0),
            autoscale=books.autoscaler.view(name),
        )
        for name in names
    ]

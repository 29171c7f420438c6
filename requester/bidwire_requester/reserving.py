"""Keeps a node for a shape that smaller tasks would otherwise starve, until the node has room for it.

A task across nodes has all of its nodes kept, as one reservation.
A reservation lives only in the leader's memory. It binds no node, so a new leader works it out again.
"""

import math
from collections.abc import Container, Iterable

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.forecast import MAX_RESERVATIONS, outgrows
from bidwire_requester.planning.gang_reservations import exchanges, going_before, nodes_to_reserve
from bidwire_requester.planning.reservations import forecast_on, soonest, willing_nodes
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState

# A review stops after looking at this many shapes and nodes.
_BUDGET = 10_000
_NODES_PER_S = 500


def review_reservations(cluster: SchedulerState, period_s: float) -> None:
    """Call every `period_s`. A node is reserved at the last review before a shape's patience is up."""
    for holder in dict.fromkeys(cluster.reserved.values()):
        _keep_or_release(cluster, holder)
    patience_s, work = cluster.config.reserve_after_s - period_s, 0
    # The shapes that are no later in the queue than the present one.
    seen: dict[Shape, None] = {}
    for shape in cluster.queue.order:
        seen[shape] = None
        if (work := work + 1) > _BUDGET:
            break
        if not shape.allowed or cluster.clock.mono < max(shape.awarded_at + patience_s, shape.review_at):
            continue
        if _is_behind_a_reservation(cluster, shape, seen):
            continue
        if len(set(cluster.reserved.values())) >= MAX_RESERVATIONS:
            break
        # The clock may have been set back since.
        starved = [
            each for each in shape.front() if abs(cluster.clock.wall - each.job.ready_at) >= patience_s
        ]
        if starved:
            work += _reserve(cluster, starved, seen, patience_s)


def follow_openings(cluster: SchedulerState) -> None:
    """Call before a pass. A task across nodes keeps the first that come free, and lets others go for them."""
    for holder in dict.fromkeys(cluster.reserved.values()) if cluster.node_index.opened else ():
        if holder.shape.key.nodes > 1:
            for old, new in list(exchanges(cluster, holder, cluster.node_index.opened)):
                cluster.unreserve(old)
                cluster.reserved[new] = holder


def _keep_or_release(cluster: SchedulerState, holder: QueuedJob) -> None:
    nodes, shape = cluster.reserved_for(holder), holder.shape
    willing = willing_nodes(cluster, holder, nodes) if holder.wanted and shape.allowed else ()
    forecasts = [ahead for node in willing if (ahead := forecast_on(cluster, node, shape.request.need))]
    if len(forecasts) < len(nodes) or len({node.info.pool for node in nodes}) > 1:
        cluster.release_reservation(nodes[0])
        return
    shape.room_by = min(shape.room_by, max(ahead.room_at for ahead in forecasts))
    for node in nodes:
        # What may backfill it changes with the time.
        cluster.node_index.moved(node, gained=True)


def _is_behind_a_reservation(cluster: SchedulerState, shape: Shape, seen: Container[Shape]) -> bool:
    """Whether it has a node, or competes for one with an earlier shape, which must then start first."""
    if shape.key.nodes > 1:
        return any(holder.shape is shape for holder in cluster.reserved.values())
    return any(
        holder.shape in seen and cluster.node_index.rank(shape.request, node) >= 0
        for node, holder in cluster.reserved.items()
    )


def _reserve(
    cluster: SchedulerState, starved: list[QueuedJob], seen: Iterable[Shape], patience_s: float
) -> int:
    """For the first of these equal jobs that some node would take. Returns how many nodes it looked at."""
    looked_at = 0
    for queued in starved:
        nodes = list(willing_nodes(cluster, queued))
        looked_at += len(nodes) + len(queued.declines)
        if nodes:
            break
    if queued.shape.key.nodes == 1:
        chosen = _node_to_reserve(cluster, queued, nodes)
    else:
        chosen = nodes_to_reserve(cluster, queued, nodes, going_before(cluster, queued, seen, patience_s))
    for node in chosen:
        cluster.release_reservation(node)
    for node in chosen:
        cluster.reserved[node] = queued
        cluster.note("info", "node reserved", node=node.name, job=queued.job.id)
    queued.shape.room_by = math.inf
    if not chosen:
        queued.shape.review_at = cluster.clock.mono + looked_at / _NODES_PER_S
    return looked_at + len(cluster.node_index.node_classes)


def _node_to_reserve(cluster: SchedulerState, queued: QueuedJob, nodes: list[NodeState]) -> list[NodeState]:
    need = queued.request.need
    crowded = [
        p
        for p in nodes
        if p not in cluster.reserved and any(outgrows(need, other) for other in p.prefetch_queues)
    ]
    return [found[1]] if (found := soonest(cluster, crowded, need)) else []

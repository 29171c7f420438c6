"""Keeps a node for a shape that smaller tasks would otherwise starve, until the node has room for it."""

from bidwire_requester.planning.forecast import MAX_RESERVATIONS, outgrows
from bidwire_requester.planning.reservations import forecast_on, soonest, willing_nodes
from bidwire_requester.queue.lines import SortKey
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState

# A review stops after looking at this many shapes and nodes.
_BUDGET = 10_000
_NODES_PER_S = 500


def review_reservations(cluster: SchedulerState, period_s: float) -> None:
    """Call every `period_s`. A node is reserved at the last review before a shape's patience is up."""
    for node, holder in list(cluster.reserved.items()):
        if (
            holder.wanted
            and holder.shape.allowed
            and any(willing_nodes(cluster, holder, [node]))
            and forecast_on(cluster, node, holder.request.need)
        ):
            # What may backfill it changes with the time.
            cluster.node_index.moved(node, gained=True)
        else:
            cluster.release_reservation(node)
    patience_s, work = cluster.config.reserve_after_s - period_s, 0
    for shape in cluster.queue.order:
        if len(cluster.reserved) >= MAX_RESERVATIONS or (work := work + 1) > _BUDGET:
            break
        if not shape.allowed or cluster.clock.mono < max(shape.awarded_at + patience_s, shape.review_at):
            continue
        if _is_behind_a_reservation(cluster, shape):
            continue
        starved = [
            queued for queued in shape.front() if cluster.clock.wall >= queued.job.ready_at + patience_s
        ]
        if starved:
            work += _reserve(cluster, starved)


def _is_behind_a_reservation(cluster: SchedulerState, shape: Shape) -> bool:
    """Whether it has a node, or competes for one with an earlier shape, which must then start first."""

    def place(its: Shape) -> tuple[float, SortKey | None]:
        return cluster.queue.order.score(its.owners_line), its.listed_under

    return any(
        holder.shape.listed_under
        and place(holder.shape) <= place(shape)
        and cluster.node_index.rank(shape.request, node) >= 0
        for node, holder in cluster.reserved.items()
    )


def _reserve(cluster: SchedulerState, starved: list[QueuedJob]) -> int:
    """For the first of these equal jobs that some node would take. Returns how many nodes it looked at."""
    looked_at = 0
    for queued in starved:
        nodes = list(willing_nodes(cluster, queued))
        looked_at += len(nodes) + len(queued.declines)
        if nodes:
            break
    need = queued.request.need
    crowded = [
        p
        for p in nodes
        if p not in cluster.reserved and any(outgrows(need, other) for other in p.prefetch_queues)
    ]
    if found := soonest(cluster, crowded, need):
        cluster.reserved[found[1]] = queued
        cluster.note("info", "node reserved", node=found[1].name, job=queued.job.id)
    else:
        queued.shape.review_at = cluster.clock.mono + looked_at / _NODES_PER_S
    return looked_at + len(cluster.node_index.node_classes)

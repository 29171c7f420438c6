"""Keeps a node for a starved shape until it has room, and says who may use the node meanwhile."""

import math
from collections.abc import Iterator
from itertools import islice

from requester.nodes.node_state import NodeState
from requester.planning.forecast import MAX_RESERVATIONS, Forecast, Occupant, forecast, outgrows, yields_to
from requester.planning.history import histories, next_task
from requester.planning.pools import full_pools
from requester.queue.waiting import QueuedJob, Shape, longest_run_s
from requester.ranking.chain import rank_node
from requester.scheduler_state import SchedulerState
from shared.resources import Resources

# A review stops after looking at this many shapes and nodes, and forecasts only the emptiest nodes.
_BUDGET = 10_000
_FORECASTS = 32
_NODES_PER_S = 500
_MAX_DOUBLINGS = 7


def forecast_on(cluster: SchedulerState, node: NodeState, need: Resources) -> Forecast | None:
    """In wall time. None if services that never end are in the way."""
    now, live = cluster.now.wall, cluster.state.live[node.name]
    occupants = []
    for key, claim in node.claims.items():
        if not (attempt := live.get(key)):  # An open auction's.
            occupants.append(Occupant(now, *claim))
            continue
        spec = cluster.state.jobs[attempt.job].spec
        if attempt.stop:
            occupants.append(Occupant(now + spec.kill_grace_s, *claim))
        elif spec.timeout_s or not spec.keeps_running:
            occupants.append(Occupant((attempt.started_at or now) + longest_run_s(spec), *claim))
    return forecast(node.info.hardware, node.room, need, occupants, now)


def closed_to(cluster: SchedulerState, queued: QueuedJob) -> list[NodeState]:
    """The reserved nodes where the job's next task could delay the shape that they are kept for."""
    closed, shape = [], queued.shape
    for node, starved in cluster.reserved.items():
        if (holder := starved.shape) is shape or holder.listed_at is None:
            continue
        if yields_to(queued.turn, shape.request.need, holder.listed_at, holder.request.need):
            found = forecast_on(cluster, node, holder.request.need) if shape.longest_s < math.inf else None
            if not (found and found.admits(cluster.now.wall + shape.longest_s)):
                closed.append(node)
    return closed


def takers(
    cluster: SchedulerState, queued: QueuedJob, among: list[NodeState] | None = None
) -> Iterator[NodeState]:
    """The nodes that would be given the job's next task if they had room."""
    market, request = cluster.market, queued.request
    history, full = histories(cluster, queued, next_task(queued)), full_pools(queued)
    suspended = cluster.health.reasons(queued)
    for node in market.suitable(request) if among is None else among:
        if (
            node not in market.offered
            or node in suspended
            or node.info.pool in full
            or not queued.wants(node)
        ):
            continue
        if _may_decline_again(cluster, queued, node) or market.rank(request, node) < 0:
            continue
        if node not in history or not rank_node(request.demand, node.info, history[node]).exclusion:
            yield node


def _may_decline_again(cluster: SchedulerState, queued: QueuedJob, node: NodeState) -> bool:
    """A full node is not asked, so only a reservation finds out. That idles it, so each try waits longer."""
    if not (declined := queued.declines.get(node)):
        return False
    pause_s = cluster.config.reserve_after_s * 2.0 ** min(declined.times, _MAX_DOUBLINGS)
    return cluster.now.mono < declined.until + pause_s


def soonest(
    cluster: SchedulerState, nodes: list[NodeState], need: Resources
) -> tuple[Forecast, NodeState] | None:
    """The node that will have room first, as far as a look at the emptiest tells."""
    nodes = sorted(nodes, key=lambda node: (-sum(node.room.gpu_milli) * need.gpu_count, -node.room.cpu_milli))
    found = ((its, node) for node in nodes if (its := forecast_on(cluster, node, need)))
    return min(islice(found, _FORECASTS), key=lambda pair: pair[0], default=None)


def review(cluster: SchedulerState, period_s: float) -> None:
    """Call every `period_s`. A node is reserved at the last review before a shape's patience is up."""
    for node, holder in list(cluster.reserved.items()):
        if (
            holder.wanted
            and any(takers(cluster, holder, [node]))
            and forecast_on(cluster, node, holder.request.need)
        ):
            # What may backfill it changes with the time.
            cluster.market.moved(node, gained=True)
        else:
            cluster.release_reservation(node)
    patience_s, work = cluster.config.reserve_after_s - period_s, 0
    for _, shape in cluster.queue.order:
        if len(cluster.reserved) >= MAX_RESERVATIONS or (work := work + 1) > _BUDGET:
            break
        if cluster.now.mono < max(shape.awarded_at + patience_s, shape.review_at):
            continue
        starved = [queued for queued in shape.front() if cluster.now.wall >= queued.job.ready_at + patience_s]
        if starved and not _follows_one(cluster, shape):
            work += _reserve(cluster, starved)


def _follows_one(cluster: SchedulerState, shape: Shape) -> bool:
    """Whether it has a node, or competes for one with an earlier shape, which must then start first."""
    assert shape.listed_at
    return any(
        holder.shape.listed_at
        and holder.shape.listed_at <= shape.listed_at
        and cluster.market.rank(shape.request, node) >= 0
        for node, holder in cluster.reserved.items()
    )


def _reserve(cluster: SchedulerState, starved: list[QueuedJob]) -> int:
    """For the first of these equal jobs that some node would take. Returns how many nodes it looked at."""
    looked_at = 0
    for queued in starved:
        nodes = list(takers(cluster, queued))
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
        queued.shape.review_at = cluster.now.mono + looked_at / _NODES_PER_S
    return looked_at + len(cluster.market.node_classes)

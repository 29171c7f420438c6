"""Which node would have room for a starved job first, and who may use a reserved node meanwhile."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from bidwire_requester.kinds import kind_of
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.forecast import Forecast, Occupant, fits_after, forecast, outgrows, yields_to
from bidwire_requester.planning.history import histories, next_task
from bidwire_requester.planning.pools import full_pools
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.ranking.chain import rank_node
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import Resources, Room

# Only so many of the emptiest nodes get a forecast.
_FORECASTS = 32
_MAX_DOUBLINGS = 7


def forecast_on(cluster: SchedulerState, node: NodeState, need: Resources) -> Forecast | None:
    """In wall time. None if tasks that never end are in the way. A filler is never in the way."""
    now, live = cluster.clock.wall, cluster.state.live[node.name]
    occupants, room, fillers = [], node.room, cluster.fillers.get(node, ())
    for key, claim in node.claims.items():
        if key in fillers:
            room = room.give(*claim)
            continue
        attempt = live.get(key)
        spec = (cluster.state.jobs[attempt.job] if attempt else cluster.planned[key][1]).spec
        started_at = attempt and attempt.started_at
        if attempt and attempt.stop:
            occupants.append(Occupant(now + spec.kill_grace_s, *claim))
        elif spec.timeout_s or not kind_of(spec).restarts:
            occupants.append(Occupant((started_at or now) + spec.longest_hold_s(bool(started_at)), *claim))
    return forecast(node.info.hardware, room, need, occupants, now)


def reserved_against(cluster: SchedulerState, queued: QueuedJob) -> dict[NodeState, Callable[[Room], bool]]:
    """The nodes where the job's next task could delay the shape that they are kept for.

    Each comes with a test of the room that the task would leave, which passes if it fits beside that shape.
    """
    found: dict[NodeState, Callable[[Room], bool]] = {}
    for starved in dict.fromkeys(cluster.reserved.values()):
        if must_yield(cluster, queued, starved):
            kept_for, never = starved.request.need, Forecast(math.inf, [])
            each = {
                node: forecast_on(cluster, node, kept_for) or never for node in cluster.reserved_for(starved)
            }
            # A task across nodes starts when the last of them has room.
            ahead = max(each.values(), key=lambda its: its.distance)
            # It would be stopped again at once if the reserved job had nothing else to wait for.
            may_fill = queued.shape.key.is_preemptible and ahead.awaited
            ends_by = cluster.clock.wall + queued.shape.key.longest_s
            if not (may_fill or (ahead.admits(ends_by) and ends_by <= starved.shape.room_by)):
                for node, its in each.items():
                    found[node] = partial(fits_after, node.info.hardware, kept_for, its.awaited)
    return found


def is_smaller(shape: Shape, than: Shape) -> bool:
    """Whether the room that one of its tasks leaves may be too little for the other's."""
    return shape.key.nodes < than.key.nodes or outgrows(than.request.need, shape.request.need)


def must_yield(cluster: SchedulerState, queued: QueuedJob, starved: QueuedJob) -> bool:
    """Whether the job must respect a node that is reserved for the other's shape.

    Another owner need not if, with this task, they would still hold no more than the reserving one.
    A task across nodes allows no such exception, or it might never have all at once. Instead, it reserves
    only when it is its owner's turn.
    """
    shape, holder = queued.shape, starved.shape
    # A job that leaves room unused is unlisted for the rest of the pass. Across nodes, it still waits.
    place = holder.listed_under or (holder.key.nodes > 1 and starved.wanted and starved.sort_key)
    if holder is shape or not place:
        return False
    mine, theirs = shape.owners_line.owner, holder.owners_line.owner
    if mine is theirs:
        return yields_to(queued.sort_key, place, is_smaller(shape, holder))
    if mine is None or theirs is None:
        return theirs is None
    if holder.key.nodes > 1:
        return True
    share, of_gpus = cluster.queue.shares.share, holder.owners_line.of_gpus
    # A task without GPUs adds nothing to that share, though its CPUs may be what the other waits for.
    of_gpus = of_gpus and shape.owners_line.of_gpus
    return share(mine, mine.held.plus(shape.use, shape.key.nodes), of_gpus) > share(
        theirs, theirs.held, of_gpus
    )


def willing_nodes(
    cluster: SchedulerState, queued: QueuedJob, among: list[NodeState] | None = None
) -> Iterator[NodeState]:
    """The nodes that would be given the job's next task if they had room."""
    node_index, request = cluster.node_index, queued.request
    history, full = histories(cluster, queued, next_task(queued)), full_pools(queued)
    suspended = cluster.suspensions.reasons(queued)

    def is_willing(node: NodeState) -> bool:
        if not queued.wants(node) or node in suspended or node.info.pool in full:
            return False
        if _may_decline_again(cluster, queued, node):
            return False
        return node not in history or not rank_node(request.demand, node.info, history[node]).exclusion

    nodes = filter(node_index.offered.__contains__, node_index.suitable(request) if among is None else among)
    suited = nodes if among is None else (node for node in nodes if node_index.rank(request, node) >= 0)
    is_plain = queued.pins is None and not (history or full or suspended or queued.declines)
    return suited if is_plain else filter(is_willing, suited)


def _may_decline_again(cluster: SchedulerState, queued: QueuedJob, node: NodeState) -> bool:
    """A full node is not asked, so only a reservation finds out. That idles it, so each try waits longer."""
    if not (declined := queued.declines.get(node)):
        return False
    pause_s = cluster.config.reserve_after_s * 2.0 ** min(declined.times, _MAX_DOUBLINGS)
    return cluster.clock.mono < declined.until + pause_s


def soonest(
    cluster: SchedulerState, nodes: list[NodeState], need: Resources
) -> tuple[Forecast, NodeState] | None:
    """The node that will have room first, as far as a look at the emptiest tells."""
    nodes = sorted(nodes, key=lambda node: (-sum(node.room.gpu_milli) * need.gpu_count, -node.room.cpu_milli))
    found = ((its, node) for node in nodes if (its := forecast_on(cluster, node, need)))
    return min(islice(found, _FORECASTS), key=lambda pair: pair[0].distance, default=None)

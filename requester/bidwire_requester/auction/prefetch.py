"""Offers nodes that are getting through short tasks a few more, to start as those end."""

from itertools import islice

from bidwire_requester.auction.auctions import Auctions
from bidwire_requester.nodes.node_state import NodeState, PrefetchQueue
from bidwire_requester.queue.waiting import PREFETCH_S, QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.protocol.messages import MAX_AUCTION_TASKS

_MAX_PER_SLOT = 48
_WANT_LASTS_S = 0.05
_MAX_SHAPES_AHEAD = 32


def offer_prefetch(cluster: SchedulerState, auctions: Auctions) -> None:
    """Call when no node has room for anything that waits."""
    shapes, cluster.queue.prefetching = cluster.queue.prefetching, {}
    for shape in shapes:
        wants_prefetch, shape.wants_prefetch = shape.wants_prefetch, {}
        if not shape.is_short:
            continue
        runtime_s = max(shape.runtime_s or 0, PREFETCH_S / _MAX_PER_SLOT)
        for node, since in wants_prefetch.items():
            if cluster.clock.mono - since > _WANT_LASTS_S or not _is_next_on(cluster, node, shape):
                continue
            if prefetch_queue := node.prefetch_queues.get(shape.request.need):
                _top_up(cluster, auctions, node, prefetch_queue, shape, int(PREFETCH_S / runtime_s))
            else:
                # Its last task has ended, so there is nothing to follow until the next is awarded.
                shape.wants_prefetch[node], cluster.queue.prefetching[shape] = since, None


def _is_next_on(cluster: SchedulerState, node: NodeState, shape: Shape) -> bool:
    """Whether no job of another shape would be served first with the room that this node frees."""
    if node in cluster.node_index.offered and node not in cluster.reserved:
        for other in islice(cluster.queue.order, _MAX_SHAPES_AHEAD):
            if cluster.node_index.rank(other.request, node) >= 0:
                if other is shape:
                    return True
                if (head := other.head()) and head.wants(node):
                    return False
    return False


def _may_prefetch(queued: QueuedJob) -> bool:
    """No task that has to be counted, compared or long prepared before it starts."""
    spec = queued.job.spec
    return (
        queued.kind.may_prefetch
        and spec.pools is None
        and spec.starts_quickly
        and not (queued.limit or queued.due)
    )


def _top_up(
    cluster: SchedulerState,
    auctions: Auctions,
    node: NodeState,
    prefetch_queue: PrefetchQueue,
    shape: Shape,
    per_slot: int,
) -> None:
    depth = min(prefetch_queue.slots * per_slot, MAX_AUCTION_TASKS)
    wanted = depth - len(prefetch_queue.behind) - prefetch_queue.asked
    if wanted * 3 < depth:
        return
    while wanted and (queued := shape.head()) and _may_prefetch(queued) and node not in queued.declines:
        if cluster.suspensions.most_tasks(queued, node) is not None:
            break
        tasks = min(wanted, queued.unplanned)
        auctions.open_prefetch(queued, node, prefetch_queue, tasks)
        wanted -= tasks
        cluster.queue.relist(shape)
        if not _is_next_on(cluster, node, shape):
            break

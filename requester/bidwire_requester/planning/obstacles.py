"""What keeps a job off nodes that suit it. The planner obeys this, and `why` puts the same into words."""

import math
from collections.abc import Callable

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.reservations import reserved_against
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Resources, Room, fits, shortage

HAS_ROOM = "has room"
LOST = "lost: start its agent again"
DRAINING = "draining: `bidwire resume` opens it again"


class Obstacles:
    def __init__(self, cluster: SchedulerState, queued: QueuedJob) -> None:
        self._cluster, self._queued = cluster, queued
        suspensions = cluster.suspensions
        declined = [node for node, its in queued.declines.items() if its.until > cluster.clock.mono]
        # Nodes that this job passes over, though another of its shape may use them.
        self.barred = dict.fromkeys(declined + suspensions.barred(queued))
        self._reserved = reserved_against(cluster, queued) if cluster.reserved else {}
        # Nodes that its whole shape may use only if the room that a task would leave passes their test.
        self.closed: dict[NodeState, Callable[[Room], bool]] = self._reserved | dict.fromkeys(
            suspensions.closed_to(queued), lambda _: False
        )

    def describe(self, node: NodeState) -> str:
        """For a node that is present, in a pool that may have more of the job's tasks."""
        cluster, queued, need = self._cluster, self._queued, self._queued.request.need
        hardware, holder = node.info.hardware, cluster.reserved.get(node)
        if cluster.suspensions.most_tasks(queued, node) is not None:
            return "suspended: tasks keep failing there"
        if holder and node in self._reserved:
            quote = cluster.node_index.quote(queued.request, node, node.room, 0)
            if not (quote and self._reserved[node](node.room.take(need, quote.shares, quote.picks))):
                if queued.shape.key.is_preemptible:
                    return f"reserved for job {holder.job.id}, which needs only this room to start"
                return (
                    f"reserved for job {holder.job.id}: only a task that is --preemptible, that fits beside"
                    " it, or whose --timeout ends in time, may go first"
                )
        if not fits(hardware, node.room, need):
            busy = f"busy: {shortage(hardware, node.room, need)}"
            if holder and holder.shape is queued.shape:
                return f"{busy}, but reserved for it as its tasks end"
            return f"{busy}, and {withheld}" if (withheld := not_on_offer(node.info, need)) else busy
        declined = queued.declines.get(node)
        if declined and declined.until < math.inf:
            return f"declined: {declined.reason}"
        return "declining every job" if node.resting else HAS_ROOM


def not_on_offer(info: NodeInfo, need: Resources) -> str | None:
    """Something that the task could use, and that the node withholds."""
    if need.gpu_count and info.withheld_gpus:
        return f"a GPU is not on offer: {next(iter(info.withheld_gpus.values()))}"
    kinds, volumes = {request.kind for request in need.volumes}, info.hardware.volumes
    reasons = (why for index, why in info.withheld_volumes.items() if volumes[index].kind in kinds)
    return next((f"a volume is not on offer: {why}" for why in reasons), None)


def absence(cluster: SchedulerState, node: NodeState) -> str | None:
    """Why the node takes no job at all."""
    stored = cluster.stored(node)
    if stored.lost_at is not None:
        return LOST
    if stored.draining:
        return DRAINING
    if not node.connected:
        return "its agent is stopped" if stored.stopped else "not answering"
    return None

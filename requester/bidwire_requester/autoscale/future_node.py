"""What a pool's next node is expected to take: what its stated shape suits, less what real ones turn down.

Without the second part, a job that they decline would have them launched, idle and terminated for ever.
"""

from collections.abc import Collection

from bidwire_requester.autoscale.backoff import Backoff
from bidwire_requester.autoscale.packing import how_many, room_after
from bidwire_requester.nodes.node_index import NodeClass, PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.obstacles import not_on_offer
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.ranking.chain import cause_in, objections, rank_node
from bidwire_requester.ranking.ranker import Demand
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.node_info import NodeInfo, offered_room
from bidwire_shared.model.resources import fits, whole_room
from bidwire_shared.model.units import format_duration

_FIRST_REFUSAL_S = 600.0
_DAY_S = 86400.0


class FutureNode:
    """`room` is what the node will have left once the cluster's daemons run on it."""

    def __init__(self, cluster: SchedulerState, info: NodeInfo) -> None:
        self._cluster, self._node_class = cluster, NodeClass(info)
        self.hardware, self.room = info.hardware, whole_room(info.hardware)
        self._nodes: Collection[NodeState] = ()
        self._now = 0.0
        self._suspended: list[NodeState] = []
        # By a shape's demand, or by a job's id.
        self._refusals: dict[Demand | str, Backoff] = {}

    def refresh(self, nodes: Collection[NodeState], now: float) -> None:
        """`nodes` are the pool's launched nodes that are connected."""
        self._nodes, self._now = nodes, now
        self._suspended = [node for node in nodes if self._cluster.suspensions.describe(node)]
        self._refusals = {key: each for key, each in self._refusals.items() if now < each.until + _DAY_S}
        self.room = whole_room(self.hardware)
        for queued in self._cluster.queue.bound:
            if queued.kind.restarts and not queued.job.is_deferred and self.holds(queued.request):
                self.room = room_after(self.hardware, self.room, queued.request.need, 1)

    @property
    def has_refused(self) -> bool:
        return bool(self._refusals or self._suspended)

    def rank(self, request: PlacementRequest) -> int:
        return self._node_class.rank(request)

    def holds(self, request: PlacementRequest) -> int:
        """How many such tasks one node takes."""
        return how_many(self.hardware, self.room, request.need) if self.rank(request) >= 0 else 0

    def why_not(self, request: PlacementRequest) -> str:
        return (
            cause_in(objections(request.demand, self._node_class.info))
            or "daemon jobs would leave too little of it"
        )

    def takes_shape(self, request: PlacementRequest) -> bool:
        if not self.holds(request):
            return False
        # One may have been lost since the last `refresh`.
        nodes = [node for node in self._nodes if node.connected]
        if any(self._could_run(node, request) for node in nodes):
            self._refusals.pop(request.demand, None)
        elif node := next(iter(nodes), None):
            cause = rank_node(request.demand, node.info).exclusion or not_on_offer(node.info, request.need)
            self._refuse(request.demand, f"{node.name} is not as its `node` table says: {cause}")
        return not self._refusal(request.demand)

    def takes_job(self, queued: QueuedJob) -> bool:
        job = queued.job.id
        declines = (item for item in queued.declines.items() if item[0] in self._nodes and not item[1].busy)
        failing = [p for p in self._suspended if self._cluster.suspensions.most_tasks(queued, p) is not None]
        if any(node in self._nodes and node not in failing for node in queued.placed):
            self._refusals.pop(job, None)
        elif first := next(declines, None):
            self._refuse(job, f"{first[0].name} declined: {first[1].reason}")
        elif failing:
            self._refuse(job, f"its tasks keep failing on {failing[0].name}")
        return not self._refusal(job)

    def refusal_of(self, queued: QueuedJob) -> str | None:
        refusal = self._refusal(queued.request.demand) or self._refusal(queued.job.id)
        return (
            f"for {format_duration(refusal.until - self._now)}, since {refusal.problem}" if refusal else None
        )

    def _could_run(self, node: NodeState, request: PlacementRequest) -> bool:
        info = node.info
        return self._cluster.node_index.rank(request, node) >= 0 and fits(
            info.hardware, offered_room(info), request.need
        )

    def _refusal(self, key: Demand | str) -> Backoff | None:
        found = self._refusals.get(key)
        return found if found and self._now < found.until else None

    def _refuse(self, key: Demand | str, problem: str) -> None:
        self._refusals.setdefault(key, Backoff(_FIRST_REFUSAL_S, _DAY_S, 4.0)).fail(problem, self._now)

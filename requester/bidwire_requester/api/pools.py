"""The pools as clients see them."""

from collections import defaultdict

from bidwire_requester.autoscale.scaler import Autoscaler
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.pool_split import capacity_weights
from bidwire_requester.planning.pools import free_amount, known_pools
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import Room, whole_room
from bidwire_shared.protocol.node_views import Amounts, PoolView


def amounts(*rooms: Room) -> Amounts:
    return Amounts(
        sum(free_amount(room, gpu=False) for room in rooms),
        sum(max(room.memory_bytes, 0) for room in rooms),
        sum(max(room.disk_bytes, 0) for room in rooms),
        sum(free_amount(room, gpu=True) for room in rooms),
    )


def pool_views(cluster: SchedulerState, autoscaler: Autoscaler) -> list[PoolView]:
    """Lost nodes are left out. Only nodes on offer have anything free, or count towards a weight."""
    members: defaultdict[str, list[NodeState]] = defaultdict(list)
    for node in cluster.nodes.values():
        if cluster.stored(node).lost_at is None:
            members[node.info.pool].append(node)
    names = sorted(known_pools(cluster))
    offered = {name: [node for node in members[name] if node in cluster.node_index.offered] for name in names}
    size = {name: amounts(*(whole_room(node.info.hardware) for node in offered[name])) for name in names}
    free = {name: amounts(*(node.unused_room() for node in offered[name])) for name in names}

    def weights(field: str) -> dict[str, int]:
        capacity = {name: amount for name in names if (amount := getattr(size[name], field))}
        return capacity_weights(capacity, {name: getattr(free[name], field) for name in capacity})

    by_cpu, by_gpu = weights("cpu_milli"), weights("gpu_milli")
    return [
        PoolView(
            name=name,
            nodes=len(members[name]),
            total=amounts(*(whole_room(node.info.hardware) for node in members[name])),
            free=free[name],
            weight=by_cpu.get(name, 0),
            gpu_weight=by_gpu.get(name, 0),
            autoscale=autoscaler.view(name),
        )
        for name in names
    ]

"""Who holds what of each node and GPU."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache, partial

from bidwire_requester.api.pools import amounts
from bidwire_requester.api.use import HeldGpu, held_gpus, node_use
from bidwire_requester.api.views import node_view, stranded_gpu
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import Hardware, Room, whole_room
from bidwire_shared.model.usage import NOTABLY_IDLE_S
from bidwire_shared.protocol.dashboard_views import (
    ClusterMap,
    Holding,
    MapGpu,
    MapJob,
    MapNode,
    MapState,
    NodeDetail,
)


def cluster_map(cluster: SchedulerState, now: float) -> Iterator[ClusterMap | None]:
    """Gives None wherever the cluster may go on for a while, and then the map."""
    jobs, nodes = _Jobs(cluster), []
    stranded = cache(partial(stranded_gpu, cluster.node_index.pricer))
    for name in sorted(cluster.nodes):
        if node := cluster.nodes.get(name):
            nodes.append(_map_node(cluster, node, jobs.place_of, stranded))
            yield None
    queued = [each.job.counts["queued"] for each in cluster.queue.jobs.values() if not each.job.is_deferred]
    yield ClusterMap(
        datetime.fromtimestamp(now, UTC), nodes, jobs.listed, len(queued) - queued.count(0), sum(queued)
    )


def node_detail(cluster: SchedulerState, node: NodeState) -> NodeDetail:
    jobs, stranded = _Jobs(cluster), partial(stranded_gpu, cluster.node_index.pricer)
    return NodeDetail(
        node_view(cluster, node), _map_node(cluster, node, jobs.place_of, stranded), jobs.listed
    )


class _Jobs:
    """Each is listed once, however much it holds."""

    def __init__(self, cluster: SchedulerState) -> None:
        self.listed: list[MapJob] = []
        self._jobs = cluster.state.jobs
        self._places: dict[str, int] = {}

    def place_of(self, job_id: str) -> int:
        if job_id not in self._places:
            job, self._places[job_id] = self._jobs[job_id], len(self.listed)
            self.listed.append(MapJob(job.id, job.spec.name, job.owner))
        return self._places[job_id]


def _map_node(
    cluster: SchedulerState,
    node: NodeState,
    place_of: Callable[[str], int],
    stranded: Callable[[Hardware, Room], int],
) -> MapNode:
    info, room = node.info, node.unused_room()
    live, hardware = cluster.state.live[node.name], info.hardware
    cpus: dict[int, int] = {}
    devices: list[dict[int, int]] = [{} for _ in hardware.gpus]
    for seq, (need, shares, _) in node.claims.items():
        # The others are of open auctions.
        if attempt := live.get(seq):
            job = place_of(attempt.job)
            cpus[job] = cpus.get(job, 0) + need.cpu_milli
            for device, milli in shares:
                if device < len(devices):
                    devices[device][job] = devices[device].get(job, 0) + milli
    use = held_gpus(cluster, node) if node.gpu_use else {}
    return MapNode(
        name=node.name,
        pool=info.pool,
        state=_state(cluster, node),
        total=amounts(whole_room(hardware)),
        free=amounts(room),
        running=len(live),
        holdings=[Holding(*each) for each in cpus.items()],
        gpus=[
            MapGpu(
                device.model,
                [Holding(*each) for each in held.items()],
                info.withheld_gpus.get(index),
                *_use(use.get(index)),
            )
            for index, (device, held) in enumerate(zip(hardware.gpus, devices, strict=True))
        ],
        stranded_gpu_milli=stranded(hardware, room) if devices else 0,
        used=node_use(cluster, node),
    )


def _use(gpu: HeldGpu | None) -> tuple[float | None, bool]:
    if gpu is None:
        return None, False
    return gpu.used_percent, all((holder.idle_s or 0) >= NOTABLY_IDLE_S for holder in gpu.holders)


def _state(cluster: SchedulerState, node: NodeState) -> MapState:
    stored = cluster.stored(node)
    if stored.lost_at is not None:
        return "lost"
    if stored.draining:
        return "draining"
    if not node.connected:
        return "silent"
    return "suspended" if cluster.suspensions.describe(node) else "ready"

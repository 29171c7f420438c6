"""One run: the jobs arrive at the cluster, and the result is measured."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from bidwire.simulator.cluster import Cluster, Place, Timing
from bidwire.simulator.trace import TraceJob, TraceNode, gpu_capacity
from bidwire.simulator.waits import Waits, summarize
from bidwire_shared.model.volumes import KINDS
from bidwire_shared.pricing.fragmentation import CLASSES, Classifier
from bidwire_shared.pricing.mix import mix_of


class VolumeUse(Struct, frozen=True):
    """Of all volumes of one kind, just after the last arrival. A whole disk is allocated whole."""

    count: int
    total_bytes: int
    allocated_bytes: int


class Summary(Struct, frozen=True, omit_defaults=True):
    """Allocations are percentages of all GPUs, and `fragmentation` is in thousandths of a GPU.

    The final allocation and the fragmentation are those just after the last arrival. `allocation_mean` and
    `reserved_idle` are means from the first arrival to the last. The largest jobs are those with most GPU.
    A job is within share if, with it, its owner's jobs ask for no more than an equal part of the GPUs.
    Only a cluster's history has tasks that are `cancelled` while they wait, and the `real_waits` that it had.
    """

    policy: str
    allocation_at_100: float
    allocation_final: float
    placed: int
    rejected: int
    fragmentation: dict[str, float]
    waits: Waits | None = None
    waits_of_largest: Waits | None = None
    allocation_mean: float | None = None
    reserved_idle: float | None = None
    waits_within_share: Waits | None = None
    preemptions: int | None = None
    lost_percent: float | None = None
    waits_across_nodes: Waits | None = None
    volumes: dict[str, VolumeUse] = {}
    cancelled: int = 0
    real_waits: Waits | None = None


class Run(Struct, frozen=True):
    """`placements` are in arrival order, and `waits` by the place in that order.

    `curve` has demand and allocation in percent after each arrival.
    """

    summary: Summary
    placements: list[tuple[TraceJob, Place | None]]
    curve: list[tuple[float, float]]
    waits: dict[int, float]


def replay(
    nodes: Sequence[TraceNode],
    jobs: Sequence[TraceJob],
    policy: str,
    seed: int = 0,
    timing: Timing | None = None,
    bidders: int | None = None,
    arrived: Callable[[int], None] = lambda _: None,
) -> Run:
    """Without `timing`, jobs arrive in order and stay, and one that finds no room is rejected."""
    jobs = in_order(jobs, timing)
    cluster = Cluster(nodes, jobs, policy, seed, timing, bidders)
    capacity = gpu_capacity(nodes) or math.inf
    curve = []
    at_100 = 0.0
    share, within_share = capacity / len({job.owner for job in jobs}), []
    # With random bidders, each task is to have a draw of its own.
    for numbers in submissions(jobs, together=not cluster.node_index.bidders):
        if timing:
            cluster.run_until(jobs[numbers[0]].arrives_s or 0)
        demand, allocated = cluster.demand, cluster.allocated
        of_owner = cluster.demand_of[jobs[numbers[0]].owner]
        accepted = cluster.submit(numbers[0], len(numbers))
        for number in numbers:
            demand += accepted * jobs[number].gpu_demand
            if (of_owner := of_owner + jobs[number].gpu_demand) <= share:
                within_share.append(number)
            allocated += place.gpu_milli if (place := cluster.places.get(number)) else 0
            curve.append((100 * demand / capacity, 100 * allocated / capacity))
            if demand <= capacity:
                at_100 = curve[-1][1]
            arrived(len(curve))
    fragmentation, volumes = _classes(cluster, jobs), _volume_use(cluster)
    span_s = (jobs[-1].arrives_s or 0) - (jobs[0].arrives_s or 0)
    held, reserved = (cluster.allocated_s / span_s, cluster.reserved_s / span_s) if span_s else (allocated, 0)
    cluster.run_until(math.inf)
    placed, waits = len(cluster.places), cluster.wait_log.of_started
    cancelled = sum(job.leaves_s is not None and n not in cluster.places for n, job in enumerate(jobs))
    rejected, final = len(jobs) - placed - cancelled, round(curve[-1][1], 4)
    summary = Summary(
        policy, round(at_100, 4), final, placed, rejected, fragmentation, volumes=volumes, cancelled=cancelled
    )
    if timing:
        most = max((jobs[number].gpu_demand for number in waits), default=0)
        summary = replace(
            summary,
            waits=summarize(waits.values()),
            waits_of_largest=summarize(s for n, s in waits.items() if jobs[n].gpu_demand == most),
            allocation_mean=round(100 * held / capacity, 4),
            reserved_idle=round(100 * reserved / capacity, 4),
            waits_within_share=summarize(waits[n] for n in within_share if n in waits),
            preemptions=cluster.preemptions,
            lost_percent=round(100 * cluster.lost_s / (cluster.allocated_s or 1), 4),
        )
        if across := [s for n, s in waits.items() if jobs[n].node_count > 1]:
            summary = replace(summary, waits_across_nodes=summarize(across))
    return Run(summary, [(job, cluster.places.get(number)) for number, job in enumerate(jobs)], curve, waits)


def in_order(jobs: Sequence[TraceJob], timing: Timing | None) -> Sequence[TraceJob]:
    return sorted(jobs, key=lambda job: job.arrives_s or 0) if timing else jobs


def submissions(jobs: Sequence[TraceJob], together: bool) -> Iterator[list[int]]:
    """The jobs' numbers. Equal tasks of a group that arrive in a row are one job, as in a cluster."""

    def key(number: int) -> object:
        if terms := jobs[number].terms:
            return terms.id
        return replace(jobs[number], name="") if together and jobs[number].group else number

    return (list(numbers) for _, numbers in groupby(range(len(jobs)), key))


def _classes(cluster: Cluster, jobs: Sequence[TraceJob]) -> dict[str, float]:
    """Against the whole trace's mix, so that all policies are measured alike."""
    classifier = Classifier(mix_of(Counter(job.need for job in jobs), {}).shapes)
    found = [classifier.classes(node.info.hardware, node.room) for node in cluster.node_index.offered]
    return {name: round(sum(classes[name] for classes in found), 3) for name in CLASSES}


def _volume_use(cluster: Cluster) -> dict[str, VolumeUse]:
    volumes = [volume for node in cluster.node_index.offered for volume in node.unused_room().volumes]
    return {
        kind: VolumeUse(len(its), sum(v.size_bytes for v in its), sum(v.taken_bytes for v in its))
        for kind in KINDS
        if (its := [volume for volume in volumes if volume.kind == kind])
    }

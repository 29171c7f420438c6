"""What the requester answers to the requests of a dashboard."""

from datetime import datetime
from typing import Literal

from bidwire_shared.protocol.auction_views import NodeVerdict, VerdictGroup
from bidwire_shared.protocol.node_views import Amounts, NodeUse, NodeView
from bidwire_shared.protocol.views import ListedJob, View

MapState = Literal["ready", "draining", "suspended", "silent", "lost"]


class Census(View):
    """How much the cluster has. `jobs` counts the ended ones that are kept too."""

    version: str
    nodes: int
    jobs: int
    unfinished_jobs: int


class MapJob(View):
    id: str
    name: str
    owner: str


class Holding(View):
    """`job` is a place in the map's `jobs`. `amount` is thousandths of a GPU, or of a CPU on a node."""

    job: int
    amount: int


class MapGpu(View, omit_defaults=True):
    """It is `idle` once every task that holds it has left it so for a while."""

    model: str
    holdings: list[Holding]
    withheld: str | None = None
    used_percent: float | None = None
    idle: bool = False


class MapNode(View):
    """`holdings` are of its CPUs. `stranded_gpu_milli` is free, in gaps too small for recent tasks."""

    name: str
    pool: str
    state: MapState
    total: Amounts
    free: Amounts
    running: int
    holdings: list[Holding]
    gpus: list[MapGpu]
    stranded_gpu_milli: int
    used: NodeUse | None


class ClusterMap(View):
    """Every node, by name, and who holds what of it. The queue has only the jobs that may start now."""

    time: datetime
    nodes: list[MapNode]
    jobs: list[MapJob]
    queued_jobs: int
    queued_tasks: int


class NodeDetail(View):
    """One node as it is now, also in the form that a `ClusterMap` has."""

    node: NodeView
    map: MapNode
    jobs: list[MapJob]


class Timeline(View):
    """Means over equal steps of time, from `start` on. `gpus` and `cpus` are those held, by owner."""

    start: datetime
    step_s: float
    gpus: dict[str, list[float]]
    cpus: dict[str, list[float]]
    queued_tasks: list[float]


class JobRow(ListedJob, kw_only=True):
    """`needs` is of one task, in words."""

    needs: str


class JobRows(View):
    """`next` is the `before` of the following page, and None on the last."""

    jobs: list[JobRow]
    next: int | None


class Rankings(View):
    """Some nodes' verdicts, and why any of all the cluster's `nodes` are excluded."""

    nodes: int
    verdicts: list[NodeVerdict]
    excluded: list[VerdictGroup]

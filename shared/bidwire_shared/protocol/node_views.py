"""What the requester answers about nodes and pools. The fields are the CLI's JSON."""

from datetime import datetime
from typing import Literal

from bidwire_shared.model.volumes import VolumeKind
from bidwire_shared.protocol.views import View


class Amounts(View):
    cpu_milli: int
    memory_bytes: int
    disk_bytes: int
    gpu_milli: int


class GpuHolder(View):
    """A running task with a share of a GPU. `idle_s` is for how long it has left that idle."""

    job: str
    job_name: str
    owner: str
    index: int
    gpu_milli: int
    used_percent: float | None
    used_memory_bytes: int | None
    idle_s: float | None


class NodeUse(View):
    """What a node's tasks use now. `gpu_milli` is 1000 for each GPU that works all the time."""

    cpu_milli: int
    memory_bytes: int
    gpu_milli: int | None


class GpuView(View):
    """`withheld` says why the node does not offer this device. Its use is measured while tasks hold it."""

    id: str
    model: str
    memory_bytes: int
    free_milli: int
    withheld: str | None
    used_percent: float | None = None
    used_memory_bytes: int | None = None
    holders: list[GpuHolder] = []


class VolumeView(View):
    """`free_bytes` is what no task was awarded. `withheld` says why the node does not offer it."""

    folder: str
    kind: VolumeKind
    size_bytes: int
    free_bytes: int
    withheld: str | None


class NodeView(View):
    """`idle_gpu_milli` is the free GPU by class. A node that is not `connected` is not asked.

    `suspended` says why it gets no tasks for now, although nobody drained it. One that `cannot_confine`
    says why, and runs the processes of the cluster's owner alone, and of the clients that it `trusts`.
    """

    id: str
    name: str
    state: Literal["ready", "draining", "lost"]
    connected: bool
    pool: str
    version: str
    labels: dict[str, str]
    total: Amounts
    free: Amounts
    running: int
    gpus: list[GpuView]
    fragmentation: float
    idle_gpu_milli: dict[str, float]
    suspended: str | None = None
    cannot_confine: str | None = None
    trusts: list[str] = []
    # None while it is not connected, or runs tasks of which none is measured yet.
    used: NodeUse | None = None
    volumes: list[VolumeView] = []
    # The part of `fragmentation` that its tasks cause. An empty node has none.
    stranded_gpu_milli: int = 0


class InstanceView(View):
    """A machine that a pool's provider launched. `node` is its agent's name."""

    id: str
    node: str
    state: str
    launched_at: datetime


class AutoscaleView(View):
    """`decision` is the last one, with its reason. `error` is the provider's failure, while that lasts."""

    provider: str
    min: int
    max: int
    instances: list[InstanceView]
    decision: str | None
    decided_at: datetime | None
    error: str | None


class PoolView(View):
    """The weights, out of 1000, are what `--pools auto` gives a job without GPUs, and one with."""

    name: str
    nodes: int
    total: Amounts
    free: Amounts
    weight: int
    gpu_weight: int
    autoscale: AutoscaleView | None


class UsageView(View):
    """What a pool's launched instances used from `start` to `end`."""

    pool: str
    start: datetime
    end: datetime
    node_hours: float
    cpu_hours: float
    gpu_hours: float

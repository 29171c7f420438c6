"""The nodes and jobs of a simulation, whatever file they came from."""

import random
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from bidwire.jobfile.values import inside
from bidwire_shared.errors import InputError
from bidwire_shared.files import text_file
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Resources

MAX_NODES = 100_000
MAX_JOBS = 1_000_000
MAX_FILE_BYTES = 256 * 2**20


class Taint(Struct, frozen=True):
    key: str
    value: str
    effect: str


class TraceNode(Struct, frozen=True):
    """Only manifests have `labels` and `taints`. They decide each job's `nodes`."""

    name: str
    hardware: Hardware
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    # The names of `hardware.volumes`. Without them, they are numbered.
    volume_ids: tuple[str, ...] = ()
    pool: str = "default"

    def info(self, name: str, labels: dict[str, str]) -> NodeInfo:
        """It states no version, features or limits, and so passes for a node with whatever a job needs."""
        gpu_ids = tuple(map(str, range(len(self.hardware.gpus))))
        volume_ids = self.volume_ids or tuple(map(str, range(len(self.hardware.volumes))))
        return NodeInfo(
            name, self.hardware, gpu_ids, pool=self.pool, labels=labels, confines=True, volume_ids=volume_ids
        )


class Terms(Struct, frozen=True):
    """What a live cluster knew of a job, which all of its tasks share. `after` has other jobs' `id`."""

    id: str
    spec: JobSpec
    is_urgent: bool = False
    after: tuple[str, ...] = ()
    saves_every_s: float | None = None


class TraceJob(Struct, frozen=True, gc=False):
    """One task. `nodes` names those that it may run on, if not all. With no `runs_s` it never ends.

    Tasks with the same `group`, if they have one, are of one job, which matters to its placement.
    `gpu_estimate` stands in for the share of a job that asks by memory, which depends on the card.
    It runs on `node_count` nodes at once, and has its `need` on each. A task that was cancelled before it
    started `leaves_s`, whether or not it has started by then in the replay.
    """

    name: str
    need: Resources
    nodes: frozenset[str] | None = None
    arrives_s: float | None = None
    runs_s: float | None = None
    group: str = ""
    gpu_estimate: int = 0
    owner: str = ""
    node_count: int = 1
    terms: Terms | None = None
    leaves_s: float | None = None

    @property
    def gpu_demand(self) -> int:
        return (self.gpu_estimate or self.need.gpu_milli) * self.node_count


def read_text(path: Path) -> str:
    with inside(str(path)):
        return text_file.read_text(str(path.absolute()), "file", MAX_FILE_BYTES)


def gpu_capacity(nodes: Sequence[TraceNode]) -> int:
    return sum(len(node.hardware.gpus) for node in nodes) * WHOLE_GPU


def inflate(jobs: Sequence[TraceJob], capacity: int, ratio: float, seed: int) -> list[TraceJob]:
    """Shuffle the jobs, then add random draws from them, for as long as GPU demand is within the ratio."""
    demand = sum(job.gpu_demand for job in jobs)
    if not capacity or not demand:
        lacking = "no job asks for a GPU" if capacity else "no node has a GPU"
        raise InputError(f"--inflate scales the demand for GPUs, but {lacking}: leave it out")
    left = capacity * ratio
    if left / demand * len(jobs) > MAX_JOBS:
        raise InputError(f"--inflate {ratio:g} would pass the limit of {MAX_JOBS:,} jobs: lower it")
    rng = random.Random(seed)
    shuffled = iter(rng.sample(jobs, len(jobs)))
    inflated = []
    while (job := next(shuffled, None) or rng.choice(jobs)).gpu_demand <= left:
        left -= job.gpu_demand
        inflated.append(job)
    if not inflated:
        raise InputError(f"--inflate {ratio:g} leaves no room for a job: raise it")
    return inflated

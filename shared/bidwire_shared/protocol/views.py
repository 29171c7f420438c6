"""What the requester answers to the requests in `api.py`. The fields are the CLI's JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, dataclass_transform

import msgspec

from bidwire_shared.model.job import AttemptState, JobSpec, TaskState
from bidwire_shared.protocol.messages import Fragmentation, LogChunk

Check = Literal["server", "disks", "clocks", "versions", "nodes", "gpus", "confinement"]
# Nothing depends on equal clocks, but the times that users see come from both nodes and the head.
MAX_CLOCK_OFFSET_S = 5.0
SET_CLOCK = "turn on time synchronisation on both, such as with `timedatectl set-ntp true`"


@dataclass_transform(frozen_default=True)
class View(msgspec.Struct, frozen=True, gc=False):
    """An answer. Unlike a `Wire`, it spells out every field, since it is printed as JSON."""


class Receipt(View):
    """`never_fits` says why no known node could ever take the job, and `no_room` why results must wait."""

    id: str
    never_fits: str | None = None
    no_room: str | None = None


class JobSummary(View):
    """`revision` grows with every change to the job."""

    id: str
    name: str
    owner: str
    state: TaskState
    counts: dict[str, int]
    submitted_at: datetime
    ended_at: datetime | None
    revision: int
    type: str
    shared: bool = False


class JobPage(View):
    """`next` is None on the last page."""

    jobs: list[JobSummary]
    next: int | None


class Change(View):
    """`changed` is how many tasks the request cancelled or queued again."""

    job: JobSummary
    changed: int


class GpuShare(View):
    id: str
    gpu_milli: int


class Preemption(View):
    """An attempt yields to the `job`, or without one to someone who uses its GPU outside Bidwire.

    If it is `moved`, room is held for it elsewhere. `lost_s` is its work since its start or its last save,
    and None until it has ended.
    """

    job: str | None
    job_name: str | None
    owner: str | None
    moved: bool
    lost_s: float | None


class AttemptUsage(View):
    """What an attempt has used so far, with None for what was not measured.

    `gpu_percent` is the mean over its time and its GPUs, and `peak_gpu_memory_bytes` is of its fullest GPU.
    Across nodes `cpu_s` is the members' sum, and each peak is the highest member's.
    """

    cpu_s: float | None
    peak_memory_bytes: int | None
    gpu_percent: float | None
    peak_gpu_memory_bytes: int | None


class UsePoint(View):
    """The means of CPU and GPU since the point before, and the most of memory."""

    time: datetime
    cpu_milli: int | None
    memory_bytes: int | None
    gpu_percent: float | None
    gpu_memory_bytes: int | None


class MetricPoint(View):
    """`step` is from the same line, if that had one. NaN and infinity are null in JSON."""

    time: datetime
    value: int | float
    step: int | float | None


class Series(View):
    """One node's part of an attempt over time. `attempt` is None if the task has had none.

    `skipped_lines` counts the lines of its metrics that were not taken whole.
    """

    task: int
    attempt: int | None
    rank: int
    use: list[UsePoint]
    metrics: dict[str, list[MetricPoint]]
    skipped_lines: int


class MemberView(View):
    """One node's part of an attempt across nodes. It is `cancelled` if another member's end stopped it."""

    rank: int
    node: str
    exit_code: int | None
    state: AttemptState
    error: str | None
    gpus: list[GpuShare]
    result: str | None = None
    fetched: bool = False
    result_removed: str | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    usage: AttemptUsage | None = None


class AttemptView(View):
    """`exit_code` is 128+N after signal N, 127 for a command not found and 124 after a timeout.

    `result_removed` says why the cluster no longer has its `result`. The sizes are 0 until it has ended.
    Across nodes it has `members`, and its node, GPUs, result and sizes are those of rank 0.
    """

    number: int
    node: str
    state: AttemptState
    exit_code: int | None
    error: str | None
    gpus: list[GpuShare]
    started_at: datetime | None
    ended_at: datetime | None
    fresh_folder: bool
    result: str | None = None
    digest: str | None = None
    fetched: bool = False
    result_removed: str | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    preemption: Preemption | None = None
    members: list[MemberView] = []
    usage: AttemptUsage | None = None

    @property
    def parts(self) -> "Sequence[MemberView | AttemptView]":
        """What each of its nodes ran, by rank."""
        return self.members or [self]

    @property
    def has_result(self) -> bool:
        return any(part.result for part in self.parts)


class CheckpointView(View):
    """A task's latest whole save, which `save` tells from its attempt's others.

    `saved_at` is when the folder was as it has it. `removed` says why the cluster no longer has it.
    """

    attempt: int
    save: int
    saved_at: datetime
    age_s: float
    size_bytes: int
    location: str
    fetched: bool = False
    removed: str | None = None


class TaskView(View):
    """`accepted` is the number of the attempt whose result stands, and `result` is where it was published.

    A task that failed has an accepted attempt too, unless it never ran or its replicas did not agree.
    """

    index: int
    state: TaskState
    attempts: list[AttemptView]
    parameters: dict[str, str] = {}
    accepted: int | None = None
    result: str | None = None
    checkpoint: CheckpointView | None = None
    # Why the checkpoint's folder, as it is now or was at the end, has not been saved.
    not_saved: str | None = None
    # The last value of each that it wrote to $BIDWIRE_METRICS. NaN and infinity are null in JSON.
    metrics: dict[str, int | float] = {}
    # How many lines of that file were not taken whole.
    skipped_lines: int = 0


class Notification(View):
    """What became of the post to a job's `notify`. `error` is why the last try failed."""

    state: Literal["sending", "sent", "failed"]
    error: str | None = None


class JobStatus(JobSummary, kw_only=True):
    """`reason` says why the job waits or how it failed.

    Only the owner and admins see `env` values. `spec.matrix` has only names: each task has its `parameters`.
    `logs_removed` says why some of the job's output is no longer kept, and `held_up` why some of it cannot
    be stored yet. A job that is not `readable` by the caller shows no command, values, errors or results.
    """

    reason: str | None
    spec: JobSpec
    tasks: list[TaskView]
    logs_removed: str | None = None
    held_up: str | None = None
    readable: bool = True
    # An admin has put it ahead of every owner's jobs.
    urgent: bool = False
    # Once it has succeeded: what to ask for next time, where that differs much. Each is a sentence.
    advice: list[str] = []
    notification: Notification | None = None


class NodeVerdict(View):
    """`total` is -1 for an excluded node. `ranks` and `rank_reasons` are keyed by ranker."""

    node: str
    total: int
    reason: str
    ranks: dict[str, int]
    rank_reasons: dict[str, str]


class VerdictGroup(View):
    """How many nodes share a reason, and the names of the first few."""

    reason: str
    count: int
    examples: list[str]


class StoppedTask(View):
    job: str
    index: int


class BidEvent(View):
    """`tasks` is how many were asked for, bid for or awarded. A `gap` marks events that were not kept."""

    time: datetime
    event: Literal["asked", "bid", "declined", "no_reply", "awarded", "gap"]
    job: str | None = None
    node: str | None = None
    rank: int | None = None
    price: float | None = None
    fragmentation: Fragmentation | None = None
    gpus: list[GpuShare] = []
    reason: str | None = None
    tasks: int = 0
    job_name: str | None = None
    # What the bid says would have to stop first.
    stops: list[StoppedTask] = []
    # What the events of one auction share, and the part of `rank` that was drawn to break ties.
    auction: str | None = None
    tiebreak: int = 0


class Explanation(View):
    """`ahead` counts the waiting jobs that are served first. `bids` are the job's latest events.

    `starts_by` is when its next task should start, where the timeouts of the tasks in its way tell.
    """

    id: str
    state: TaskState
    summary: str
    ahead: int
    nodes: list[NodeVerdict]
    groups: list[VerdictGroup]
    bids: list[BidEvent]
    starts_by: datetime | None = None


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


class OwnerStorage(View):
    """Results are `unfetched` or `fetched`."""

    owner: str
    unfetched_bytes: int
    fetched_bytes: int
    upload_bytes: int
    log_bytes: int


class JobStorage(View):
    """An upload that several jobs use counts for the newest."""

    id: str
    name: str
    owner: str
    state: TaskState
    unfetched_bytes: int
    fetched_bytes: int
    upload_bytes: int
    log_bytes: int


class Storage(View):
    """`free_bytes` is the room for files before any has to go. `jobs` has only the largest."""

    used_bytes: int
    free_bytes: int
    owners: list[OwnerStorage]
    jobs: list[JobStorage]


class SecretView(View):
    """One that is not `usable` was encrypted with a key that the requester does not have."""

    name: str
    set_at: datetime
    usable: bool


class AuditEntry(View):
    """`action` is the command that was given. `owner` is the target's, if that is a job."""

    time: datetime
    by: str
    action: str
    target: str
    owner: str | None
    detail: str


class Finding(View):
    """One result of `doctor`. `nodes` has the names of all that it concerns."""

    check: Check
    level: Literal["ok", "note", "trouble"]
    text: str
    fix: str = ""
    nodes: list[str] = []


class Health(View):
    """`time` is the requester's, in seconds since the Unix epoch."""

    version: str
    server_version: str
    time: float
    findings: list[Finding]


class LogPage(View):
    """Chunks may repeat or overlap: a reader keeps its offset in each attempt's streams.

    `more` says that stored output follows the cursor now, and `ended` that none will ever follow.
    A gap in the offsets is output that is no longer kept, and `removed` says why.
    """

    chunks: list[LogChunk]
    cursor: int
    more: bool
    ended: bool
    removed: str | None = None


class BidPage(View):
    events: list[BidEvent]
    cursor: int

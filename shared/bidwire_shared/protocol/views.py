"""What the requester answers about jobs, and what all its answers build on. The fields are the CLI's JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, dataclass_transform

import msgspec

from bidwire_shared.model.job import AttemptState, JobSpec, TaskState
from bidwire_shared.protocol.messages import LogChunk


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


class ListedJob(JobSummary):
    """`command` is its start, and None for one who may not read the job."""

    command: str | None = None


class JobPage(View):
    """`next` is None on the last page."""

    jobs: list[ListedJob]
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
    volumes: list[str] = []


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
    # The node's volume for each of the job's, in their order.
    volumes: list[str] = []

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
    # Every node that suits it declines it: for what may pass, such as a bid hook, or for what must be mended.
    declined: Literal["for_now", "for_good"] | None = None
    readable: bool = True
    # An admin has put it ahead of every owner's jobs.
    urgent: bool = False
    # Once it has succeeded: what to ask for next time, where that differs much. Each is a sentence.
    advice: list[str] = []
    notification: Notification | None = None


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

"""A cluster's past as far as it decides waits, and what to buy. Times are seconds since the Unix epoch."""

from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import Features, NodeInfo
from bidwire_shared.protocol.views import View


class PastTasks(View, array_like=True):
    """One task, or `count` that never started. Those have an `ended_at` if they have left the queue.

    `ran_s` is the sum of its attempts, less what preemptions wasted. Only a bound task has a `node`.
    """

    started_at: float | None
    ended_at: float | None
    ran_s: float = 0
    node: str = ""
    count: int = 1


class PastJob(View):
    """Its `spec` has only what scheduling reads, with ids in `after`, and in `count` all its tasks.

    `due_at` is its submission or its start time. From `ready_at` it waited for no other job either.
    """

    id: str
    owner: str
    spec: JobSpec
    features: Features
    is_confined: bool
    is_urgent: bool
    due_at: float
    ready_at: float
    tasks: list[PastTasks]


class PastOwner(View):
    weight: float
    gpu_limit_milli: int | None


class ClusterHistory(View):
    """The `jobs` that were unfinished at some time from `since` to `until`, in order of submission.

    The store has `forgotten` so many that were submitted in that time. Of `maybe_forgotten` more, it knows
    only that they were submitted before `kept_from`, when the first that it has of that time was.
    """

    since: float
    until: float
    nodes: list[NodeInfo]
    lost_nodes: list[str]
    jobs: list[PastJob]
    owners: dict[str, PastOwner]
    reserve_after_s: float
    min_runtime_s: float
    forgotten: int
    maybe_forgotten: int
    kept_from: float
    # Whether the cluster had any job before `kept_from`.
    has_earlier: bool


class Purchase(View):
    """`plan`'s answer. `count` is None if no number is enough, and `cost` also without a price.

    `unplaceable` names the jobs that no number of this candidate would help.
    """

    candidate: str
    count: int | None
    cost: int | float | None
    unplaceable: list[str]

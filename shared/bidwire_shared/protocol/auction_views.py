"""What the requester answers about ranks, bids and why a job waits. The fields are the CLI's JSON."""

from datetime import datetime
from typing import Literal

from bidwire_shared.model.job import TaskState
from bidwire_shared.protocol.messages import Fragmentation
from bidwire_shared.protocol.views import GpuShare, View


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


class BidPage(View):
    events: list[BidEvent]
    cursor: int

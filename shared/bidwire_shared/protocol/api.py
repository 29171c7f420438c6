"""What clients ask of the requester.

A client publishes one request on `Subjects.api`, with a reply subject below its `Subjects.client_inbox`.
The answer, a `View`, comes as one or more `Part` messages. Every request is safe to send again.
"""

from typing import Annotated, Literal

from msgspec import Meta

from bidwire_shared.model.job import MAX_SWEEP_BYTES, MAX_TASKS, Count, Index, JobSpec, Rank, TaskState
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.protocol.streams import Target
from bidwire_shared.wire import MAX_MESSAGE_BYTES, Amount, Id, Name, Seconds, Wire

MAX_WAIT_S = 30.0
MAX_JOBS_PER_REQUEST = 1000
MAX_RANGES = 10_000
STATUS_TASKS = 1000
MAX_HEAD_TASKS = 256
MAX_PIECES = MAX_SWEEP_BYTES // MAX_MESSAGE_BYTES + 2

Span = Literal["10m", "1h", "6h", "24h", "7d"]
WaitSeconds = Annotated[float, Meta(ge=0, le=MAX_WAIT_S)]
# Task indices as (start, stop) pairs, the stop excluded. None means every task.
TaskRanges = (
    Annotated[tuple[tuple[Index, Annotated[int, Meta(ge=1, le=MAX_TASKS)]], ...], Meta(max_length=MAX_RANGES)]
    | None
)


class Part(Wire):
    """A piece of an answer. The `data` of all `count` pieces, joined, is the view or a `Failure`."""

    index: int
    count: int
    data: bytes
    failed: bool = False


class Failure(Wire):
    """`by_caller` tells an `InputError` from a `ClusterError`."""

    code: str
    message: str
    by_caller: bool


# Requests. `job` is the caller's own id or newest job of that name, else a unique prefix of anyone's id.


class NewJob(Wire):
    # One form, so that no id can pass for a name that another client would type.
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    spec: JobSpec


class Submit(Wire, tag="submit"):
    """Answers `list[Receipt]` once the jobs are in the journal. All are taken, or none."""

    jobs: Annotated[list[NewJob], Meta(min_length=1, max_length=MAX_JOBS_PER_REQUEST)]


class ListJobs(Wire, tag="jobs"):
    """Answers a `JobPage`, newest first. `before` is the previous page's `next`. `name` is a glob."""

    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000
    before: Amount | None = None
    states: tuple[TaskState, ...] = ()
    name: Name | None = None
    owner: Name | None = None
    since: Seconds = 0


class GetStatus(Wire, tag="status"):
    """Answers a `JobStatus` with the first `limit` of the chosen tasks, once those end or `wait_s` is up."""

    job: Name
    tasks: TaskRanges = None
    limit: Annotated[int, Meta(ge=0, le=10_000)] = STATUS_TASKS
    wait_s: WaitSeconds = 0


class Wait(Wire, tag="wait"):
    """Answers `list[JobSummary]` once all the jobs (or their chosen tasks) have ended, or after `wait_s`.

    With `tasks`, each summary's `state` and `counts` cover only those. With `seen`, it also answers
    as soon as the sum of the jobs' revisions differs from it.
    """

    jobs: Annotated[list[Name], Meta(min_length=1, max_length=MAX_JOBS_PER_REQUEST)]
    wait_s: WaitSeconds = 0
    tasks: TaskRanges = None
    seen: Amount | None = None


class Cancel(Wire, tag="cancel"):
    """Answers a `Change`. Running tasks end once their node has stopped them, with `force` at once."""

    job: Name
    tasks: TaskRanges = None
    force: bool = False


class CancelMany(Wire, tag="cancel_many"):
    """As a `Cancel` for each, all or none. Answers `list[Change]`."""

    jobs: Annotated[list[Id], Meta(min_length=1, max_length=MAX_JOBS_PER_REQUEST)]
    tasks: TaskRanges = None
    force: bool = False


class CancelAll(Wire, tag="cancel_all"):
    """Answers `list[Change]`, for up to `MAX_JOBS_PER_REQUEST` jobs of the caller's, or of this `owner`."""

    owner: Name | None = None
    force: bool = False


class Share(Wire, tag="share"):
    """Lets every client read the job, or no longer. Answers its `JobSummary`."""

    job: Name
    shared: bool = True


class SetSecret(Wire, tag="set_secret"):
    """Answers None."""

    name: Name
    value: str

    def __repr__(self) -> str:
        return f"SetSecret({self.name!r})"


class EncryptSecret(Wire, tag="encrypt_secret"):
    """Stores nothing. Answers the `bytes` for the `encrypted_secrets` of a job of the caller's."""

    name: Name
    value: str

    def __repr__(self) -> str:
        return f"EncryptSecret({self.name!r})"


class RemoveSecret(Wire, tag="remove_secret"):
    """Answers None."""

    name: Name


class ListSecrets(Wire, tag="secrets"):
    """Answers the caller's `list[SecretView]`, by name."""


class GetHealth(Wire, tag="health"):
    """Answers a `Health`."""


class GetAudit(Wire, tag="audit"):
    """Answers the last `limit` that match, as a `list[AuditEntry]` with the oldest first."""

    limit: Amount
    since: Seconds = 0
    by: Name | None = None


class Retry(Wire, tag="retry"):
    """Answers a `Change`. A repeat with the same random `token` does nothing more."""

    job: Name
    token: Id
    tasks: TaskRanges = None
    update: JobUpdate = JobUpdate()


class Update(Wire, tag="update"):
    """Answers a `Receipt`."""

    job: Name
    update: JobUpdate


class GetSpec(Wire, tag="spec"):
    """Answers the `JobSpec` with its sweep's values, and with ids for the jobs that it runs after."""

    job: Name


class Scale(Wire, tag="scale"):
    """Answers a `Change`: how many of a service's tasks were added or are being stopped."""

    job: Name
    count: Count


class Remove(Wire, tag="rm"):
    """Deletes ended jobs, all or none, and answers None. It takes full ids, so that a repeat is safe.

    Without `force`, it refuses a job that has the only copy of a result or a checkpoint.
    """

    jobs: Annotated[list[Id], Meta(min_length=1, max_length=MAX_JOBS_PER_REQUEST)]
    force: bool = False


class MarkFetched(Wire, tag="fetched"):
    """The caller has a copy of these results, by task and attempt. Only the owner counts. Answers None."""

    job: Id
    attempts: Annotated[list[tuple[Index, Amount]], Meta(max_length=10_000)]
    # By task and the checkpoint's `save`.
    checkpoints: Annotated[list[tuple[Index, Amount]], Meta(max_length=10_000)] = []
    # Across nodes `attempts` stand for rank 0. These are the others, with their ranks.
    members: Annotated[list[tuple[Index, Amount, Rank]], Meta(max_length=10_000)] = []


class GetStorage(Wire, tag="storage"):
    """Answers a `Storage`."""


class Why(Wire, tag="why"):
    """Answers an `Explanation`."""

    job: Name
    node: Name | None = None


class GetSeries(Wire, tag="series"):
    """Answers a `Series`. Without an `attempt`, it is of the accepted one, else of the latest."""

    job: Name
    task: Index = 0
    attempt: Amount | None = None
    rank: Rank = 0


class ListNodes(Wire, tag="nodes"):
    """Answers `list[NodeView]`, by name."""


class ListPools(Wire, tag="pools"):
    """Answers `list[PoolView]`, by name."""


class GetUsage(Wire, tag="usage"):
    """Answers `list[UsageView]`, by period and pool. Times are seconds since the Unix epoch."""

    since: Seconds | None = None
    until: Seconds | None = None
    period: Literal["hour", "day", "week", "month", "all"] = "all"
    pool: Name | None = None


class ListUsers(Wire, tag="users"):
    """Answers `list[UserView]`, by owner."""


class GetOwnerUsage(Wire, tag="owner_usage"):
    """Answers `list[OwnerUsage]`, by owner."""

    since: Seconds | None = None
    until: Seconds | None = None
    pool: Name | None = None


class GetHistory(Wire, tag="history"):
    """Answers a `ClusterHistory` of the last `span_s`, to an admin."""

    span_s: Seconds


class Drain(Wire, tag="drain"):
    """Answers the `NodeView`."""

    node: Name
    evict: bool = False
    # With `evict`, the most that its tasks get of their `kill_grace`.
    grace_s: Seconds | None = None


class Resume(Wire, tag="resume"):
    """Answers the `NodeView`."""

    node: Name


class Label(Wire, tag="label"):
    """None removes a label. Answers the `NodeView`."""

    node: Name
    labels: Annotated[dict[Name, Name | None], Meta(max_length=256)]


class Forget(Wire, tag="forget"):
    """Answers the `NodeView` as it was."""

    node: Name


class AccessChanged(Wire, tag="access"):
    """An admin tells of a change in who may connect, made by `by` at the time `at`. Answers None.

    It is audited. A revoked client's jobs are cancelled unless `keep_jobs`, and a revoked node is
    forgotten. Changes are numbered from 1 in each access `list_id`, and must come in order.
    A repeat does nothing.
    """

    list_id: Id
    number: Amount
    at: Seconds
    by: Name
    action: Literal["invite", "renew", "revoke", "expire"]
    role: Literal["node", "client"]
    name: Name
    admin: bool = False
    keep_jobs: bool = False


class ReadLogs(Wire, tag="logs"):
    """Answers a `LogPage`. With nothing new, it waits up to `wait_s` for output or the end."""

    job: Name
    task: Index | None = None
    cursor: Amount = 0
    wait_s: WaitSeconds = 0


class LogHeads(Wire, tag="heads"):
    """The start of each stream of these tasks, which is stored apart from its rest."""

    first: Index
    count: Annotated[int, Meta(ge=1, le=MAX_HEAD_TASKS)]


class LogStream(Wire, tag="rest"):
    task: Index
    attempt: Amount
    stream: Literal["stdout", "stderr"]
    rank: Rank = 0


class LogEnds(Wire, tag="ends"):
    """Both streams of an attempt in the order in which they were stored, each after a cursor of its own.

    Those are from `SeekLogs`. With 0, the stream is whole, with its head.
    """

    task: Index
    attempt: Amount
    rank: Rank
    stdout: Amount
    stderr: Amount


class SeekLogs(Wire, tag="seek_logs"):
    """Answers the cursor at the end of all output, or one that about `last_bytes` of a stream's rest follow.

    That is 0 if the whole rest does.
    """

    job: Name
    rest_of: LogStream | None = None
    last_bytes: Amount = 0


class ReadLogPart(Wire, tag="log_part"):
    """Answers a `LogPage` of some heads, one stream's rest or an attempt's ends, between two cursors."""

    job: Name
    part: LogHeads | LogStream | LogEnds
    cursor: Amount
    until: Amount


class ReadBids(Wire, tag="bids"):
    """Answers a `BidPage`: the `last` matching events without a cursor, else those that follow it.

    Without a cursor, it looks only from `since` to `until`, and only for that `auction`.
    """

    job: Name | None = None
    node: Name | None = None
    cursor: Amount | None = None
    last: Annotated[int, Meta(ge=0, le=100_000)] = 200
    wait_s: WaitSeconds = 0
    since: Seconds = 0
    until: Seconds | None = None
    auction: Name | None = None


class GetCensus(Wire, tag="census"):
    """Answers a `Census`."""


class GetNode(Wire, tag="node"):
    """Answers a `NodeDetail`."""

    node: Name


class GetClusterMap(Wire, tag="map"):
    """Answers a `ClusterMap`. In a large cluster it may be some seconds old."""


class GetTimeline(Wire, tag="timeline"):
    """Answers a `Timeline` of the last `span`. In a large cluster it may be some seconds old."""

    span: Span


class FindJobs(Wire, tag="find_jobs"):
    """Answers `JobRows`, newest first. Each word of `text` is in name, owner or command, or starts the id."""

    text: Name = ""
    state: TaskState | None = None
    owner: Name | None = None
    since: Seconds = 0
    before: Amount | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class RankNodes(Wire, tag="rank_nodes"):
    """Answers the `Rankings` of the nodes as they are now, with the job's failures before the time `at`."""

    job: Name
    nodes: Annotated[list[Name], Meta(max_length=64)]
    at: Seconds


class OpenStream(Wire, tag="stream"):
    """Answers a `streams.Route`. `id` is random. With an `attempt`, it is for a stream that is open."""

    id: Id
    job: Name
    target: Target
    task: Index | None = None
    rank: Index = 0
    attempt: Amount | None = None


class Piece(Wire, tag="piece"):
    """A piece of a request that is too large for one message. All have one reply subject, and go in order."""

    index: Amount
    count: Annotated[int, Meta(ge=1, le=MAX_PIECES)]
    data: bytes


Request = (
    Submit
    | Scale
    | ListPools
    | GetUsage
    | ListUsers
    | GetOwnerUsage
    | GetHistory
    | ListJobs
    | GetStatus
    | Wait
    | Cancel
    | CancelMany
    | CancelAll
    | Share
    | SetSecret
    | EncryptSecret
    | RemoveSecret
    | ListSecrets
    | GetAudit
    | GetHealth
    | Retry
    | Update
    | GetSpec
    | Remove
    | MarkFetched
    | GetStorage
    | Why
    | GetSeries
    | ListNodes
    | Drain
    | Resume
    | Label
    | Forget
    | AccessChanged
    | ReadLogs
    | SeekLogs
    | ReadLogPart
    | ReadBids
    | GetCensus
    | GetNode
    | GetClusterMap
    | GetTimeline
    | FindJobs
    | RankNodes
    | OpenStream
)

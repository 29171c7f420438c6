"""The journal's records. Each is a fact with its outcome, so replay decides nothing.

Any prefix of the records is a sound state. Times are seconds since the Unix epoch. A new kind of record, or
a field that an older requester must not ignore, needs a new `FORMAT` in `store/envelopes.py`.
"""

from bidwire_requester.state.entities import Vote, WholeEnding
from bidwire_requester.state.fleet_records import FleetRecord
from bidwire_shared.model.job import AttemptState, JobSpec, TaskState
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.usage import Metrics, Usage
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.wire import Wire


class Submitted(Wire, tag="submitted"):
    """`after` and `after_any` have the ids that the names in `spec` stood for."""

    job: str
    owner: str
    spec: JobSpec
    at: float
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    not_before: float | None = None
    urgent: bool = False


class BecameDue(Wire, tag="due"):
    """The job's start time has come."""

    job: str
    at: float


class Fired(Wire, tag="fired"):
    """A schedule makes this job, and next fires at `next_at`."""

    schedule: str
    job: str
    name: str
    at: float
    next_at: float


class Updated(Wire, tag="updated"):
    job: str
    update: JobUpdate
    not_before: float | None
    at: float
    urgent: bool = False


class Cancelled(Wire, tag="cancelled"):
    """Queued tasks among these are cancelled, and running ones are to be stopped.

    `grace_s` cuts short a longer `kill_grace`. `by` is who did it, unless that was the owner.
    """

    job: str
    tasks: list[tuple[int, int]]
    at: float
    grace_s: float | None = None
    by: str = ""


class Retried(Wire, tag="retried"):
    """Failed and cancelled tasks among these are queued again, with fresh budgets."""

    job: str
    tasks: list[tuple[int, int]]
    token: str
    at: float


class GivenUp(Wire, tag="given_up"):
    """Queued tasks among these fail without another attempt."""

    job: str
    tasks: list[tuple[int, int]]
    reason: str
    at: float


class Extended(Wire, tag="extended"):
    """The job gets this many more tasks, after its last."""

    job: str
    tasks: int
    at: float


class Scaled(Wire, tag="scaled"):
    """A service should now have this many tasks. The records that follow make it so."""

    job: str
    count: int


class Pinned(Wire, tag="pinned"):
    """Each of these queued tasks may run on its node alone."""

    job: str
    nodes: dict[int, str]
    at: float


class Shared(Wire, tag="shared"):
    job: str
    shared: bool


class JobsForgotten(Wire, tag="jobs_forgotten"):
    """`reason` is for whoever asks for one of them later."""

    jobs: list[str]
    reason: str = ""


class ResultPublished(Wire, tag="published"):
    """An attempt's outputs are stored. That may be before its end is known, or after it was given up."""

    job: str
    index: int
    number: int
    rank: int = 0


class ResultsFetched(Wire, tag="fetched"):
    """The job's owner has a copy of these results, each a task's index and an attempt's number.

    And of these `checkpoints`, each a task's index and a save. Across nodes `attempts` stand for rank 0, and
    `members` are the others, with their ranks.
    """

    job: str
    attempts: list[tuple[int, int]]
    checkpoints: list[tuple[int, int]] = []
    members: list[tuple[int, int, int]] = []


class ResultsRemoved(Wire, tag="results_removed"):
    job: str
    attempts: list[tuple[int, int]]
    reason: str
    checkpoints: list[tuple[int, int]] = []
    members: list[tuple[int, int, int]] = []


class CheckpointSaved(Wire, tag="checkpoint_saved"):
    """A whole save is stored. It becomes the task's current one if `Task.may_save` allows that.

    It has not `advanced` if only logs have changed.
    """

    job: str
    index: int
    number: int
    save: int
    at: float
    size_bytes: int
    advanced: bool = True


class CheckpointNotSaved(Wire, tag="checkpoint_not_saved"):
    """An empty `reason` takes back the last."""

    job: str
    index: int
    number: int
    reason: str


class LogsRemoved(Wire, tag="logs_removed"):
    """Some or all of the job's output is no longer kept."""

    job: str
    reason: str


class Notified(Wire, tag="notified"):
    """The notice has been posted, or with an `error` given up."""

    job: str
    notice: str
    error: str = ""


# These come from the stores, which may not know yet that the job has been forgotten. They then do nothing.
StoreRecord = (
    ResultPublished
    | ResultsFetched
    | ResultsRemoved
    | LogsRemoved
    | CheckpointSaved
    | CheckpointNotSaved
    | Notified
)


class Restored(Wire, tag="restored"):
    """The journal came back from a backup. Each job's attempts pass over `skip` numbers.

    Nodes may hold the output of attempts that were awarded after the backup, and would store it as that of
    a new attempt with the same number.
    """

    at: float
    skip: int


class Awarded(Wire, tag="awarded"):
    job: str
    node: str
    first_seq: int
    grants: list[Grant]


class Placed(Wire, tag="placed"):
    """One auction's awards, on all of its nodes or on none. Format 1 has each `Awarded` by itself.

    For a job across nodes, they are the members of one attempt, by rank.
    """

    awards: list[Awarded]


class Preempted(Wire, tag="preempted"):
    """These attempts are to be stopped, for the `job`, or without one for a GPU's user outside Bidwire.

    With `moves`, room is held for each of them elsewhere. A member takes its attempt's others with it.
    """

    node: str
    seqs: list[int]
    grace_s: float
    job: str = ""
    moves: bool = False


class AttemptStarted(Wire, tag="started"):
    node: str
    seq: int
    at: float
    fresh_folder: bool = False


class AttemptEnded(Wire, tag="ended"):
    """`then` is the task's next state. `at` is by the requester's clock, the other times by the node's.

    For a verified task, `vote` is where it stands now, and `rejected` has the numbers of the outvoted.
    A `free` failure costs the task no retry. A member of an attempt across nodes may end so that it
    `stops_members`, and the last to end says how the `whole` has.
    """

    node: str
    seq: int
    at: float
    state: AttemptState = "succeeded"
    then: TaskState = "succeeded"
    exit_code: int | None = None
    error: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    fresh_folder: bool = False
    result: str | None = None
    digest: str | None = None
    vote: Vote | None = None
    rejected: tuple[int, ...] = ()
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    free: bool = False
    stops_members: bool = False
    whole: WholeEnding | None = None
    usage: Usage | None = None
    metrics: Metrics | None = None


class AttemptReturned(Wire, tag="returned"):
    """It never started, so it leaves no trace in its task."""

    node: str
    seq: int
    at: float


class AttemptAdopted(Wire, tag="adopted"):
    """A lost attempt turned out to be alive before it was replaced."""

    node: str
    seq: int


class NodeJoined(Wire, tag="joined"):
    """A node started, changed its info or came back. It is no longer lost or stopped."""

    node_id: str
    incarnation: int
    boot: str
    revision: int
    info: NodeInfo
    last_seq: int


class NodeStopped(Wire, tag="node_stopped"):
    node: str


class NodeLost(Wire, tag="node_lost"):
    node: str
    at: float


class NodeDrained(Wire, tag="drained"):
    """With `evict`, its running attempts are to be stopped."""

    node: str
    draining: bool
    evict: bool = False
    grace_s: float | None = None


class NodeLabelled(Wire, tag="labelled"):
    """None removes a label."""

    node: str
    labels: dict[str, str | None]


class NodeReleased(Wire, tag="released"):
    """Its token has changed, so another machine may take its name."""

    node: str


class NodeForgotten(Wire, tag="node_forgotten"):
    node: str


class SecretSet(Wire, tag="secret_set"):
    owner: str
    name: str
    encrypted: bytes
    at: float


class SecretRemoved(Wire, tag="secret_removed"):
    owner: str
    name: str


class SecretsRevoked(Wire, tag="secrets_revoked"):
    """All of an owner's go: those that are stored, and those that their jobs carry."""

    owner: str


class Audited(Wire, tag="audited"):
    """`owner` is the target's, if that is a job. `access_change` is an access list's id, and a number."""

    at: float
    by: str
    action: str
    target: str
    detail: str = ""
    owner: str = ""
    access_change: tuple[str, int] | None = None


class Fragment(Wire, tag="fragment"):
    """A piece of a record that is too large for one message. Without its last piece, it never happened."""

    index: int
    count: int
    data: bytes


Record = (
    Submitted
    | BecameDue
    | Fired
    | Updated
    | Cancelled
    | Retried
    | GivenUp
    | Extended
    | Scaled
    | Pinned
    | Shared
    | JobsForgotten
    | StoreRecord
    | Restored
    | Awarded
    | Placed
    | Preempted
    | AttemptStarted
    | AttemptEnded
    | AttemptReturned
    | AttemptAdopted
    | NodeJoined
    | NodeStopped
    | NodeLost
    | NodeDrained
    | NodeLabelled
    | NodeReleased
    | NodeForgotten
    | SecretSet
    | SecretRemoved
    | SecretsRevoked
    | Audited
    | FleetRecord
)

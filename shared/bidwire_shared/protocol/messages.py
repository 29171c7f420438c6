"""What nodes and the requester say to each other.

The requester numbers a node's attempts 1, 2, 3, and both sides call an attempt by that `seq`. Any
message may be lost, repeated or late: each side repeats what matters until it sees the effect.
"""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from bidwire_shared.model.job import Index, JobSpec, Rank
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import MAX_GPUS, Room, Shares
from bidwire_shared.model.usage import GpuUse, History, Metrics, Sample, Usage
from bidwire_shared.model.volumes import Picks, VolumeIds
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.placement import Lead
from bidwire_shared.wire import MAX_MESSAGE_BYTES, Amount, Id, Name, Price, Reason, Seconds, Wire, encode

MAX_AUCTION_TASKS = 256
TaskCount = Annotated[int, Meta(ge=0, le=MAX_AUCTION_TASKS)]
ExitCode = Annotated[int, Meta(ge=0, le=255)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Stage = Literal["listening", "preparing", "ready"]


class Fragmentation(Wire):
    """In thousandths of a GPU."""

    before: Price
    after: Price


# From a node.


class Heartbeat(Wire, tag="heartbeat"):
    """`held` is every attempt that the node has applied and whose end is not yet acknowledged.

    `info` comes at the start, on a change of `revision`, and when the requester asks for it. `boot`
    changes when the machine restarts, which may have cost the node its latest records. The attempts
    in `publishing` no longer take room.
    """

    revision: Amount
    held: list[Amount]
    boot: Name = ""
    info: NodeInfo | None = None
    publishing: list[Amount] = []


class Goodbye(Wire, tag="goodbye"):
    """The agent stops cleanly, and leaves its tasks running."""


class Offer(Wire):
    """The terms for one task, given that the bid's earlier offers are taken."""

    price: Price
    shares: Shares = ()
    fragmentation: Fragmentation | None = None
    picks: Picks = ()


class Bid(Wire, tag="bid"):
    """`offers` could start now, and `follow_on` more (a prefetch) as tasks of the same needs end."""

    auction: Amount
    offers: Annotated[list[Offer], Meta(max_length=MAX_AUCTION_TASKS)] = []
    follow_on: TaskCount = 0
    mix_version: Amount = 0
    # The seqs of the attempts that would have to stop for it.
    stops: list[Amount] = []


class Decline(Wire, tag="decline"):
    """`busy` holds until a task ends there. `for_good` holds for this job while this agent runs.

    `cause` is one word for metrics: busy, engine, workdir, disk, input, bid_hook or other.
    """

    auction: Amount
    reason: Reason
    for_good: bool = False
    busy: bool = False
    cause: Name = "other"


class Started(Wire, tag="started"):
    seq: Amount
    at: Seconds
    fresh_folder: bool = False


class Ended(Wire, tag="ended"):
    """`exited`: by itself, a timeout or a limit. `stopped`: on request. `lost`: its keeper died.

    `result` is where its outputs were published. For a job with `verify`, `digest` is the hash of the exit
    code, stdout and outputs of a command that ran to its own end. The sizes are those of its stored output.
    With `rerun`, the node says that the failure is its own, and asks that it cost the task no retry.
    """

    seq: Amount
    at: Seconds
    how: Literal["exited", "stopped", "lost"] = "exited"
    exit_code: ExitCode | None = None
    error: Reason | None = None
    started_at: Seconds | None = None
    fresh_folder: bool = False
    result: Annotated[str, Meta(max_length=4096)] | None = None
    digest: Name | None = None
    stdout_bytes: Amount = 0
    stderr_bytes: Amount = 0
    rerun: bool = False
    usage: Usage | None = None
    metrics: Metrics | None = None


class Returned(Wire, tag="returned"):
    """The node has not started this attempt and never will, so its task may move at no cost."""

    seq: Amount
    reason: Reason


class Contact(Wire):
    """Where a member of a task across nodes is reached. Rank 0 also makes the attempt's `secret`.

    `server` is the address at which its node reaches NATS. Both hosts are empty for one on loopback.
    """

    port: Port
    host: Name = ""
    server: Name = ""
    secret: Name = ""


class Present(Wire, tag="present"):
    """A member waits for `Gathered` while `listening`, and for `Go` once `ready`."""

    seq: Amount
    contact: Contact
    stage: Stage = "listening"


UpItem = Heartbeat | Goodbye | Bid | Decline | Started | Ended | Returned | Present


class SelfCheck(Wire):
    """For `doctor`: the node's clock, and what is wrong with its disk and its GPUs, if anything."""

    time: Seconds
    disk: Reason = ""
    gpus: Reason = ""


class Up(Wire):
    """`incarnation` counts the agent's starts. Every award up to `applied` has been dealt with."""

    node_id: Id
    incarnation: Amount
    # Well below the bound of a seq, since the requester counts on from here.
    applied: Annotated[int, Meta(ge=0, le=2**53)]
    items: list[UpItem]
    # It comes with each heartbeat.
    self_check: SelfCheck | None = None


# From the requester.


class Welcome(Wire, tag="welcome"):
    revision: Amount
    heartbeat_s: Annotated[float, Meta(ge=0.01, le=3600)]


class Introduce(Wire, tag="introduce"):
    """Asks for a heartbeat with the node's info."""


class Refusal(Wire, tag="refusal"):
    """Another node has this name. The agent stops its tasks, which have been replaced, and exits."""

    reason: Reason


class NewMix(Wire, tag="mix"):
    mix: Mix


class Ask(Wire, tag="ask"):
    """Asks for offers on `tasks` tasks, and for `follow_on` more. `spec` has no `env` values.

    `room` is what the requester believes free after its open auctions and its awards on their way.
    The node bids within it, so that a burst is priced as a trickle would be. `siblings` is how many of
    the job's tasks the node has. The job's `owner` is `untrusted` unless the cluster is theirs.
    """

    auction: Amount
    job: Id
    spec: JobSpec
    room: Room
    tasks: TaskCount = 1
    follow_on: TaskCount = 0
    siblings: Amount = 0
    lead: Lead = "cpu"
    owner: Name = ""
    untrusted: bool = False
    # What the task could use of a node's `holds`.
    wanted: tuple[Name, ...] = ()
    # The seqs of attempts that would be stopped first, whose room the node is to count as free.
    stopping: list[Amount] = []


class Grant(Wire, array_like=True):
    """`values` are the task's, for the names of a sweep. Across nodes, `members` names them by rank.

    The journal's copy leaves out both.
    """

    index: Index
    number: Amount
    shares: Shares = ()
    follow_on: bool = False
    values: tuple[str, ...] = ()
    rank: Rank = 0
    members: tuple[Name, ...] = ()
    volume_ids: VolumeIds = ()


class Resume(Wire):
    """The save from which a task goes on: its attempt's `number`, and `save`. Both are 0 if it has none."""

    number: Amount = 0
    save: Amount = 0


class Award(Wire, tag="award"):
    """The attempts `first_seq`, `first_seq + 1` and so on. `secrets` has the values that the job names."""

    first_seq: Amount
    job: Id
    spec: JobSpec
    grants: list[Grant]
    owner: Name = ""
    untrusted: bool = False
    secrets: dict[str, str] = {}
    # For a job with a checkpoint, by index: the tasks that have run before.
    resumes: dict[int, Resume] = {}


class Stop(Wire, tag="stop"):
    """`grace_s` cuts short a longer `kill_grace`."""

    seqs: list[Amount]
    grace_s: Seconds | None = None


class NewTimeout(Wire, tag="timeout"):
    """It replaces these attempts' timeout, and counts from their start as that did."""

    seqs: list[Amount]
    timeout_s: Seconds | None


class Ack(Wire, tag="ack"):
    """The journal has these attempts' starts, or their ends."""

    started: list[Amount] = []
    ended: list[Amount] = []


class Peers(Wire):
    """The members of one attempt, by rank."""

    hosts: tuple[Name, ...]
    ports: tuple[Port, ...]
    secret: Name = ""


class Gathered(Wire, tag="gathered"):
    seq: Amount
    peers: Peers


class Go(Wire, tag="go"):
    """Every member is ready."""

    seq: Amount


DownItem = Welcome | Introduce | Refusal | NewMix | Ask | Award | Stop | NewTimeout | Ack | Gathered | Go


class Leader(Wire):
    """Names a leader. It is also what a new one announces, so that the nodes speak up at once."""

    cluster: Id
    epoch: Amount


class Down(Wire):
    """For one start of one agent. No award up to `settled` will come again, applied or not."""

    leader: Leader
    node_id: Id
    incarnation: Amount
    settled: Amount
    items: list[DownItem]


# Output, which travels on a connection of its own.


class LogChunk(Wire):
    job: Id
    index: Index
    number: Amount
    stream: Literal["stdout", "stderr"]
    offset: Amount
    data: bytes
    rank: Rank = 0


class Measured(Wire):
    """A running attempt's use so far, and `now`."""

    seq: Amount
    usage: Usage
    now: Sample | None = None
    gpus: Annotated[list[GpuUse], Meta(max_length=MAX_GPUS)] = []
    metrics: Metrics | None = None


class AttemptHistory(Wire):
    """It replaces the attempt's earlier one."""

    job: Id
    index: Index
    number: Amount
    rank: Rank
    history: History


class UseReport(Wire):
    """Some of a node's attempts, and the `devices` that attempts hold. None of it enters the journal."""

    running: list[Measured] = []
    devices: Annotated[list[GpuUse], Meta(max_length=MAX_GPUS)] = []
    histories: list[AttemptHistory] = []


class LogBatch(Wire):
    """A request from a node, which the requester answers with an empty message once it is stored."""

    chunks: list[LogChunk]
    use: UseReport | None = None


def encode_in_parts(message: Up | Down) -> list[bytes]:
    """The message, split by its items where it is too large for NATS. Each part stands by itself."""
    data = encode(message)
    if len(data) <= MAX_MESSAGE_BYTES or len(message.items) < 2:
        return [data]
    half = len(message.items) // 2
    halves = (message.items[:half], message.items[half:])
    return [part for items in halves for part in encode_in_parts(replace(message, items=items))]

"""What goes into the node's state machine, and what comes out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bidwire_node.check_result import CheckResult
from bidwire_node.keeper.protocol import (
    Exited,
    Identity,
    Inventory,
    Kill,
    Notice,
    SetTimeout,
    Spawn,
    TaskVolume,
)
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.protocol.messages import (
    Ask,
    Bid,
    Contact,
    Decline,
    Down,
    Grant,
    Leader,
    Peers,
    Resume,
    Up,
)


class Checked(NamedTuple):
    """The late answer for an ask in `Commands.consult`."""

    ask: Ask
    checked: CheckResult


class Shipped(NamedTuple):
    """The cluster has all of this attempt's output."""

    seq: int


class Listening(NamedTuple):
    """The answer to `Commands.listens`, unless that is `Unprepared`: the member has its port."""

    seq: int
    contact: Contact


class Prepared(NamedTuple):
    """One answer to `Commands.prepares`: the inputs and the engine are ready, and `order` starts the task."""

    seq: int
    order: Spawn


class Unprepared(NamedTuple):
    """Another answer: the task cannot start, and fails."""

    seq: int
    at: float
    exit_code: int
    error: str


class Postponed(NamedTuple):
    """The third answer: the task cannot start here yet, and goes back to the queue."""

    seq: int
    reason: str


class Cleared(NamedTuple):
    """The first answer to `Commands.finishes`: nothing of the task runs. `error` is the engine's word on it.

    An attempt is `lost` after all if its outputs can no longer be trusted.
    """

    seq: int
    error: str | None = None
    lost: bool = False


class Stalled(NamedTuple):
    """The store is full or down, so the outputs wait on the node."""

    seq: int


class Delivered(NamedTuple):
    """The last answer: the outputs are published at `result`, except as `error` says.

    `stderr_bytes` is that log's size, if the agent has added a note to it.
    """

    seq: int
    result: str | None = None
    digest: str | None = None
    error: str | None = None
    stderr_bytes: int = 0


class ExitOverride(NamedTuple):
    """The node ends this attempt, or explains its end. With `rerun`, the task is not to blame."""

    seq: int
    exit_code: int
    error: str
    rerun: bool = False


class Reconnected:
    """The connection to NATS is new, so anything sent before may be gone."""


class Leaving:
    """The agent is about to stop."""


Progress = Listening | Prepared | Unprepared | Postponed | Cleared | Stalled | Delivered
# An `Inventory` comes first, and again after a keeper died. A `Leader` is a new one's announcement.
Event = (
    Down
    | Notice
    | Inventory
    | Leader
    | NodeInfo
    | Checked
    | Shipped
    | Progress
    | ExitOverride
    | Reconnected
    | Leaving
)


class Route(NamedTuple):
    """A member's way to the others: rank 0's address, as numbers, and its own network interface.

    `is_prefix` says that another interface's name starts with that one's.
    """

    rank_0: str
    interface: str = ""
    is_prefix: bool = False


class Launch(NamedTuple):
    """In `Commands`, `spec` has the task's own values in place of a sweep's placeholders, and
    the `secrets` in its `env`. `owner` and `untrusted` are the award's.
    """

    seq: int
    job: str
    spec: JobSpec
    grant: Grant
    owner: str = ""
    untrusted: bool = False
    secrets: dict[str, str] = {}
    resume: Resume | None = None
    # For a member of a task across nodes. It has the first in `Commands.prepares`, which finds the second.
    peers: Peers | None = None
    route: Route | None = None
    # Its folders on the grant's volumes, once they are made.
    volumes: tuple[TaskVolume, ...] = ()


class Finish(NamedTuple):
    identity: Identity
    exited: Exited


class Growth(NamedTuple):
    seq: int
    identity: Identity
    stdout_bytes: int
    stderr_bytes: int
    final: bool


@dataclass(slots=True)
class Commands:
    """The commands of one step. The machine's `applied` must be stored before any is carried out.

    A plain attempt is in `launches`. A staged one is in `prepares`, later in `spawns`, and once it has
    exited in `finishes`. `abandons` are those whose preparing or publishing is no longer wanted.
    `timeouts` are for attempts that are being prepared, or that run. A member of a task across nodes is in
    `listens` before all that.
    """

    launches: list[Launch] = field(default_factory=list)
    listens: list[Launch] = field(default_factory=list)
    prepares: list[Launch] = field(default_factory=list)
    spawns: list[Spawn] = field(default_factory=list)
    finishes: list[Finish] = field(default_factory=list)
    abandons: list[int] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    timeouts: list[SetTimeout] = field(default_factory=list)
    forgets: list[int] = field(default_factory=list)
    growths: list[Growth] = field(default_factory=list)
    consult: list[Ask] = field(default_factory=list)
    answers: list[tuple[Ask, Bid | Decline]] = field(default_factory=list)
    up: Up | None = None

"""What the agent and its keeper say to each other.

A keeper outlives upgrades of the agent, so these may gain fields but never lose or change one.
"""

from typing import Literal

from bidwire_node.keeper.view import View
from bidwire_shared.model.job import Terminal
from bidwire_shared.model.usage import Metrics, Usage
from bidwire_shared.model.volumes import VolumeRequest
from bidwire_shared.wire import Wire, encode

# The exit codes that Bidwire gives a task itself.
TIMED_OUT = 124
NODE_FAILED = 125
DISK_FULL = "the node's disk is full"
CANNOT_RUN = 126
NOT_FOUND = 127
OUT_OF_MEMORY = 137
# As after any SIGKILL.
OUT_OF_DISK = 137
# As after a hang-up.
INPUT_CUT = 129
# A container's client would keep Ctrl-P for itself. Docker takes no empty list, so these are never typed.
NO_DETACH_KEYS = "--detach-keys=ctrl-\\,ctrl-^,ctrl-_"


class StartError(Exception):
    """The task cannot run. The message is for its owner."""

    def __init__(self, exit_code: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Container(Wire):
    """`client` is the full path of the program that made it. `store` is the folder with its layers."""

    client: str
    name: str
    memory_bytes: int
    store: str = ""


class Staged(Wire):
    """All that an agent needs to finish an attempt that an earlier one prepared.

    `outputs` lie below `folder`, and are read with the rights of `user`. `hashed` asks for a digest.
    `boot` names the machine's start during which the task ran. A `confined` task has only its view's rights.
    """

    engine: str
    folder: str
    outputs: tuple[str, ...] = ()
    publish: str = "cluster"
    hashed: bool = False
    user: str | None = None
    container: Container | None = None
    boot: str = ""
    confined: bool = False
    # For a task with a checkpoint: the folder of its saves, where the keeper puts its `end_marks`.
    saves: str = ""


class TaskVolume(Wire):
    """The attempt's own `folder` on the node's volume `id`, which may hold `limit_bytes`."""

    request: VolumeRequest
    id: str
    folder: str
    limit_bytes: int


class Identity(Wire):
    """Which attempt a process is. The keeper stores it for the next agent."""

    job: str
    index: int
    number: int
    cpu_milli: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    shares: tuple[tuple[int, int], ...] = ()
    fresh_folder: bool = False
    staged: Staged | None = None
    rank: int = 0
    idle_timeout_s: float | None = None
    volumes: tuple[TaskVolume, ...] = ()


# From the agent.


class Confinement(Wire):
    """A sandbox. `home` is a lasting folder, which the keeper makes.

    `user` is as in its tasks' orders. `devices` are its files in /dev, besides the likes of /dev/null.
    """

    home: str
    view: View
    user: str | None = None
    devices: tuple[str, ...] = ()


class Spawn(Wire, tag="spawn"):
    """Run `argv` with exactly `env`. A repeat of a `seq` that the keeper holds does nothing.

    Without `cwd` it starts in a fresh folder, which is removed when the attempt is forgotten. A
    `memory_bytes` of 0 is no limit. Each output stream keeps its first `max_log_bytes`, and past that
    a line that says so and its last part (a quarter of the limit, at most 1 MiB).

    With `kill_with`, `argv` only stands for work that runs elsewhere, as a container's client does. A stop
    then runs `stop_with`, or else sends it alone SIGTERM, and SIGKILL comes only after `kill_with` has had
    its chance. With `merge_output`, the task's stderr is its stdout.

    `task_folder` is a folder that the agent made for this attempt alone. What it holds beyond
    `input_bytes` counts against the identity's `disk_bytes`.
    """

    seq: int
    identity: Identity
    argv: tuple[str, ...]
    env: dict[str, str]
    max_log_bytes: int
    cwd: str | None = None
    user: str | None = None
    timeout_s: float | None = None
    kill_grace_s: float = 10.0
    memory_bytes: int = 0
    hash_stdout: bool = False
    kill_with: tuple[str, ...] = ()
    task_folder: str | None = None
    input_bytes: int = 0
    stop_signal: str = "TERM"
    stop_with: tuple[str, ...] = ()
    merge_output: bool = False
    # Values to mask in its output. Like `env`, they are never written to disk.
    secrets: tuple[str, ...] = ()
    confinement: Confinement | None = None
    # A client gives its input, or it has a terminal. See `streams/`.
    stdin: bool = False
    terminal: Terminal | None = None
    # For further commands in it: the variables that have its secrets, and what starts one in its container.
    secret_names: tuple[str, ...] = ()
    exec_prefix: tuple[str, ...] = ()


class Kill(Wire, tag="kill"):
    """Stop the task by `stop_rule.py`, and SIGKILL the whole tree after its grace, or `grace_s` if less."""

    seq: int
    grace_s: float | None = None


class SetTimeout(Wire, tag="timeout"):
    """It counts from the task's start, and None is no limit. A task that is being stopped still ends."""

    seq: int
    timeout_s: float | None


class Forget(Wire, tag="forget"):
    """The cluster has these attempts' ends and output: remove their records, logs and folders."""

    seqs: list[int]


class Probe(Wire, tag="probe"):
    """Try whether this confinement holds. The answer is `Probed`."""

    confinement: Confinement


Order = Spawn | Kill | SetTimeout | Forget | Probe


# From the keeper.


class Running(Wire, tag="running"):
    """May be left out for an attempt that ends within moments.

    `pid` is its main process, and `mark` is on all its processes: see `processes/tree.py`.
    """

    seq: int
    at: float
    pid: int = 0
    mark: int = 0
    metrics_file: str = ""
    in_sandbox: bool = False


class LogGrew(Wire, tag="output"):
    """A running attempt's log files have grown to these sizes. Sent a few times a second at most."""

    seq: int
    stdout_bytes: int
    stderr_bytes: int


class Exited(Wire, tag="exited"):
    """Sent once it is on disk, the whole tree is dead and the log files are complete.

    `exit_code` is 128+N after signal N, 127 for a command not found, 126 for one that cannot run,
    124 after a timeout, 137 when out of memory or disk, 125 when the node failed it and None
    when lost. `error` says in words what Bidwire knows beyond the code. `stdout_sha256` covers the
    whole stream, also past the log's limit. `stdout_lost` and `stderr_lost` count bytes that a log lacks.

    The keeper's `usage` is the kernel's count for the processes that it reaped, and it names the
    `metrics_file` if there is one. The agent completes the first, and reads `metrics` from the second.
    """

    seq: int
    at: float
    how: Literal["exited", "stopped", "lost"] = "exited"
    exit_code: int | None = None
    error: str | None = None
    started_at: float | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    stdout_sha256: str | None = None
    stdout_lost: int = 0
    stderr_lost: int = 0
    usage: Usage | None = None
    metrics_file: str = ""
    metrics: Metrics | None = None


Notice = Running | LogGrew | Exited


class Probed(Wire, tag="probed"):
    """`trouble` says why tasks cannot be confined, and how to mend that."""

    trouble: str = ""


class Kept(Wire):
    """An attempt that the keeper holds: running unless it has `exited`."""

    seq: int
    identity: Identity
    started_at: float
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    exited: Exited | None = None
    running: Running | None = None


class Inventory(Wire):
    """The keeper's first message on a connection, sent after the previous agent's last order is done."""

    attempts: list[Kept]
    # Why the keeper cannot serve this folder. It exits after saying so.
    refusal: str | None = None
    # An older keeper would ignore these parts of an order: `confinement`, with `Probe`, and `secrets`.
    confines: bool = False
    masks: bool = False
    # It would drop the agent that sent it a `SetTimeout`.
    sets_timeouts: bool = False
    # It would have no socket for streams, and would ignore `stdin` and `terminal`.
    streams: bool = False


def frame(message: Inventory | list[Order] | list[Notice | Probed]) -> bytes:
    """A message as it travels: its length in four bytes, then MessagePack."""
    body = encode(message)
    return len(body).to_bytes(4) + body


def take_frames(buffer: bytearray) -> list[bytearray]:
    """Remove the complete messages from the front of `buffer`, and return their bodies."""
    bodies = []
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
        bodies.append(buffer[4:end])
        del buffer[:end]
    return bodies

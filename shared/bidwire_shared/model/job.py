"""A job as the cluster knows it: checked, with every unit resolved."""

import math
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from bidwire_shared.model.requirements import LEAST_BUILDING_S, Requirements
from bidwire_shared.model.resources import Resources
from bidwire_shared.wire import Name, Seconds, Wire

# Each names a module in `bidwire_node.engines`.
ENGINES = ("process", "container", "wasm")
MAX_TASKS = 1_000_000
MAX_RETRIES = 1000
MAX_REPLICAS = 15
MAX_TASK_NODES = 256
MAX_DEPENDENCIES = 5000
MAX_JOB_SECRETS = 32
# From here up, a priority that an admin gives puts the job ahead of other owners' too.
URGENT_PRIORITY = 100
# A job without the values of its sweep; all of those values; and the values of one task.
MAX_SPEC_BYTES = 256 * 1024
MAX_SWEEP_BYTES = 64 * 2**20
MAX_TASK_VALUES_BYTES = 16 * 1024
# The `kill_grace` of a job that has a checkpoint and names none: long enough to write a large model.
CHECKPOINT_GRACE_S = 300.0
# A job's timeout bounds its preparing too, but a short one must leave time to fetch an image.
LEAST_PREPARING_S = 600.0
MAX_TERMINAL_SIDE = 65535
TERM_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._+-]{0,63}\Z"

Index = Annotated[int, Meta(ge=0, lt=MAX_TASKS)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_TASK_NODES)]
Count = Annotated[int, Meta(ge=0, le=MAX_TASKS)]
JobType = Literal["batch", "service", "ops", "daemon"]
Placement = Literal["auto", "binpack", "spread", "balanced"]
StopSignal = Literal["TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "ABRT", "WINCH", "KILL"]
TaskState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
AttemptState = Literal["running", "succeeded", "failed", "cancelled", "lost", "preempted"]

TASK_STATES: tuple[TaskState, ...] = ("queued", "running", "succeeded", "failed", "cancelled")
ENDED_STATES = frozenset({"succeeded", "failed", "cancelled"})
# The storage or publisher that serves each scheme, where their names differ.
_SCHEMES = {"": "inline", "file": "local", "https": "http"}
# They start the other nodes' processes themselves.
_LAUNCHERS = ("mpirun", "mpiexec")


def _feature(address: str) -> str:
    scheme = address.partition(":")[0]
    return _SCHEMES.get(scheme, scheme)


class Origin(Wire):
    """Where the caller stood. A node that sees the same `folder` starts the task there, with this PATH.

    Without a `folder` the task starts elsewhere, and has the PATH only on the same machine.
    """

    machine: Name
    folder: str
    path: str = ""


class Producer(Wire):
    """What the requester notes of the job that an input names: its `publish`, and who may read it."""

    publish: str
    as_admin: bool = False


class Input(Wire):
    """What is put at `target` in a task's folder before it starts. "." is the folder itself.

    `source` is `upload:` or `file://` and then a full path (not percent-encoded), an `http://`, `https://`
    or `s3://` address, or empty for the inline `data`. `sha256` is the checksum of a download. For an
    upload, the client sets it to the name under which the cluster has the content, which may be `in_parts`.

    `job:JOB/PATH` is another job's output. The requester puts that job's id there, and sets `producer`.
    """

    source: str = ""
    target: str = "."
    data: bytes = b""
    sha256: Annotated[str, Meta(pattern=r"\A([0-9a-f]{64})?\Z")] = ""
    in_parts: bool = False
    producer: Producer | None = None

    @property
    def storage(self) -> str:
        """upload, inline, local, http, s3 or job."""
        return _feature(self.source)

    @property
    def job(self) -> str:
        """The job whose output it is, if any."""
        return self.source[4:].partition("/")[0] if self.source.startswith("job:") else ""

    @property
    def job_path(self) -> str:
        return self.source.partition("/")[2]

    @property
    def reads_from(self) -> str:
        """Its storage, or for another job's output that job's publisher."""
        return _feature(self.producer.publish if self.producer else self.source)


class Mount(Wire):
    """The node's file or folder `source`, which a container sees in place at `target`."""

    source: str
    target: str
    read_only: bool = False


class Verify(Wire):
    """Each task runs on `replicas` nodes, and at least `agree` of them must give one result."""

    replicas: Annotated[int, Meta(ge=2, le=MAX_REPLICAS)] = 3
    agree: Annotated[int, Meta(ge=2, le=MAX_REPLICAS)] = 2


class PoolShare(Wire):
    """A pool's part in a job. Either all of a job's pools have a `weight`, or capacity decides."""

    weight: Annotated[int, Meta(ge=0, le=10**6)] | None = None
    min: Count = 0
    max: Count | None = None


class GitState(Wire):
    """Of the repository that a job was submitted from. It is `dirty` if the tree differed from the commit.

    That is None if git took too long to tell.
    """

    commit: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40,64}\Z")]
    dirty: bool | None = False


class Terminal(Wire):
    """Its size, and its kind as TERM names it."""

    columns: Annotated[int, Meta(ge=1, le=MAX_TERMINAL_SIDE)] = 80
    rows: Annotated[int, Meta(ge=1, le=MAX_TERMINAL_SIDE)] = 24
    term: Annotated[str, Meta(pattern=TERM_PATTERN)] = "xterm"


class JobSpec(Wire):
    """With `shell`, `command` has one item, which runs through `sh -c` or by its `#!` line.

    `matrix` has a task for each combination of its values, the last name changing fastest. Empty `pools`
    means all of them, by capacity. In a container, `command` follows the image's or the given `entrypoint`,
    and `workdir` is a folder of the container. `module` is a file in the task's folder. Only a container or
    a module can have absolute input targets and outputs: on the node, those lie below the task's folder.
    `env_templates` names the variables in `env` whose values refer to the task's own: see `task_env.py`.
    """

    command: tuple[str, ...] = ()
    shell: bool = False
    name: Name = ""
    type: JobType = "batch"
    count: Annotated[int, Meta(ge=1, le=MAX_TASKS)] = 1
    matrix: Annotated[dict[Name, tuple[str, ...]], Meta(max_length=64)] = {}
    max_running: Annotated[int, Meta(ge=1, le=MAX_TASKS)] | None = None
    engine: Name = "process"
    image: str = ""
    entrypoint: tuple[str, ...] = ()
    module: str = ""
    resources: Resources = Resources()
    select: str = ""
    min_version: Name = ""
    env: dict[str, str] = {}
    workdir: str = ""
    origin: Origin | None = None
    inputs: Annotated[tuple[Input, ...], Meta(max_length=256)] = ()
    outputs: Annotated[tuple[str, ...], Meta(max_length=256)] = ()
    publish: str = "cluster"
    verify: Verify | None = None
    timeout_s: Seconds | None = None
    queue_timeout_s: Seconds | None = None
    kill_grace_s: Seconds = 10.0
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0
    on_lost: Literal["retry", "fail"] = "retry"
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] = 0
    after: Annotated[tuple[Name, ...], Meta(max_length=MAX_DEPENDENCIES)] = ()
    placement: Placement = "auto"
    pools: Annotated[dict[Name, PoolShare], Meta(max_length=256)] | None = None
    env_templates: tuple[str, ...] = ()
    mounts: Annotated[tuple[Mount, ...], Meta(max_length=256)] = ()
    stop_signal: StopSignal = "TERM"
    # The task's stderr is its stdout, as after `2>&1`. Only that keeps the order of the two exactly.
    merge_output: bool = False
    # Names of its owner's stored secrets, each of which becomes a variable.
    secrets: Annotated[tuple[Name, ...], Meta(max_length=MAX_JOB_SECRETS)] = ()
    # A folder in the task's own, which is saved at intervals and is in place for the next attempt.
    checkpoint: str = ""
    checkpoint_every_s: Seconds = 600.0
    after_any: Annotated[tuple[Name, ...], Meta(max_length=MAX_DEPENDENCIES)] = ()
    # In seconds since the Unix epoch.
    start_at: Seconds | None = None
    # A job with a cron line is a schedule: it never runs, and makes a job each time. See `cron.py`.
    cron: Annotated[str, Meta(max_length=512)] = ""
    git: GitState | None = None
    # Whether its tasks may be stopped and queued again to make room. None follows `checkpoint`.
    preemptible: bool | None = None
    requirements: Requirements | None = None
    # Each task runs on so many nodes at once, and has its `resources` on each.
    nodes: Annotated[int, Meta(ge=1, le=MAX_TASK_NODES)] = 1
    # The command runs on the first of them alone, and the task ends with it. None follows the program.
    only_rank_0: bool | None = None
    # A client gives its input, or it has a terminal, which starts out as the caller's `terminal` was.
    stdin: bool = False
    tty: bool = False
    terminal: Terminal | None = None
    idle_timeout_s: Seconds | None = None
    # The exit code with which a task asks to be queued again, at no cost in retries.
    requeue_on: Annotated[int, Meta(ge=1, le=255)] | None = None
    # The webhook that the requester posts the job's end to. Whoever has its address can post there too.
    notify: str = ""
    # Those of its `secrets` that the job itself carries, as `api.EncryptSecret` gave them for its owner.
    encrypted_secrets: Annotated[dict[Name, bytes], Meta(max_length=MAX_JOB_SECRETS)] = {}

    @property
    def takes_input(self) -> bool:
        """What a client has sent is not kept, so such a task starts only once."""
        return self.stdin or self.tty

    @property
    def oldest_node(self) -> str:
        """An older node would pass over some of the job's fields, and run it all the same."""
        is_new = self.env_templates or self.mounts or self.secrets or self.checkpoint or self.requirements
        if self.takes_input or self.idle_timeout_s or self.resources.volumes:
            return "0.2.0"
        new_input = any(item.in_parts or item.job for item in self.inputs)
        return "0.2.0" if is_new or new_input or self.stop_signal != "TERM" or self.nodes > 1 else ""

    @property
    def producers(self) -> list[str]:
        """The jobs whose outputs are among its inputs."""
        return [item.job for item in self.inputs if item.job] if self.inputs else []

    @property
    def upload_hashes(self) -> list[str]:
        """Under which the cluster has the job's uploads. One that is not sent yet is empty."""
        hashes = [item.sha256 for item in self.inputs if item.storage == "upload"]
        return [*hashes, self.requirements.sha256] if self.requirements else hashes

    @property
    def publisher(self) -> str:
        """cluster, local or s3."""
        return _feature(self.publish)

    @property
    def has_own_interpreter(self) -> bool:
        """Whether the command is a script with a #! line, which has to be written to a file."""
        return self.shell and self.command[0].startswith("#!")

    @property
    def is_staged(self) -> bool:
        """Whether its tasks need work of the agent's before or after they run. A plain task needs none."""
        has_files = bool(self.inputs or self.outputs or self.verify or self.checkpoint or self.requirements)
        if has_files or self.resources.volumes:
            return True
        return self.engine != "process" or self.has_own_interpreter or self.nodes > 1

    @property
    def starts_quickly(self) -> bool:
        """Whether its tasks are plain, or have only small inputs to copy into a folder of their own."""
        if not self.is_staged:
            return True
        small = all(
            it.storage == "inline" or (it.storage == "upload" and not it.in_parts) for it in self.inputs
        )
        more = self.workdir or self.verify or self.checkpoint or self.requirements or self.nodes > 1
        is_plain = self.engine == "process" and not (more or self.resources.volumes)
        return bool(self.inputs) and small and is_plain

    @property
    def is_preemptible(self) -> bool:
        """A task that is bound to its node has no other to go to, so its checkpoint is no consent."""
        return (
            bool(self.checkpoint) and not (self.on_every_node or self.takes_input)
            if self.preemptible is None
            else self.preemptible
        )

    @property
    def is_only_rank_0(self) -> bool:
        if self.nodes == 1 or self.only_rank_0 is not None:
            return bool(self.only_rank_0) and self.nodes > 1
        words = self.command[0].split() if self.shell else self.entrypoint + self.command
        # Debian has mpirun.openmpi beside mpirun.
        return any(word.rpartition("/")[2].partition(".")[0] in _LAUNCHERS for word in words[:1])

    @property
    def keeps_running(self) -> bool:
        return self.type in ("service", "daemon")

    @property
    def on_every_node(self) -> bool:
        return self.type in ("ops", "daemon")

    def longest_hold_s(self, has_started: bool = False) -> float:
        """For how long an attempt may hold a node's room: while it prepares, runs and stops."""
        if self.timeout_s is None:
            return math.inf
        prepares = not has_started and bool(self.inputs or self.engine != "process")
        builds = not has_started and self.requirements is not None
        before_s = prepares * max(self.timeout_s, LEAST_PREPARING_S) + builds * max(
            self.timeout_s, LEAST_BUILDING_S
        )
        return before_s + self.timeout_s + self.kill_grace_s

    def values_of(self, index: int) -> tuple[str, ...]:
        """One task's values, in the order of the names in `matrix`."""
        chosen = []
        for values in reversed(self.matrix.values()):
            index, at = divmod(index, len(values))
            chosen.append(values[at])
        return tuple(reversed(chosen))

    def without_values(self) -> "JobSpec":
        """The job with only the names of its sweep. A node gets each task's values with its award."""
        return replace(self, matrix=dict.fromkeys(self.matrix, ())) if self.matrix else self

    def without_secrets(self) -> "JobSpec":
        """The job as others than its owner and its winning nodes may see it.

        Inline data goes too, and so do the password and the query of an address, which may be a signature.
        """
        if not (self.env or self.inputs or self.notify or self.encrypted_secrets):
            return self
        inputs = tuple(replace(item, source=_public(item), data=b"") for item in self.inputs)
        env, encrypted = dict.fromkeys(self.env, ""), dict.fromkeys(self.encrypted_secrets, b"")
        return replace(self, env=env, inputs=inputs, notify="", encrypted_secrets=encrypted)


def _public(item: Input) -> str:
    if item.storage != "http":
        return item.source
    scheme, _, rest = item.source.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"

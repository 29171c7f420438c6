"""Jobs, tasks, attempts and nodes as the journal knows them. Snapshots store these by field name."""

from bisect import bisect_right
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from bidwire_requester.state import ranges
from bidwire_requester.state.ranges import Ranges
from bidwire_shared.model.job import AttemptState, JobSpec, TaskState
from bidwire_shared.model.node_description import MAX_LABELS, OWN_LABELS
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Shares
from bidwire_shared.model.usage import Metrics, Usage

TRANSITIONS: dict[TaskState, frozenset[TaskState]] = {
    "queued": frozenset({"running", "failed", "cancelled"}),
    "running": frozenset({"succeeded", "failed", "cancelled", "queued"}),
    "succeeded": frozenset(),
    "failed": frozenset({"queued"}),
    "cancelled": frozenset({"queued"}),
}
_TIMED_OUT = 124


class IllegalTransition(Exception):
    """A record asks for a change that the table does not allow."""


class Attempt(Struct, omit_defaults=True, gc=False):
    """`stop` says why the node is being told to stop it. `rejected` is verification's word.

    `result` is where its outputs were published. Its owner may have `fetched` them since, and
    `result_removed` says why the cluster no longer has them. The sizes of its output are known once it ends.
    A `free` failure is put down to the node, and costs the task no retry.

    An attempt across nodes has `members`, which are what the nodes run. The whole is on no node's list: it
    has rank 0's node and seq, counts as running until the last member ends, and has no result of its own.
    """

    job: str
    index: int
    number: int
    node: str
    seq: int
    state: AttemptState = "running"
    shares: Shares = ()
    gpu_ids: tuple[str, ...] = ()
    # It was prefetched: awarded to start once a task of the same needs has ended on its node.
    follow_on: bool = False
    stop: Literal["cancel", "evict", "preempt", "peer"] | None = None
    exit_code: int | None = None
    error: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    fresh_folder: bool = False
    result: str | None = None
    digest: str | None = None
    rejected: bool = False
    fetched: bool = False
    result_removed: str = ""
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    free: bool = False
    # The most that its stop allows of the job's `kill_grace`.
    grace_s: float | None = None
    # Whether it has saved a checkpoint that goes beyond the one that it started from.
    advanced: bool = False

    @property
    def ran_out_of_time(self) -> bool:
        """After it had advanced, so that the next attempt goes on from there, and nothing is amiss."""
        return self.advanced and self.exit_code == _TIMED_OUT

    # Once it is being preempted: for which job, or "" for a GPU's user outside Bidwire; whether it has a
    # place to move to; and, once it has ended, how much of its work was not saved.
    yields_to: str | None = None
    moves: bool = False
    lost_s: float = 0.0
    # Kept here, since that job may be forgotten first.
    yields_to_name: str = ""
    yields_to_owner: str = ""
    # If it was lost and then adopted: up to when its owner has been charged for it.
    charged_until: float = 0.0
    # The node's volume for each of the job's requests.
    volume_ids: tuple[str, ...] = ()
    rank: int = 0
    members: "tuple[Attempt, ...]" = ()
    # Once it has ended. The whole of an attempt across nodes has neither.
    usage: Usage | None = None
    metrics: Metrics | None = None

    @property
    def parts(self) -> "tuple[Attempt, ...]":
        """What each of its nodes runs, by rank."""
        return self.members or (self,)

    def part(self, rank: int) -> "Attempt | None":
        return self.parts[rank] if rank < len(self.parts) else None

    def limit_grace(self, grace_s: float | None) -> None:
        if grace_s is not None:
            self.grace_s = grace_s if self.grace_s is None else min(grace_s, self.grace_s)


class WholeEnding(Struct, frozen=True, omit_defaults=True, gc=False):
    """How an attempt across nodes has ended."""

    state: AttemptState
    exit_code: int | None = None
    error: str | None = None
    free: bool = False


class Vote(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a verified task stands. Its attempts numbered above `since` are the present round.

    `owed` is how many more replicas the round needs. `accepted` is the number of the attempt that won.
    """

    owed: int
    since: int = 0
    failed_rounds: int = 0
    accepted: int | None = None


class Checkpoint(Struct, omit_defaults=True, gc=False):
    """A task's current save, by the attempt `number`. `removed` says why the cluster no longer has it."""

    number: int
    save: int
    at: float
    size_bytes: int
    fetched: bool = False
    removed: str = ""


class Task(Struct, omit_defaults=True, gc=False):
    """A task that has had an attempt, or that is bound to a `node`.

    Its attempts numbered up to `forgiven` came before a `retry` by hand, and count against no limit.
    `queued_at` is when it last came back to the queue, and `given_up` is why it failed there.
    """

    state: TaskState
    attempts: list[Attempt]
    forgiven: int = 0
    node: str = ""
    vote: Vote | None = None
    queued_at: float = 0.0
    given_up: str = ""
    checkpoint: Checkpoint | None = None
    # Why its checkpoint's folder has not been saved since.
    not_saved: str = ""

    @property
    def last_number(self) -> int:
        return self.attempts[-1].number if self.attempts else 0

    def after(self, number: int) -> list[Attempt]:
        return self.attempts[bisect_right(self.attempts, number, key=attrgetter("number")) :]

    def attempt(self, number: int) -> Attempt | None:
        return next((attempt for attempt in self.after(number - 1)[:1] if attempt.number == number), None)

    def running(self) -> list[Attempt]:
        """What nodes run of it. There may be several: a verified task's replicas, or an attempt's members."""
        latest = self.after(self.vote.since) if self.vote else self.attempts[-1:]
        return [part for attempt in latest for part in attempt.parts if part.state == "running"]

    def saved_at(self, attempt: Attempt, now: float) -> float:
        """From when on the work of its last attempt would be lost. A save of logs alone keeps none."""
        saved = self.checkpoint.at if self.checkpoint and self.attempts[-1].advanced else 0
        return max(attempt.started_at or now, saved)

    def unsaved_s(self, ended: Attempt) -> float:
        end = ended.ended_at or 0.0
        return max(end - self.saved_at(ended, end), 0.0)

    def spent(self, state: AttemptState) -> int:
        return sum(attempt.state == state and not attempt.free for attempt in self.after(self.forgiven))

    def may_save(self, number: int, save: int) -> bool:
        """Whether that save may become the current one. None can once a later attempt has been awarded."""
        current = self.checkpoint
        return number == self.last_number and (not current or (number, save) > (current.number, current.save))

    def is_current(self, number: int, save: int) -> bool:
        return self.checkpoint is not None and (self.checkpoint.number, self.checkpoint.save) == (
            number,
            save,
        )

    @property
    def needs_checkpoint(self) -> bool:
        """Whether it has one that it may yet resume from, or that its owner has no copy of."""
        found = self.checkpoint
        return found is not None and not found.removed and not (found.fetched and self.state == "succeeded")

    def accepted(self) -> Attempt | None:
        """The attempt whose result stands."""
        if self.state not in ("succeeded", "failed") or self.given_up:
            return None
        return self.attempt(self.vote.accepted or 0) if self.vote else self.attempts[-1]


class Job(Struct, omit_defaults=True, gc=False):
    """Tasks that are not in `tasks` are `unstarted`, `dropped` by a cancel, or `expired` for `expiry`.

    `again` has the indices of those in `tasks` that wait for an attempt, and `last_failed` the latest to
    fail. `after` has the ids of its dependencies, and `awaits` those that have yet to succeed. Its
    unstarted tasks have been free to start since `ready_at`. `unfetched` counts the results of which the
    cluster has the only copy, and `logs_removed` says why some of its output is gone.
    """

    id: str
    owner: str
    spec: JobSpec
    order: int
    submitted_at: float
    counts: dict[TaskState, int]
    unstarted: Ranges = []
    dropped: Ranges = []
    tasks: dict[int, Task] = {}
    again: set[int] = set()
    last_failed: int | None = None
    ended_at: float | None = None
    revision: int = 0
    retry_token: str = ""
    ready_at: float = 0.0
    expired: Ranges = []
    expiry: str = ""
    after: tuple[str, ...] = ()
    awaits: dict[str, None] = {}
    scaled_to: int | None = None
    unfetched: int = 0
    logs_removed: str = ""
    shared: bool = False
    # Who last cancelled any of it, unless that was its owner.
    cancelled_by: str = ""
    # The ids of the jobs that only have to end. They are in `awaits` until then.
    after_any: tuple[str, ...] = ()
    # Its start time, until that has come. A schedule's next firing, and the job of its last.
    not_before: float | None = None
    last_made: str = ""
    # Whether nodes may run its tasks under an earlier timeout.
    has_new_timeout: bool = False
    # An admin has put it ahead of every owner's jobs.
    urgent: bool = False
    numbered_after: int = 0
    # Of its latest `Notice`: the id, and why that was given up.
    notice: str = ""
    notice_error: str = ""

    @property
    def is_deferred(self) -> bool:
        """Whether it may not start yet, for another job or for the time. A schedule never may."""
        return self.not_before is not None or bool(self.awaits)

    def readable_by(self, client: str, admin: bool) -> bool:
        """Whether they may see its command, values, logs and files."""
        return admin or self.shared or client == self.owner

    @property
    def count(self) -> int:
        """Above `spec.count` once it has been scaled up, or spread over every node."""
        return sum(self.counts.values())

    @property
    def state(self) -> TaskState:
        return overall_state(self.counts)

    def attempt(self, index: int, number: int) -> Attempt | None:
        return self.tasks[index].attempt(number) if index in self.tasks else None

    def part(self, index: int, number: int, rank: int = 0) -> Attempt | None:
        """What one node ran of that attempt."""
        attempt = self.attempt(index, number)
        return attempt.part(rank) if attempt else None

    def whole(self, part: Attempt) -> Attempt:
        """The attempt of which this is a member, or else itself."""
        return (self.spec.nodes > 1 and self.attempt(part.index, part.number)) or part

    def running_with(self, part: Attempt) -> list[Attempt]:
        """A running attempt, or all running members of the one that it is a member of. They stop together."""
        return self.tasks[part.index].running() if self.spec.nodes > 1 else [part]

    def next_number(self, index: int) -> int:
        """A restore raises `numbered_after`, so that no number is used twice."""
        return max(self.tasks[index].last_number if index in self.tasks else 0, self.numbered_after) + 1

    def is_unfetched(self, attempt: Attempt) -> bool:
        """Whether the cluster has the only copy of the attempt's result."""
        stored = attempt.result is not None and self.spec.publish == "cluster"
        return stored and not attempt.fetched and not attempt.result_removed

    @property
    def holds_checkpoints(self) -> bool:
        """Whether the cluster's own store has one that is still needed."""
        is_stored = bool(self.spec.checkpoint) and self.spec.publish == "cluster"
        return is_stored and any(task.needs_checkpoint for task in self.tasks.values())

    def task_state(self, index: int) -> TaskState:
        if task := self.tasks.get(index):
            return task.state
        if ranges.contains(self.expired, index):
            return "failed"
        return "cancelled" if ranges.contains(self.dropped, index) else "queued"

    def started_among(self, chosen: Ranges) -> list[tuple[int, Task]]:
        if ranges.size(chosen) < len(self.tasks):
            indices = (index for start, stop in chosen for index in range(start, stop))
            return [(index, self.tasks[index]) for index in indices if index in self.tasks]
        return [item for item in self.tasks.items() if ranges.contains(chosen, item[0])]

    def move(self, index: int, task: Task, state: TaskState) -> None:
        if state not in TRANSITIONS[task.state]:
            raise IllegalTransition(
                f"task {index} of {self.id}: {task.state} to {state} after {task.attempts}"
            )
        self.recount(task.state, state, 1)
        task.state = state
        if state == "queued":
            self.again.add(index)
        else:
            self.again.discard(index)

    def set_vote(self, index: int, task: Task, vote: Vote) -> None:
        """Call after `move`, since a verified task waits for attempts while others run."""
        task.vote = vote
        if vote.owed:
            self.again.add(index)
        else:
            self.again.discard(index)

    def take_unstarted(self, indices: list[int]) -> None:
        taken, self.unstarted = ranges.split(self.unstarted, ranges.of(indices))
        if ranges.size(taken) != len(indices):
            raise IllegalTransition(f"the tasks {indices} of {self.id} are not all queued")

    def recount(self, old: TaskState, new: TaskState, count: int) -> None:
        self.counts[old] -= count
        self.counts[new] += count


def overall_state(counts: dict[TaskState, int]) -> TaskState:
    if counts["running"]:
        return "running"
    if counts["queued"]:
        return "queued"
    if counts["cancelled"]:
        return "cancelled"
    return "failed" if counts["failed"] else "succeeded"


class Notice(Struct, frozen=True, gc=False):
    """A job's end that has yet to be posted to its `url`. It outlasts a `retry` or an `rm` of the job."""

    id: str
    url: str
    job: str
    name: str
    owner: str
    counts: dict[TaskState, int]
    submitted_at: float
    ended_at: float

    def __repr__(self) -> str:
        return f"Notice({self.id!r})"


class Forgotten(Struct, frozen=True, array_like=True, gc=False):
    """What is left of a job, so that asking for it gets a reason."""

    owner: str
    name: str
    reason: str


class Node(Struct, omit_defaults=True, gc=False):
    """`missing` maps the seq of each attempt lost with the node to its job and index, for adoption.

    `info` has the labels that an admin has set. `relabelled` has the agent's own value of each of those.
    A node is `released` from when its token is renewed or expires until it joins again. It may be away for
    as long as for a restart, and another machine may take its name.
    """

    id: str
    info: NodeInfo
    incarnation: int = 0
    boot: str = ""
    revision: int = 0
    last_seq: int = 0
    draining: bool = False
    stopped: bool = False
    lost_at: float | None = None
    missing: dict[int, tuple[str, int]] = {}
    relabelled: dict[str, str | None] = {}
    released: bool = False

    def label(self, changes: dict[str, str | None]) -> None:
        """None removes a label."""
        self.relabelled = {key: self.info.labels.get(key) for key in changes} | self.relabelled
        labels = {key: value for key, value in (self.info.labels | changes).items() if value is not None}
        self.info = replace(self.info, labels=labels)

    def keep_labels(self, old: "Node") -> None:
        """An admin's label holds until the agent is started with another value for it."""
        own = self.info.labels
        kept = [key for key, value in old.relabelled.items() if own.get(key) == value]
        if kept and len(own.keys() | kept) <= MAX_LABELS + len(OWN_LABELS):
            self.label({key: old.info.labels.get(key) for key in kept})

"""A job whose tasks each run to their end, on any node. Every other kind is this one with changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, takewhile
from typing import NamedTuple

from bidwire_requester.ranking.ranker import History
from bidwire_requester.state.entities import Attempt, Job, Node, Task, Vote, WholeEnding
from bidwire_requester.state.ranges import Ranges
from bidwire_requester.state.records import Record
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import AttemptState, JobSpec, TaskState

MAX_LOSSES = 3
MAX_PAUSE_S = 60.0
_FIRST_BACKOFF_S = 0.25

# Given the node of each running task and how many must go, chooses their indices.
ChooseSurplus = Callable[[dict[int, str], int], list[int]]


class Ending(NamedTuple):
    """How an attempt is about to end. A `free` failure costs no retry."""

    state: AttemptState
    digest: str | None = None
    free: bool = False
    exit_code: int | None = None
    error: str | None = None


class Outcome(NamedTuple):
    """The task's next state. The rest is for a kind whose attempts are compared, or have members."""

    then: TaskState
    vote: Vote | None = None
    rejected: tuple[int, ...] = ()
    stops_members: bool = False
    whole: WholeEnding | None = None


_SUCCEEDED = Outcome("succeeded")


def backoff_s(times: int, most: float) -> float:
    return min(_FIRST_BACKOFF_S * 2.0 ** min(times - 1, 20), most)


def cause_of(attempt: Attempt) -> str:
    if attempt.members and attempt.error:
        return attempt.error
    if attempt.error:
        return f"{attempt.error} (on {attempt.node})"
    return f"exit code {attempt.exit_code} on {attempt.node}"


def _losses(task: Task) -> int:
    """Since it last saved progress, so that a long run outlives any number of nodes."""
    fruitless = takewhile(lambda attempt: not attempt.advanced, reversed(task.after(task.forgiven)))
    return sum(attempt.state == "lost" and not attempt.free for attempt in fruitless)


class Batch:
    """A kind has no state of its own. It reads a job, and answers or gives records."""

    # Each task may run on one node only, which `bind` chooses.
    is_bound = False
    # Its tasks start again however they end, so it never succeeds and never makes room.
    restarts = False
    # A node with one of its tasks is not idle, and so is not scaled away.
    keeps_node_busy = True
    # A task that keeps failing on a node is kept off it. Not where that may leave it with none.
    avoids_failed_nodes = True
    # Its tasks may be sent ahead to a node, to start as others end.
    may_prefetch = True

    # What it wants.

    def nodes_needed(self, spec: JobSpec) -> int:
        """How many different nodes one task takes."""
        return 1

    def nodes_found(self, spec: JobSpec, pools: Iterable[str]) -> int:
        """How many of those it would have, out of nodes that are in these pools."""
        return len(list(islice(pools, self.nodes_needed(spec))))

    def unstarted(self, job: Job) -> int:
        """How many of its tasks have had no attempt, and may go to auction."""
        return job.counts["queued"] - len(job.again)

    def attempts_owed(self, job: Job, task: Task) -> int:
        """For a task that waits."""
        return 1

    def bind(self, job: Job, suitable: list[str], nodes: Mapping[str, Node], now: float) -> Iterator[Record]:
        """For a bound kind, when nodes have come or gone. Each record is applied before the next is made."""
        return iter(())

    def scale(self, job: Job, count: int, choose: ChooseSurplus, now: float) -> tuple[int, list[Record]]:
        """By how many tasks it changes, and the records that make it so."""
        raise InputError(f"only a service can be scaled, and job {job.id} has the type {job.spec.type}")

    def to_retry(self, job: Job, chosen: Ranges) -> Ranges:
        """Which of these a `retry` may queue again."""
        return chosen

    # Where it may run.

    def history(self, task: Task) -> dict[str, History]:
        """What the rankers should know of the task on each node, beyond its failures."""
        return {}

    def may_run(self, task: Task, node: str) -> bool:
        """Asked again at the award, since the answer may change during an auction."""
        return True

    # What an ending means.

    def outcome(self, job: Job, attempt: Attempt, ending: Ending) -> Outcome:
        task = job.tasks[attempt.index]
        if ending.state == "succeeded" and not self.restarts:
            return _SUCCEEDED
        if attempt.stop == "cancel":
            return Outcome("cancelled")
        if job.spec.takes_input and job.whole(attempt).parts[0].started_at is not None:
            return Outcome("failed")
        if ending.state == "lost":
            return Outcome("queued" if self.may_be_lost(job.spec, task) else "failed")
        costs = ending.state == "failed" and not (ending.free or self.restarts)
        return Outcome("failed" if costs and task.spent("failed") >= job.spec.retries else "queued")

    def may_be_lost(self, spec: JobSpec, task: Task) -> bool:
        return spec.on_lost == "retry" and (self.restarts or _losses(task) < MAX_LOSSES)

    def pause_s(self, job: Job, task: Task, ended: Attempt) -> float:
        """How long a task that is to run again waits, once this attempt of it is over."""
        # One that is still running was handed back unstarted.
        if ended.free or ended.ran_out_of_time or ended.state == "running":
            return 0
        times = self.setbacks(task, ended)
        return backoff_s(times, MAX_PAUSE_S) if times else 0

    def setbacks(self, task: Task, ended: Attempt) -> int:
        """The pause doubles with each."""
        return task.spent("failed") if ended.state == "failed" else 0

    def why_again(self, task: Task) -> str | None:
        """What a task that is between attempts has to run again for."""
        if task.attempts and task.attempts[-1].state in ("succeeded", "failed"):
            return f"about to run again after {cause_of(task.attempts[-1])}"
        return None

    def why_failed(self, job: Job, task: Task) -> str:
        return cause_of(task.attempts[-1])

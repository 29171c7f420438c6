"""Counts each node's failures in a row: among one job's tasks, one owner's jobs, or everyone's."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from bidwire_requester.kinds import kind_of
from bidwire_requester.nodes.node_index import PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.model.job import JobSpec

MIN_FAILURES = 3
_FIRST_WAIT_S = 10.0
_WAIT_FACTOR = 4.0
# A trial that fails may cost its task, and then they have to become rare.
_MAX_HARMLESS_WAIT_S = 600.0
_MAX_WAIT_S = 6 * 3600.0
_MAX_COUNTED = 256
_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|(ba|z)?sh|node|perl|ruby|julia|Rscript|torchrun|uv|run|exec)")


class Program(NamedTuple):
    """What a job runs, without its arguments. One owner's jobs with an equal one should fare alike."""

    engine: str
    image: str
    module: str
    workdir: str
    words: tuple[str, ...]


def program_of(spec: JobSpec) -> Program:
    return _program(spec.engine, spec.image, spec.module, spec.workdir, spec.command[:8])


@lru_cache(maxsize=128)
def _program(engine: str, image: str, module: str, workdir: str, command: tuple[str, ...]) -> Program:
    words = []
    for word in " ".join(part[:256] for part in command).split():
        if not word.startswith("-"):
            words.append(word)
            if not _INTERPRETER.fullmatch(word):
                break
    return Program(engine, image, module, workdir, tuple(words))


@dataclass(slots=True)
class Streak:
    """A node's failures since it last did well. Times are monotonic."""

    first_seq: int
    last_seq: int = 0
    # What failed: tasks by their index, or jobs by their id.
    failed: dict[int | str, Program] = field(default_factory=dict)
    longest_s: float = 0.0
    # The latest failure: when, in words, whether it had started, and whether it cost its task nothing.
    at: float = 0.0
    cause: str = ""
    started: bool = False
    harmless: bool = False
    failed_trials: int = 0
    # Whether the like of it is known to do well elsewhere. Until then the node is only passed over.
    proven: bool = False
    # Set while all that speaks against the node is that another has room for such tasks.
    only_for: PlacementRequest | None = None

    @property
    def trial_at(self) -> float:
        wait_s = _FIRST_WAIT_S * _WAIT_FACTOR ** min(self.failed_trials, 16)
        return self.at + min(wait_s, _MAX_HARMLESS_WAIT_S if self.harmless else _MAX_WAIT_S)

    @property
    def survival_s(self) -> float:
        """A task that has run this long is not failing as these did."""
        return 2 * self.longest_s + 1


class Scope:
    """The tasks of one `queued`, else the jobs of one `owner`, else all jobs."""

    def __init__(self, queued: QueuedJob | None = None, owner: str | None = None) -> None:
        self.queued, self.owner = queued, owner
        self.streaks: dict[NodeState, Streak] = {}
        # The streaks of at least `MIN_FAILURES`, and those of them whose nodes are taken out.
        self.suspects: dict[NodeState, Streak] = {}
        self.suspended: dict[NodeState, Streak] = {}
        # The length of each node's last streak that ended well.
        self.recovered: dict[NodeState, int] = {}
        self.succeeded: dict[Program, dict[NodeState, None]] = {}
        # The job that failed last, and before when the nodes are not compared again.
        self.latest: QueuedJob | None = queued
        self.compare_at = 0.0

    def __str__(self) -> str:
        if self.queued:
            return f"job {self.queued.job.id}"
        return "all jobs" if self.owner is None else f"all jobs of {self.owner}"

    @property
    def has_ended(self) -> bool:
        return self.queued is not None and self.queued.closed

    def covers(self, job: Job) -> bool:
        if self.queued:
            return job is self.queued.job
        return self.owner in (None, job.owner) and not kind_of(job.spec).is_bound

    def failures_on(self, node: NodeState) -> int:
        """How many failures in a row are usual there."""
        streak = self.streaks.get(node)
        return max(len(streak.failed) if streak else 0, self.recovered.get(node, 0))

    def add_failure(self, node: NodeState, queued: QueuedJob, attempt: Attempt, now: float) -> None:
        streak = self.streaks.setdefault(node, Streak(attempt.seq))
        spec, self.latest = queued.job.spec, queued
        streak.failed_trials += node in self.suspended and now >= streak.trial_at
        if len(streak.failed) < _MAX_COUNTED:
            streak.failed[attempt.index if self.queued else attempt.job] = program_of(spec)
        if attempt.started_at is not None:
            streak.longest_s = max(streak.longest_s, (attempt.ended_at or 0) - attempt.started_at)
        streak.last_seq, streak.at = max(streak.last_seq, attempt.seq), now
        streak.started, streak.harmless = attempt.started_at is not None, attempt.free or queued.kind.restarts
        how = "failed" if streak.started else "could not start"
        streak.cause = f"task {attempt.index} of job {attempt.job} {how}, with exit code {attempt.exit_code}"
        if len(streak.failed) >= MIN_FAILURES:
            self.suspects[node] = streak

    def add_success(self, node: NodeState, spec: JobSpec) -> None:
        nodes = self.succeeded.setdefault(program_of(spec), {})
        nodes[node] = None
        if len(nodes) > _MAX_COUNTED:
            del nodes[next(iter(nodes))]
        if len(self.succeeded) > _MAX_COUNTED:
            del self.succeeded[next(iter(self.succeeded))]

    def end_streak(self, node: NodeState) -> None:
        for streaks in self.streaks, self.suspects, self.suspended:
            streaks.pop(node, None)

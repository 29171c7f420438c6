"""Forgets ended jobs, for the retention settings or at their owner's word."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from bidwire_requester.retention.fairness import from_largest_owners
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Forgotten, Job, Task
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.units import format_duration, plural
from bidwire_shared.protocol.preemption_text import describe_job

_AT_ONCE = 5000
# A review reads every ended job, so it waits this long for each before the next. That costs about 1%.
_PAUSE_PER_JOB_S = 1e-4
# Jobs with unfetched results stay in memory whatever the settings, so there has to be an end to them.
_MAX_UNFETCHED_JOBS = 1_000_000
_MAX_UNFETCHED_TASKS = 5_000_000
_BY_HAND = "deleted it with `bidwire rm`"


class JobRetention:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._review_at = 0.0

    def review(self) -> None:
        """Apply the settings. A job that must stay does not count toward them."""
        cluster = self._cluster
        state, config = cluster.state, cluster.config
        cutoff = cluster.clock.wall - config.keep_jobs_s
        oldest = next(iter(state.ended.values()), None)
        crowded = len(state.ended) > config.keep_jobs or state.ended_tasks > config.keep_tasks
        if cluster.clock.mono < self._review_at or not (crowded or (oldest and _ended_at(oldest) < cutoff)):
            return
        spare = [job for job in state.ended.values() if not must_stay(state, job)]
        if old := [job for job in spare if _ended_at(job) < cutoff][:_AT_ONCE]:
            reason = f"the cluster keeps ended jobs for {format_duration(config.keep_jobs_s)} (keep_jobs_for)"
        elif old := list(islice(_surplus(spare, config.keep_jobs, lambda _: 1), _AT_ONCE)):
            reason = f"the cluster keeps {config.keep_jobs:,} ended jobs (keep_jobs)"
        else:
            old = list(islice(_surplus(spare, config.keep_tasks, lambda job: len(job.tasks)), _AT_ONCE))
            reason = f"the cluster keeps ended jobs with {config.keep_tasks:,} tasks in all (keep_tasks)"
        self._forget(old, reason)
        if len(old) < _AT_ONCE:
            self._review_at = cluster.clock.mono + len(state.ended) * _PAUSE_PER_JOB_S

    def remove(self, client: str, jobs: list[Job], force: bool) -> None:
        """All of them, or none."""
        for job in jobs:
            if job.ended_at is None:
                raise InputError(
                    f"job {job.id} is {job.state}: stop it with `bidwire cancel`, and let it end", "not_ended"
                )
            if waiting := _waiting_for(self._cluster.state, job):
                raise InputError(
                    f"job {waiting.id} waits for job {job.id} to succeed: cancel that one first", "awaited"
                )
            if reader := self._cluster.state.unfinished_reader(job):
                way = (
                    f"run `bidwire share --undo {job.id}`"
                    if reader.owner != job.owner and job.shared
                    else "cancel it"
                )
                needs = f"job {reader.id} of {reader.owner} needs the outputs of job {job.id}"
                raise InputError(f"{needs}: let that one end, or {way}", "awaited")
        for job in () if force else jobs:
            if count := sum(_is_unfetched(job, task) for task in job.tasks.values()):
                which = describe_job(job.id, job.spec.name, None if client == job.owner else job.owner)
                who = "run" if client == job.owner else "have them run"
                raise InputError(
                    f"{which} has results or checkpoints of {plural(count, 'task')} that were never fetched:"
                    f" {who} `bidwire get {job.id}` first, or add --force to delete them",
                    "unfetched",
                )
        self._forget(jobs, f"{client} {_BY_HAND}")

    def check_room_for_results(self) -> None:
        state, config = self._cluster.state, self._cluster.config
        if (
            len(state.ended) > config.keep_jobs + _MAX_UNFETCHED_JOBS
            or state.ended_tasks > config.keep_tasks + _MAX_UNFETCHED_TASKS
        ):
            held: Counter[str] = Counter()
            for job in state.ended.values():
                held[job.owner] += job.unfetched
            holders = ", ".join(f"{owner} has {count:,}" for owner, count in held.most_common(3))
            raise ClusterError(
                f"the cluster holds too many results that were never fetched ({holders}): fetch them with"
                " `bidwire get` or delete them with `bidwire rm --force`, or raise keep_jobs and keep_tasks",
                "store_full",
            )

    def _forget(self, jobs: list[Job], reason: str) -> None:
        if ids := [job.id for job in jobs]:
            self._cluster.record(records.JobsForgotten(ids, reason))


def was_removed_by_hand(job: Forgotten | None) -> bool:
    return job is not None and job.reason.endswith(_BY_HAND)


def must_stay(state: State, job: Job) -> bool:
    if job.unfetched > 0 or job.holds_checkpoints:
        return True
    return (_waiting_for(state, job) or state.unfinished_reader(job)) is not None


def _is_unfetched(job: Job, task: Task) -> bool:
    """Whether the cluster has the only copy of what `get` would give. Earlier attempts' outputs may go."""
    save, accepted = task.checkpoint, task.accepted()
    if save and job.spec.publish == "cluster" and not (save.fetched or save.removed):
        return True
    published = [attempt for attempt in task.attempts if any(part.result for part in attempt.parts)]
    chosen = [attempt for attempt in published if attempt is accepted] or published[-1:]
    return any(job.is_unfetched(part) for attempt in chosen for part in attempt.parts)


def _waiting_for(state: State, job: Job) -> Job | None:
    """A job that a `retry` of this one would release."""
    others = state.dependants.get(job.id, {}).values()
    return next((other for other in others if other.ended_at is None and job.id in other.awaits), None)


def _ended_at(job: Job) -> float:
    return job.ended_at or 0


def _surplus(jobs: list[Job], limit: int, weight: Callable[[Job], int]) -> Iterator[Job]:
    """Enough of them to meet the limit, each time the oldest of the owner who has most."""
    return from_largest_owners(
        ((job.owner, weight(job), job) for job in jobs), sum(map(weight, jobs)) - limit
    )

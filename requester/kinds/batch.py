"""What an attempt's end means for its task: the retry and loss budgets, restarts, and verification's vote."""

from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from requester.state.entities import Attempt, Job, Task, Vote
from shared.job import AttemptState, JobSpec, TaskState

MAX_LOSSES = 3
_FIRST_BACKOFF_S = 0.25
_MAX_RETRY_BACKOFF_S = 60.0
# A service's task that ran this long is not in a crash loop, and its backoff starts afresh.
_STEADY_S = 60.0


class Outcome(NamedTuple):
    then: TaskState
    vote: Vote | None = None
    rejected: tuple[int, ...] = ()


_SUCCEEDED = Outcome("succeeded")


def backoff_s(times: int, most: float) -> float:
    return min(_FIRST_BACKOFF_S * 2.0 ** min(times - 1, 20), most)


def outcome_of(
    job: Job, attempt: Attempt, state: AttemptState, digest: str | None, free: bool = False
) -> Outcome:
    """For an attempt that is about to end in `state`. After a `free` failure, another takes its place."""
    spec, task = job.spec, job.tasks[attempt.index]
    if task.vote:
        return _count_vote(spec, task, task.vote, replace(attempt, state=state, digest=digest, free=free))
    if state == "succeeded" and not spec.keeps_running:
        return _SUCCEEDED
    if attempt.stop == "cancel":
        return Outcome("cancelled")
    if state == "lost":
        return Outcome("queued" if _may_be_lost(spec, task) else "failed")
    if state == "failed" and not (free or spec.keeps_running) and task.spent("failed") >= spec.retries:
        return Outcome("failed")
    return Outcome("queued")


def _may_be_lost(spec: JobSpec, task: Task) -> bool:
    return spec.on_lost == "retry" and (spec.keeps_running or task.spent("lost") < MAX_LOSSES)


def _count_vote(spec: JobSpec, task: Task, vote: Vote, ended: Attempt) -> Outcome:
    """A replica that is lost for good, or that did not run to its own end, abstains."""
    assert spec.verify
    replicas = [ended if other.number == ended.number else other for other in task.after(vote.since)]
    running = any(replica.state == "running" for replica in replicas)
    if ended.stop == "cancel":
        return Outcome("running" if running else "cancelled", vote)
    if ended.free or ended.state == "cancelled" or (ended.state == "lost" and _may_be_lost(spec, task)):
        vote = replace(vote, owed=vote.owed + 1)
    if running or vote.owed:
        return Outcome("running" if running else "queued", vote)
    groups = agreeing_groups(replicas)
    accepted: Attempt | None = None
    rejected: tuple[int, ...] = ()
    if (
        groups
        and len(groups[0]) >= spec.verify.agree
        and not any(len(g) == len(groups[0]) for g in groups[1:])
    ):
        # Of equal results, one may still have failed to be published.
        accepted = max(groups[0], key=lambda replica: replica.state == "succeeded")
        rejected = tuple(replica.number for group in groups[1:] for replica in group)
    vote = replace(vote, accepted=accepted.number if accepted else None)
    if accepted and accepted.state == "succeeded":
        return Outcome("succeeded", vote, rejected)
    if vote.failed_rounds >= spec.retries:
        return Outcome("failed", vote, rejected)
    return Outcome("queued", Vote(spec.verify.replicas, task.last_number, vote.failed_rounds + 1), rejected)


def agreeing_groups(replicas: list[Attempt]) -> list[list[Attempt]]:
    """The replicas that gave a result, grouped by it, the largest group first."""
    groups: dict[str, list[Attempt]] = {}
    for replica in replicas:
        if replica.digest and replica.state in ("succeeded", "failed"):
            groups.setdefault(replica.digest, []).append(replica)
    return sorted(groups.values(), key=len, reverse=True)


def pause_before_next(job: Job, task: Task, ended: Attempt) -> float:
    """How long a task that is to run again waits, once this attempt of it has ended."""
    if ended.free or ended.state == "running":  # The latter was handed back unstarted.
        return 0
    if task.vote:
        times = task.vote.failed_rounds if task.vote.since == task.last_number else 0
    elif ended.state not in ("succeeded", "failed"):
        times = 0
    elif job.spec.keeps_running:
        times = 1 + sum(1 for _ in takewhile(_was_brief, reversed(task.after(task.forgiven)[:-1])))
        times = times if _was_brief(ended) else 1
    else:
        times = task.spent("failed")
    return backoff_s(times, _MAX_RETRY_BACKOFF_S) if times else 0


def _was_brief(attempt: Attempt) -> bool:
    return attempt.started_at is None or (attempt.ended_at or 0) - attempt.started_at < _STEADY_S

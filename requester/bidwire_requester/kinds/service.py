"""A job whose tasks are kept running, as many as it is scaled to."""

from itertools import takewhile

from bidwire_requester.kinds.batch import Batch, ChooseSurplus
from bidwire_requester.state import ranges, records
from bidwire_requester.state.entities import Attempt, Job, Task
from bidwire_requester.state.ranges import Ranges
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_TASKS

# A task that ran this long is not in a crash loop, and its backoff starts afresh.
_STEADY_S = 60.0


class Service(Batch):
    restarts = True
    # The other nodes may stay full for ever.
    avoids_failed_nodes = False
    may_prefetch = False

    def setbacks(self, task: Task, ended: Attempt) -> int:
        return brief_runs(task, ended)

    def scale(
        self, job: Job, count: int, choose: ChooseSurplus, now: float
    ) -> tuple[int, list[records.Record]]:
        """Waiting tasks are the first to go, and the indices of those that went the first to come back."""
        growth = count - _size(job)
        changes: list[records.Record] = [records.Scaled(job.id, count)]
        if growth < 0:
            waiting = ranges.tail(ranges.merged(job.unstarted + ranges.of(job.again)), -growth)
            more = -growth - ranges.size(waiting)
            running = ranges.of(choose(_staying(job), more) if more else ())
            return -growth, [*changes, records.Cancelled(job.id, ranges.merged(waiting + running), now)]
        if vacant := ranges.head(_vacancies(job), growth):
            changes.append(records.Retried(job.id, vacant, job.retry_token, now))
        if added := growth - ranges.size(vacant):
            changes.append(records.Extended(job.id, added, now))
        if job.count + added > MAX_TASKS:
            raise InputError(f"that is above the limit of {MAX_TASKS:,} tasks, with those that are stopping")
        return growth, changes

    def to_retry(self, job: Job, chosen: Ranges) -> Ranges:
        """Tasks that were scaled away count as cancelled too, and must stay away."""
        if job.scaled_to is None:
            return chosen
        return ranges.head(ranges.split(_vacancies(job), chosen)[0], job.scaled_to - _size(job))


def brief_runs(task: Task, ended: Attempt) -> int:
    """How many of a restarting task's runs in a row were brief. At least one, if this one ran to its end."""
    if ended.state not in ("succeeded", "failed"):
        return 0
    earlier = takewhile(_was_brief, reversed(task.after(task.forgiven)[:-1]))
    return 1 + sum(1 for _ in earlier) if _was_brief(ended) else 1


def _was_brief(attempt: Attempt) -> bool:
    return attempt.started_at is None or (attempt.ended_at or 0) - attempt.started_at < _STEADY_S


def _staying(job: Job) -> dict[int, str]:
    """The node of each running task that is not being cancelled."""
    attempts = (attempt for task in job.tasks.values() for attempt in task.running())
    return {attempt.index: attempt.node for attempt in attempts if attempt.stop != "cancel"}


def _size(job: Job) -> int:
    return job.counts["queued"] + len(_staying(job))


def _vacancies(job: Job) -> Ranges:
    """The indices of its tasks that have ended."""
    ended = ranges.of(index for index, task in job.tasks.items() if task.state in ("failed", "cancelled"))
    return ranges.merged(ended + job.dropped + job.expired)

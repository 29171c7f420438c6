"""Allocation and the queue over time, worked out from the jobs that are kept. So a restart loses nothing."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate, takewhile

from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import ranges
from bidwire_requester.state.entities import Job, Task
from bidwire_shared.model.units import parse_duration
from bidwire_shared.protocol.api import Span
from bidwire_shared.protocol.dashboard_views import Timeline

STEPS = 120


class _Series:
    """The mean of an amount in each step, kept as the change from the step before."""

    def __init__(self, start: float, step_s: float) -> None:
        self._start, self._step_s = start, step_s
        self._changes = [0.0] * (STEPS + 1)

    def add(self, since: float, until: float | None, amount: float) -> None:
        if until is None or until > max(since, self._start):
            self.change(since, amount)
            if until is not None:
                self.change(until, -amount)

    def change(self, moment: float, amount: float) -> None:
        position = (moment - self._start) / self._step_s
        if position <= 0:
            self._changes[0] += amount
        elif position < STEPS:
            step = int(position)
            self._changes[step] += amount * (step + 1 - position)
            self._changes[step + 1] += amount * (position - step)

    def means(self) -> list[float]:
        return [max(0.0, round(mean, 3)) for mean in accumulate(self._changes[:STEPS])]


def timeline(cluster: SchedulerState, span: Span, now: float) -> Iterator[Timeline | None]:
    """Gives None wherever the cluster may go on for a while, and then the last `span`."""
    span_s, unfinished = parse_duration(span), [queued.job for queued in cluster.queue.jobs.values()]
    start, step_s = now - span_s, span_s / STEPS
    queue = _Series(start, step_s)
    gpus, cpus = (defaultdict[str, _Series](lambda: _Series(start, step_s)) for _ in range(2))
    recent = takewhile(lambda job: (job.ended_at or now) >= start, reversed(cluster.state.ended.values()))
    for job in [*unfinished, *recent]:
        if job.is_deferred:
            continue
        for first, stop in job.unstarted:
            queue.change(job.ready_at, stop - first)
        if job.ended_at and (never_ran := ranges.size(job.dropped) + ranges.size(job.expired)):
            queue.add(job.ready_at, job.ended_at, never_ran)
        yield None
        for task in list(job.tasks.values()) if job.tasks else ():
            _add_waits(queue, job, task)
            for part in (part for attempt in task.attempts for part in attempt.parts):
                if part.started_at is not None:
                    cpus[job.owner].add(part.started_at, part.ended_at, job.spec.resources.cpu_milli / 1000)
                    if part.shares:
                        held = sum(milli for _, milli in part.shares) / 1000
                        gpus[job.owner].add(part.started_at, part.ended_at, held)
            yield None
    yield Timeline(
        datetime.fromtimestamp(start, UTC), step_s, _by_owner(gpus), _by_owner(cpus), queue.means()
    )


def _add_waits(queue: _Series, job: Job, task: Task) -> None:
    """When a task that has run came to the queue is known only for its latest wait."""
    since = task.queued_at or job.ready_at
    if task.state == "queued":
        queue.add(since, None, 1)
    elif task.attempts and (started_at := task.attempts[-1].started_at):
        queue.add(since, started_at, 1)


def _by_owner(series: dict[str, _Series]) -> dict[str, list[float]]:
    return {owner: means for owner in sorted(series) if any(means := series[owner].means())}

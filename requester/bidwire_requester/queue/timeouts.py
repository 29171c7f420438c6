"""Finds the tasks that have waited in the queue for longer than their job's `queue_timeout`."""

from collections.abc import Callable
from functools import partial

from bidwire_requester.clock import Clock
from bidwire_requester.queue.waiting import Queue
from bidwire_requester.state import ranges
from bidwire_requester.state.entities import Job
from bidwire_requester.state.records import GivenUp
from bidwire_shared.model.units import format_duration
from bidwire_shared.wire import clip

# A new leader has yet to hear from the nodes, so a task that ran out of time meanwhile gets one more chance.
_TAKEOVER_S = 10.0


class QueueTimeouts:
    """A job has one timer, for its task that has waited longest. `reason` says what a job waits for."""

    def __init__(
        self,
        queue: Queue,
        clock: Clock,
        reason: Callable[[Job], str | None],
        record: Callable[[GivenUp], None],
    ) -> None:
        self._queue, self._clock, self._reason, self._record = queue, clock, reason, record
        self._leading_since = clock.mono

    def set_timers(self) -> None:
        clock = self._clock
        untimed, self._queue.untimed = self._queue.untimed, []
        for queued in untimed:
            job, timeout_s = queued.job, queued.job.spec.queue_timeout_s
            if timeout_s and job.counts["queued"] and not (queued.timed or job.is_deferred):
                queued.timed = True
                times = [job.tasks[i].queued_at for i in job.again if job.task_state(i) == "queued"]
                since = min([*times, job.ready_at] if job.unstarted else times)
                grace_s = self._leading_since + min(_TAKEOVER_S, timeout_s) - clock.mono
                wait_s = max(min(since - clock.wall, 0) + timeout_s, grace_s, min(timeout_s / 10, 1))
                clock.after(wait_s, partial(self._expire, job.id))

    def _expire(self, job_id: str) -> None:
        if not (queued := self._queue.jobs.get(job_id)) or not queued.timed:
            return
        job, timeout_s = queued.job, queued.job.spec.queue_timeout_s
        assert timeout_s
        queued.timed = False
        cutoff = self._clock.wall - timeout_s
        late = [i for i in job.again if job.tasks[i].state == "queued" and job.tasks[i].queued_at <= cutoff]
        if tasks := ranges.merged(ranges.of(late) + (job.unstarted if job.ready_at <= cutoff else [])):
            reason = f"gave up after its queue_timeout of {format_duration(timeout_s)}: {self._reason(job)}"
            self._record(GivenUp(job.id, tasks, clip(reason), self._clock.wall))
        else:
            self._queue.untimed.append(queued)

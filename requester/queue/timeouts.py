"""Fails the tasks that have waited in the queue for longer than their job's `queue_timeout`."""

from functools import partial

from requester.api.explain import job_reason
from requester.scheduler_state import Books
from requester.state import ranges, records
from shared.units import format_duration
from shared.wire import clip

# A new leader has yet to hear from the nodes, so a task that ran out of time meanwhile gets one more chance.
_TAKEOVER_S = 10.0


class Expiry:
    """A job has one timer, for its task that has waited longest."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._leading_since = books.now.mono

    def set_timers(self) -> None:
        books = self._books
        tickets, books.untimed = books.untimed, []
        for ticket in tickets:
            job, timeout_s = ticket.job, ticket.job.spec.queue_timeout_s
            if timeout_s and job.counts["queued"] and not (ticket.timed or job.awaits):
                ticket.timed = True
                times = [
                    job.tasks[index].queued_at for index in job.again if job.task_state(index) == "queued"
                ]
                since = min([*times, job.ready_at] if job.unstarted else times)
                grace_s = self._leading_since + min(_TAKEOVER_S, timeout_s) - books.now.mono
                wait_s = max(min(since - books.now.wall, 0) + timeout_s, grace_s, min(timeout_s / 10, 1))
                books.after(wait_s, partial(self._expire, job.id))

    def _expire(self, job_id: str) -> None:
        books = self._books
        if not (ticket := books.queue.tickets.get(job_id)) or not ticket.timed:
            return
        job, timeout_s = ticket.job, ticket.job.spec.queue_timeout_s
        assert timeout_s
        ticket.timed = False
        cutoff = books.now.wall - timeout_s
        late = [i for i in job.again if job.tasks[i].state == "queued" and job.tasks[i].queued_at <= cutoff]
        if tasks := ranges.merged(ranges.of(late) + (job.unstarted if job.ready_at <= cutoff else [])):
            reason = (
                f"gave up after its queue_timeout of {format_duration(timeout_s)}: {job_reason(books, job)}"
            )
            books.drop_tasks(records.GivenUp(job.id, tasks, clip(reason), books.now.wall))
        else:
            books.untimed.append(ticket)

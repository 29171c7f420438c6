"""What each owner's attempts have held, over time. It outlives the jobs. Snapshots store these by name."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from bidwire_requester.state.entities import Attempt, Job, Node

_HOUR_S, _DAY_S = 3600, 86400
# Use is summed by the hour for so many days, then by the day for so many, and then by the month.
_DAYS_BY_HOUR, _DAYS_BY_DAY = 7, 400


class Span(Struct, array_like=True, gc=False):
    """Amounts multiplied by seconds, taken as spread evenly from `start` to `end`, which is later."""

    start: float
    end: float
    cpu_milli_s: float
    memory_byte_s: float
    gpu_milli_s: float

    def within(self, start: float, end: float) -> "Span | None":
        # As floats, which is what a snapshot gives back.
        start, end = float(max(start, self.start)), float(min(end, self.end))
        if end <= start:
            return None
        part = (end - start) / (self.end - self.start)
        return Span(start, end, self.cpu_milli_s * part, self.memory_byte_s * part, self.gpu_milli_s * part)

    def add(self, other: "Span") -> None:
        if other.start < self.start:
            self.start = other.start
        if other.end > self.end:
            self.end = other.end
        self.cpu_milli_s += other.cpu_milli_s
        self.memory_byte_s += other.memory_byte_s
        self.gpu_milli_s += other.gpu_milli_s


class Account(Struct, omit_defaults=True):
    """One owner's use of one pool. `spans` are by the start of their hour, day or month, in UTC."""

    spans: dict[int, Span] = {}
    # Over all time.
    cpu_milli_s: float = 0.0
    gpu_milli_s: float = 0.0
    preemptions: int = 0
    summed_on_day: int = 0

    def add(self, span: Span, now: float) -> None:
        self.cpu_milli_s += span.cpu_milli_s
        self.gpu_milli_s += span.gpu_milli_s
        hour = int(span.start) // _HOUR_S * _HOUR_S
        if span.end <= hour + _HOUR_S and (present := self.spans.get(hour)):
            present.add(span)
            return
        today, rest = int(now) // _DAY_S, [span]
        if today > self.summed_on_day:
            self.summed_on_day, self.spans, rest = today, {}, [*self.spans.values(), span]
        by_day_from = _month((today - _DAYS_BY_DAY) * _DAY_S)[0]
        for whole in rest:
            end = whole.start
            while end < whole.end:
                if end < by_day_from:
                    start, end = _month(end)
                else:
                    step = _DAY_S if end < (today - _DAYS_BY_HOUR) * _DAY_S else _HOUR_S
                    start = int(end) // step * step
                    end = start + step
                part = whole.within(float(start), float(end))
                if part and self.spans.setdefault(start, part) is not part:
                    self.spans[start].add(part)


class Hours(Struct, omit_defaults=True):
    """`accounts` are by owner and pool, and have the attempts that have ended."""

    accounts: dict[str, dict[str, Account]] = {}

    def charge(self, job: Job, attempt: Attempt, pool: str, now: float) -> None:
        try:
            account = self.accounts[job.owner][pool]
        except KeyError:
            account = self.accounts.setdefault(job.owner, {})[pool] = Account()
        if attempt.state == "preempted" and not attempt.rank:
            account.preemptions += 1
        if span := span_of(job, attempt, now):
            account.add(span, now)


def span_of(job: Job, attempt: Attempt, now: float) -> Span | None:
    """What it has not been charged for. Its times are a node's, so they are brought into the job's life."""
    if attempt.started_at is None:
        return None
    end = now if attempt.ended_at is None else attempt.ended_at
    seconds = min(end - max(attempt.started_at, attempt.charged_until), now - job.submitted_at)
    end = min(max(end, job.submitted_at + seconds), now)
    if end - seconds >= end:
        return None
    need, gpu_milli = job.spec.resources, sum(milli for _, milli in attempt.shares) if attempt.shares else 0
    return Span(
        end - seconds, end, need.cpu_milli * seconds, need.memory_bytes * seconds, gpu_milli * seconds
    )


def hours_of(jobs: Iterable[Job], nodes: Mapping[str, Node]) -> Hours:
    """For a snapshot of format 1, which has none. The pool of a node that is forgotten is not known."""
    hours = Hours()
    for job in jobs:
        for attempt in (attempt for task in job.tasks.values() for attempt in task.attempts):
            if attempt.ended_at is not None:
                pool = nodes[attempt.node].info.pool if attempt.node in nodes else ""
                hours.charge(job, attempt, pool, job.ended_at or attempt.ended_at)
    return hours


def _month(moment: float) -> tuple[int, int]:
    first = datetime.fromtimestamp(moment // _DAY_S * _DAY_S, UTC).replace(day=1)
    return int(first.timestamp()), int((first + timedelta(days=32)).replace(day=1).timestamp())

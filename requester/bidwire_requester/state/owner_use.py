"""Reads what owners have used out of the state: their ended attempts and their running ones together."""

from collections.abc import Iterator

from bidwire_requester.state.durable import State
from bidwire_requester.state.hours import Span, span_of


def spans_by_owner(state: State, now: float, pool: str | None = None) -> Iterator[tuple[str, Span]]:
    for owner, accounts in state.hours.accounts.items():
        for its_pool, account in accounts.items():
            if pool in (None, its_pool):
                yield from ((owner, span) for span in account.spans.values())
    yield from running_spans(state, now, pool)


def running_spans(state: State, now: float, pool: str | None = None) -> Iterator[tuple[str, Span]]:
    for name, live in state.live.items():
        for attempt in live.values() if pool in (None, state.nodes[name].info.pool) else ():
            if span := span_of(job := state.jobs[attempt.job], attempt, now):
                yield job.owner, span


def totals_by_owner(
    state: State, since: float, until: float, now: float, pool: str | None
) -> dict[str, Span]:
    totals: dict[str, Span] = {}
    for owner, span in spans_by_owner(state, now, pool):
        if (part := span.within(since, until)) and totals.setdefault(owner, part) is not part:
            totals[owner].add(part)
    return totals

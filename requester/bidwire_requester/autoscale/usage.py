"""Node, CPU and GPU hours of launched instances, by pool and period."""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import accumulate, pairwise

from bidwire_requester.state.fleet import Fleet, Usage
from bidwire_shared.errors import InputError
from bidwire_shared.protocol.api import GetUsage
from bidwire_shared.protocol.node_views import UsageView

MAX_ROWS = 20_000
_STEPS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}


def usage(fleet: Fleet, request: GetUsage, now: float) -> list[UsageView]:
    """Periods are in UTC, and weeks start on Monday. One in which a pool used nothing has no row."""
    if request.since is not None and request.until is not None and request.until < request.since:
        raise InputError("the period ends before it starts: swap --since and --until")
    since, until = request.since or 0.0, now if request.until is None else min(request.until, now)
    running = (each.usage_until(now) for each in fleet.instances.values() if each.stopped_at is None)
    by_pool: dict[str, list[Usage]] = {}
    for whole in (*fleet.days.values(), *fleet.lifetimes, *running):
        if whole and request.pool in (None, whole.pool) and (part := whole.within(since, until)):
            by_pool.setdefault(part.pool, []).append(part)
    rows: list[UsageView] = []
    for pool, parts in by_pool.items():
        first, last = min(part.start for part in parts), max(part.end for part in parts)
        if request.period == "all":
            edges = [first if request.since is None else since, last if request.until is None else until]
        else:
            edges = []
            for edge in _edges(request.period, first, last):
                edges.append(min(max(edge, since), until))
                if len(rows) + len(edges) > MAX_ROWS:
                    raise InputError(
                        f"that is more than {MAX_ROWS:,} rows: choose a longer period, or a later --since"
                    )
        rows += _rows(pool, parts, edges)
    return sorted(rows, key=lambda row: (row.start, row.pool))


def _edges(period: str, first: float, last: float) -> Iterator[float]:
    edge = datetime.fromtimestamp(first, UTC).replace(minute=0, second=0, microsecond=0)
    if period != "hour":
        days = {"day": 0, "week": edge.weekday(), "month": edge.day - 1}[period]
        edge = edge.replace(hour=0) - timedelta(days=days)
    while edge.timestamp() < last:
        yield edge.timestamp()
        edge = edge + _STEPS[period] if period in _STEPS else (edge + timedelta(days=32)).replace(day=1)
    yield edge.timestamp()


def _rows(pool: str, parts: list[Usage], edges: list[float]) -> Iterator[UsageView]:
    """A part costs the same however many periods it spans: those in between get its rate, by running sum."""
    ends: list[Usage | None] = [None] * len(edges)
    # How many parts cover a whole period, and their node, CPU and GPU rates: each as a change at an edge.
    changes = [[0.0] * len(edges) for _ in range(4)]
    for part in parts:
        first = bisect_right(edges, part.start) - 1
        last = min(bisect_right(edges, part.end), len(edges) - 1) - 1
        for at in {first, last}:
            if piece := part.within(edges[at], edges[at + 1]):
                ends[at] = piece.plus(ends[at])
        if last - first > 1:
            seconds = part.end - part.start
            for change, amount in zip(changes, (seconds, part.node_s, part.cpu_s, part.gpu_s), strict=True):
                change[first + 1] += amount / seconds
                change[last] -= amount / seconds
    sums = zip(*map(accumulate, changes), strict=True)
    for (start, end), at_ends, (covering, *rates) in zip(pairwise(edges), ends, sums, strict=False):
        used = at_ends
        if covering:
            used = Usage(pool, start, end, *(rate * (end - start) for rate in rates)).plus(used)
        if used:
            hours = (max(round(seconds / 3600, 6), 0.0) for seconds in (used.node_s, used.cpu_s, used.gpu_s))
            yield UsageView(
                pool, datetime.fromtimestamp(start, UTC), datetime.fromtimestamp(end, UTC), *hours
            )

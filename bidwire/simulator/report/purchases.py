"""What `plan` found, for people: the table, the notes below it, and waits against cost."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bidwire.simulator.buying.search import Finding
from bidwire.simulator.buying.trial import Goal, Trial
from bidwire_shared.model.units import format_duration, plural, quoted

_BAR_WIDTH = 30
_NAMED = 5


class Point(NamedTuple):
    """`outlay` is the cost if all have prices, else the count. `level` is a wait, or the jobs left out."""

    outlay: float
    candidate: str
    added: int
    level: float
    trial: Trial


def wait_title(goal: Goal) -> str:
    return "longest wait" if goal.percentile == 100 else f"p{goal.percentile:g} wait"


def has_prices(findings: Sequence[Finding]) -> bool:
    return all(finding.candidate.price is not None for finding in findings)


def table(findings: Sequence[Finding]) -> tuple[list[str], list[list[str]]]:
    rows = []
    for its in (finding.purchase for finding in findings):
        count = "no number" if its.count is None else f"{its.count:,}"
        rows.append([its.candidate, count, _money(its.cost), f"{len(its.unplaceable):,}"])
    return ["CANDIDATE", "COUNT", "COST", "UNPLACEABLE"], rows


def notes(findings: Sequence[Finding]) -> Iterator[str]:
    for candidate, purchase, (count, checked_from), _ in findings:
        if names := purchase.unplaceable:
            more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
            listed = (
                f"no number of {purchase.candidate} would help {', '.join(map(quoted, names[:_NAMED]))}{more}"
            )
            cost = f", for {_money(candidate.cost(count))}" if candidate.cost(count) else ""
            yield listed if purchase.count is not None else f"{listed}. The other jobs need {count:,}{cost}"
        if checked_from:
            tried = f"{checked_from:,} to {count - 1:,}"
            yield f"{tried} of {purchase.candidate} are too few. Not every count below those was tried"


def points(findings: Sequence[Finding]) -> list[Point]:
    """The cheapest first."""
    priced = has_prices(findings)
    found = (
        Point(
            (candidate.cost(count) or 0) if priced else count,
            purchase.candidate,
            count,
            trial.wait_s if trial.waits else len(trial.late),
            trial,
        )
        for candidate, purchase, _, curve in findings
        for count, trial in curve.items()
    )
    return sorted(found, key=lambda point: (point.added > 0, point.outlay))


def chart(findings: Sequence[Finding], goal: Goal, block: str) -> tuple[list[str], list[list[str]]]:
    """A table with a bar in each row, made of `block`. The cluster as it is has one row, the first."""
    every = points(findings)
    shown = [every[0], *(point for point in every if point.added)]
    top = max(point.level for point in shown) or 1
    any_never = any(point.trial.never for point in shown)
    prices = {finding.purchase.candidate: finding.candidate for finding in findings}
    rows = []
    for _, name, count, level, trial in shown:
        figures = [f"{level:,}"]
        if trial.waits:
            figures = [_wait(trial.waits.mean_s), _wait(level)]
            figures = [f"{trial.never:,}", *figures] if any_never else figures
        bar = block * math.ceil(_BAR_WIDTH * level / top)
        bought = [_money(prices[name].cost(count)), f"{count:,} of {name}"] if count else ["0", "nothing"]
        rows.append([*bought, *figures, bar or " "])
    titles = ["JOBS WITHOUT ROOM"]
    if every[0].trial.waits:
        titles = [*["NEVER START"] * any_never, "MEAN WAIT", wait_title(goal).upper()]
    return ["COST", "ADD", *titles, ""], rows


def question(goal: Goal, timed: bool, jobs: int) -> str:
    which = (
        f"all {plural(jobs, 'job')}" if goal.percentile == 100 else f"{goal.percentile:g}% of {jobs:,} jobs"
    )
    if not timed:
        return f"place {which} at once"
    return f"start {which} {f'within {format_duration(goal.max_wait_s)}' if goal.max_wait_s else 'at once'}"


def _wait(seconds: float) -> str:
    return format_duration(round(seconds, 3))


def _money(cost: float | None) -> str:
    return "-" if cost is None else f"{cost:,}" if isinstance(cost, int) else f"{cost:,.2f}"

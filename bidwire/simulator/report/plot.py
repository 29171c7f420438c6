"""Draws a simulation or a plan into a file. matplotlib is an extra, so it is imported only here."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bidwire.simulator.buying.search import Finding
from bidwire.simulator.buying.trial import Goal
from bidwire.simulator.replay import Run
from bidwire.simulator.report import purchases
from bidwire_shared.errors import InputError
from bidwire_shared.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".svg", ".png", ".pdf")
_POINTS = 400
_DASHES = ("-", "--", "-.", ":")
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--plot {path}: end the name with {', '.join(FORMATS)}")
    if not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: install it with `pip install 'bidwire[plot]'`")


def write_plot(path: Path, runs: Sequence[Run], timed: bool = False) -> None:
    """The whole run, and beside it the end, where the policies part. In a timed run demand also falls."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    whole, end = figure.subplots(1, 2)
    for number, run in enumerate(runs):
        points = [*run.curve[:: len(run.curve) // _POINTS + 1], run.curve[-1]]
        style = {"linestyle": "", "marker": "."} if timed else {"linestyle": _DASHES[number % len(_DASHES)]}
        for axes in (whole, end):
            axes.plot(*zip(*points, strict=True), label=run.summary.policy, **style)
    most_demand = max(1, *(demand for run in runs for demand, _ in run.curve))
    peaks = [max(allocation for _, allocation in run.curve) for run in runs]
    start = max(min(peaks) - 10, 0)
    end.set(title="Near full", xlim=(start, most_demand), ylim=(start, max(peaks) + 1))
    whole.set(title="The whole run", xlim=(0, most_demand), ylim=(0, 100))
    for axes in (whole, end):
        axes.set(xlabel="GPU demand (% of capacity)", ylabel="GPUs allocated (%)")
        axes.grid(alpha=0.3)
    whole.legend(loc="lower right")
    _save(figure, path)


def write_cost_plot(path: Path, findings: Sequence[Finding], goal: Goal) -> None:
    """A line for each candidate: waits against cost, or in a packing run the jobs that find no room."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, points = figure.subplots(), purchases.points(findings)
    timed, levels = bool(points[0].trial.waits), [point.level for point in points]
    top = max([goal.max_wait_s, *levels])
    unit, seconds = next((u for u in _UNITS if top >= 2 * u[1]), _UNITS[-1]) if timed else ("", 1)
    names, lines = [finding.purchase.candidate for finding in findings], []
    for number, name in enumerate(names):
        its = [point for point in points if point.candidate == name]
        places = [point.outlay for point in its], [point.level / seconds for point in its]
        lines += axes.plot(*places, marker="o", linestyle=_DASHES[number % len(_DASHES)], clip_on=False)
        for point, *place in zip(its, *places, strict=True):
            text = f"+{point.added:,}" if point.added else ""
            text += f" ({point.trial.never:,} never start)" if timed and point.trial.never else ""
            axes.annotate(text, (place[0], place[1]), (4, 5), textcoords="offset points", fontsize=8)
    if goal.max_wait_s:
        lines.append(axes.axhline(goal.max_wait_s / seconds, color="grey", linewidth=1))
        names.append("--max-wait")
    axes.set(
        xlabel="Cost" if purchases.has_prices(findings) else "Nodes added",
        ylabel=f"{purchases.wait_title(goal).capitalize()} ({unit})" if timed else "Jobs without room",
    )
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.grid(alpha=0.3)
    for label in axes.legend(lines, list(map(printable, names))).get_texts():
        label.set_parse_math(False)
    _save(figure, path)


def _save(figure: "Figure", path: Path) -> None:
    from matplotlib import rc_context

    # Fixed ids and no date, so that the same run gives the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bidwire"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)

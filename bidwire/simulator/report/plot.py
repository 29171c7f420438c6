"""Draws allocation against demand. matplotlib is an extra, so it is imported only here."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from bidwire.simulator.replay import Run
from bidwire_shared.errors import InputError

FORMATS = (".svg", ".png", ".pdf")
_POINTS = 400
_DASHES = ("-", "--", "-.", ":")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--plot {path}: end the name with {', '.join(FORMATS)}")
    if not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: install it with `pip install 'bidwire[plot]'`")


def write_plot(path: Path, runs: Sequence[Run], timed: bool = False) -> None:
    """The whole run, and beside it the end, where the policies part. In a timed run demand also falls."""
    from matplotlib import rc_context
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
    # Fixed ids and no date, so that the same run gives the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bidwire"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)

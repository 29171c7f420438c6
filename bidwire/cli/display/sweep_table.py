"""A job's tasks with their parameters and metrics: sorted by one of those, or as CSV."""

import csv
import io
import math
import sys
from collections.abc import Iterable

from bidwire.cli.display.output import write_bytes
from bidwire.jobfile.values import suggestion
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.views import AttemptUsage, JobStatus, TaskView
from bidwire_shared.text import printable

_USAGE = AttemptUsage.__struct_fields__
_NAMES_SHOWN = 12


def metric_names(tasks: Iterable[TaskView]) -> list[str]:
    return list(dict.fromkeys(name for task in tasks for name in task.metrics))


def format_metric(value: float | None) -> str | None:
    return None if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def sorted_tasks(job: JobStatus, order: str) -> list[TaskView]:
    """`order` is a name, after a minus for the highest first. NaN and tasks without a value come last."""
    known = [*metric_names(job.tasks), *job.spec.matrix, *_USAGE]
    name = order if order in known else order.removeprefix("-")
    if name not in known:
        # A job that is about to report it should not make a `watch` fail.
        if job.ended_at is None and not metric_names(job.tasks):
            return job.tasks
        hint = suggestion(name, known, f"choose from {', '.join(known[:_NAMES_SHOWN])}")
        raise InputError(f"--sort: no task has a metric or a parameter {quoted(name)}: {hint}")
    keys = {task.index: _key(task, name) for task in job.tasks}
    ranked = [task for task in job.tasks if keys[task.index]]
    ranked.sort(key=lambda task: keys[task.index] or (), reverse=name != order)
    return ranked + [task for task in job.tasks if not keys[task.index]]


def _key(task: TaskView, name: str) -> tuple[float, str] | None:
    value = task.metrics.get(name, task.parameters.get(name, _usage(task).get(name)))
    try:
        return None if value is None or math.isnan(float(value)) else (float(value), "")
    except ValueError:
        return math.inf, str(value)


def _usage(task: TaskView) -> dict[str, float | None]:
    """Of the accepted attempt, else of the latest."""
    chosen = [each for each in task.attempts if each.number == task.accepted] or task.attempts[-1:]
    usage = chosen[0].usage if chosen else None
    return {name: getattr(usage, name) for name in _USAGE} if usage else {}


def print_csv(job: JobStatus) -> None:
    """One row a task. A name that is taken gets a prefix, as in "metric.lr"."""
    parameters, metrics = list(job.spec.matrix), metric_names(job.tasks)
    header = ["task", "state"]
    for kind, names in ("parameter", parameters), ("metric", metrics):
        for name in names:
            header.append(f"{kind}.{name}" if name in header or name in _USAGE else name)
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_as_text, [*header, *_USAGE]))
    for task in job.tasks:
        given = (_as_text(task.parameters.get(name, "")) for name in parameters)
        used = map(_usage(task).get, _USAGE)
        writer.writerow([task.index, task.state, *given, *map(task.metrics.get, metrics), *used])
    write_bytes(sys.stdout, out.getvalue().encode())


def _as_text(cell: str) -> str:
    """A terminal would act on controls, and a spreadsheet would run a formula. A flag is none."""
    cell = printable(cell) if sys.stdout.isatty() else cell
    start = cell.lstrip()[:1]
    is_formula = start == "=" or (start in ("+", "-", "@") and any(mark in cell for mark in "(|!"))
    return f"'{cell}" if is_formula else cell

"""`bidwire status`: shows a job, its tasks and their attempts."""

import shlex
from collections.abc import Iterator
from datetime import UTC, datetime

import click
from msgspec.structs import replace

from bidwire.cli.display.job_messages import describe_gpus
from bidwire.cli.display.output import (
    describe_counts,
    print_fields,
    print_json,
    print_lines,
    print_table,
    say,
)
from bidwire.cli.display.sweep_table import format_metric, metric_names, print_csv, sorted_tasks
from bidwire.cli.display.use import usage_cells
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient
from bidwire.client.git_state import describe_git
from bidwire.slurm.runtime.layout import as_typed
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_TASKS
from bidwire_shared.model.units import describe_need, format_duration, format_size, plural
from bidwire_shared.model.usage import MAX_METRICS
from bidwire_shared.model.webhook import parse_webhook
from bidwire_shared.protocol.api import STATUS_TASKS
from bidwire_shared.protocol.preemption_text import describe_preemption
from bidwire_shared.protocol.views import AttemptView, JobStatus, MemberView, TaskView
from bidwire_shared.text import printable

_ALWAYS = ("TASK", "ATTEMPT", "STATE", "NODE", "EXIT", "TIME")
_COLUMNS = (
    *_ALWAYS[:2],
    "RANK",
    *_ALWAYS[2:],
    "PARAMETERS",
    "CPU TIME",
    "PEAK MEMORY",
    "GPUS",
    "GPU USE",
    "PEAK GPU MEMORY",
    "VOLUMES",
    "DIGEST",
    "RESULT",
    "CHECKPOINT",
    "YIELDED",
    "ERROR",
)
_NAMES_SHOWN = _METRICS_SHOWN = 8
# "GPU-" and the first group of a UUID. Whole ones would push the errors off the screen.
_GPU_ID_SHOWN = 12


@click.command()
@click.argument("job")
@tasks_flag
@click.option(
    "--sort", "order", metavar="[-]NAME", help="Order by a metric or a parameter. -NAME: highest first."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print every task's parameters, metrics and use as CSV.")
@client_command
async def status(
    client: AsyncClient, job: str, tasks: str | None, order: str | None, as_csv: bool, as_json: bool
) -> None:
    """Show a job, its tasks and their attempts, with what they used and their metrics.

    JOB is an id, the name of your newest job of that name, or a unique prefix of an id.

    \b
    Example:
      bidwire status sweep --task 3,10-20
      bidwire status sweep --sort -accuracy
    """
    if as_csv and as_json:
        raise InputError("--csv and --json are two formats: give one of them")
    found = await client.status(job, tasks=tasks, limit=MAX_TASKS if order or as_csv else None)
    if order:
        shown = None if tasks or as_csv else STATUS_TASKS
        found = replace(found, tasks=sorted_tasks(found, order)[:shown])
    if as_json or as_csv:
        (print_json if as_json else print_csv)(found)
    else:
        print_status(found, (order or "").removeprefix("-"))
    if not found.readable and not as_json:
        say(f"its command and output are {found.owner}'s, until they run `bidwire share {found.id}`")
    if tasks is None and len(found.tasks) < (total := sum(found.counts.values())):
        say(f"these are the first {len(found.tasks):,} of {total:,} tasks: --task picks others")


def print_status(job: JobStatus, first_metric: str = "") -> None:
    spec = job.spec
    print_fields(
        {
            "id": job.id,
            "name": job.name,
            "owner": job.owner,
            "type": spec.type != "batch" and spec.type,
            "state": job.state,
            "reason": job.reason,
            "shared": job.shared and "with every client",
            "image": spec.image,
            "module": spec.module,
            "command": spec.command[0] if spec.shell else shlex.join(as_typed(spec.command)),
            "commit": spec.git and describe_git(spec.git),
            "requirements": spec.requirements and spec.requirements.path,
            "secrets": _some(spec.secrets),
            "needs": describe_need(spec.resources) + f" on each of {spec.nodes} nodes" * (spec.nodes > 1),
            "runs on": spec.is_only_rank_0 and "rank 0 alone",
            "select": spec.select,
            "priority": spec.priority and f"{spec.priority}{', ahead of all owners' if job.urgent else ''}",
            "preemptible": "yes" if spec.is_preemptible else spec.checkpoint and "no",
            "timeout": spec.timeout_s and format_duration(spec.timeout_s),
            "may wait": spec.queue_timeout_s and format_duration(spec.queue_timeout_s),
            "retries": spec.retries,
            "after": _some(spec.after),
            "after any": _some(spec.after_any),
            "not before": spec.start_at and datetime.fromtimestamp(spec.start_at, UTC),
            "cron": spec.cron,
            "verify": spec.verify and f"{spec.verify.agree} of {spec.verify.replicas} must agree",
            "reads": _some(tuple(f"{item.target}={item.source}" for item in spec.inputs if item.job)),
            "outputs": _some(spec.outputs),
            "checkpoint": spec.checkpoint
            and f"{spec.checkpoint}, every {format_duration(spec.checkpoint_every_s)}",
            "logs": job.logs_removed,
            "tasks": describe_counts(job.counts),
            "at once": spec.max_running and f"at most {spec.max_running:,}",
            "submitted": job.submitted_at,
            "ended": job.ended_at,
            "notify": _notification(job),
        }
    )
    rows = [row for task in job.tasks for row in _rows(task, compared=spec.verify is not None)]
    titles = [title for title in _COLUMNS if title in _ALWAYS or any(row.get(title) for row in rows)]
    metrics = sorted(metric_names(job.tasks), key=lambda name: name != first_metric)
    # Beside the parameters. A metric may have a column's name, so its key has a space before it.
    at = len([title for title in titles if _COLUMNS.index(title) <= _COLUMNS.index("PARAMETERS")])
    titles[at:at] = (f" {name}" for name in metrics[:_METRICS_SHOWN])
    if rows:
        print_lines("")
        header = [printable(title.removeprefix(" ")) for title in titles]
        print_table(header, ([row.get(title) for title in titles] for row in rows))
    notes = [f"next time: {advice}" for advice in job.advice]
    if len(metrics) > _METRICS_SHOWN:
        notes.append(f"these are {_METRICS_SHOWN} of {len(metrics):,} metrics: --csv and --json have all")
    if skipped := sum(task.skipped_lines for task in job.tasks):
        notes.append(
            f"{plural(skipped, 'line')} of metrics could not be taken whole: write one JSON object a line,"
            f" with numbers as its values and at most {MAX_METRICS} names"
        )
    if notes:
        print_lines("", *notes)
    if troubled := [task for task in job.tasks if task.not_saved][:_NAMES_SHOWN]:
        print_lines(
            "", *(f"task {task.index}: the checkpoint is not saved: {task.not_saved}" for task in troubled)
        )


def _notification(job: JobStatus) -> str | None:
    """The address is a secret, and a status gets pasted into chats."""
    if not (sent := job.notification):
        return f"{parse_webhook(job.spec.notify).origin}, once it ends" if job.spec.notify else None
    return f"{sent.state}: {sent.error}" if sent.error else sent.state


def _some(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _rows(task: TaskView, compared: bool) -> Iterator[dict[str, object]]:
    """One for each attempt and each member, and one for the task itself where no attempt shows its state."""
    values = " ".join(f"{name}={_quoted(value)}" for name, value in task.parameters.items())
    common = {"TASK": task.index, "PARAMETERS": values}
    metrics = {f" {name}": format_metric(value) for name, value in task.metrics.items()}
    for a in task.attempts:
        accepted = a.number == task.accepted
        stands = accepted if task.accepted else a is task.attempts[-1]
        yield common | {
            **(metrics if stands else {}),
            **usage_cells(a.usage),
            "ATTEMPT": f"{a.number} accepted" if accepted and len(task.attempts) > 1 else a.number,
            "STATE": a.state,
            "EXIT": a.exit_code,
            "TIME": a.started_at and _took(a.started_at, a.ended_at),
            "DIGEST": a.digest[:8] if compared and a.digest else None,
            "CHECKPOINT": _checkpoint(task, a.number),
            "YIELDED": a.preemption and describe_preemption(a.preemption),
            "ERROR": a.error,
            **({"RANK": "all"} if a.members else _on_its_node(a)),
        }
        for member in a.members:
            ending = {"STATE": member.state, "EXIT": member.exit_code, "ERROR": member.error}
            yield {
                "TASK": task.index,
                "ATTEMPT": a.number,
                "RANK": str(member.rank),
                **ending,
                **_on_its_node(member),
                **usage_cells(member.usage),
            }
    deciding = [a for a in task.attempts if compared] or task.attempts[-1:]
    if all(a.state != task.state for a in deciding):
        yield common | {"STATE": task.state}


def _on_its_node(part: AttemptView | MemberView) -> dict[str, object]:
    result = f"gone: {part.result_removed}" if part.result_removed else part.result
    gpus = describe_gpus(part, _GPU_ID_SHOWN)
    return {"NODE": part.node, "GPUS": gpus, "VOLUMES": " ".join(part.volumes), "RESULT": result}


def _checkpoint(task: TaskView, number: int) -> str | None:
    """For the attempt that saved it. A service's may no longer be listed."""
    if not (save := task.checkpoint) or number != next(
        a.number for a in task.attempts if a.number >= save.attempt
    ):
        return None
    if save.removed:
        return f"gone: {save.removed}"
    return f"{format_duration(round(save.age_s))} old, {format_size(save.size_bytes)}"


def _quoted(value: str) -> str:
    return value if value and " " not in value else shlex.quote(value)


def _took(start: datetime, end: datetime | None) -> str:
    return format_duration(max(((end or datetime.now(UTC)) - start).total_seconds(), 0))

"""`bidwire get`: fetches a job's result files."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import click

from bidwire.cli.display.output import describe_counts, print_json, print_lines, print_result, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import CODE, RESULTS, AsyncClient, AsyncJob
from bidwire.client.result_folder import ResultRecord, read_record
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import format_duration, plural

_TASKS_SHOWN = 10


@click.command()
@click.argument("job")
@click.option("-o", "--output", "folder", metavar="DIR", help=f"Default: {RESULTS}, or {CODE} with --code.")
@tasks_flag
@click.option(
    "--attempt", type=click.IntRange(1, 2**32), metavar="N", help="Fetch the outputs of this attempt."
)
@click.option("--code", is_flag=True, help="Fetch what the job uploaded instead, into DIR itself.")
@click.option("--force", is_flag=True, help="Overwrite files that are there already.")
@client_command
async def get(
    client: AsyncClient,
    job: str,
    folder: str | None,
    tasks: str | None,
    attempt: int | None,
    code: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Fetch the outputs and checkpoints of a job's tasks into DIR/INDEX/, and print those folders.

    They are the accepted attempt's, else the newest that there are, also of a failed or cancelled attempt.
    A checkpoint is the latest whole save, also while its task runs.
    DIR/INDEX/.bidwire.json records the job, the attempt and the task's parameters.

    \b
    Example:
      bidwire get sweep -o results --task 3,10-20
    """
    if code and (tasks or attempt):
        raise InputError("--code is the same for every task and attempt: leave out --task and --attempt")
    handle = await client.job(job)
    if code:
        path = click.format_filename(await handle.get_code(folder or CODE, force=force))
        print_result(as_json, {"id": handle.id, "path": path}, path)
        return
    status = await handle.status(tasks=tasks, limit=0)
    if status.readable and not (status.spec.outputs or status.spec.checkpoint):
        raise InputError(
            f"job {handle.id} has no outputs: name them with --output when you submit;"
            f" `bidwire logs {handle.id}` gives what it printed",
            "no_outputs",
        )
    with progress_bar:
        written = await handle.get(folder or RESULTS, tasks=tasks, attempt=attempt, force=force)
    counts = f"its tasks: {describe_counts(status.counts)}; see `bidwire status {handle.id}`"
    if not written:
        which = "for these tasks " if tasks else ""
        which += f"from attempt {attempt} " if attempt else ""
        why = "; only a verified result comes without --attempt" if status.spec.verify else ""
        why += "; no checkpoint has been saved" if status.spec.checkpoint and not attempt else ""
        why += f"; {status.reason}" if status.reason and status.reason != status.state else ""
        raise InputError(f"job {handle.id} has no results {which}({counts}){why}", "no_results")
    records = {path: record for path in written if (record := read_record(path))}
    if as_json:
        found = [_entry(path, record) for path, record in records.items()]
        print_json({"id": handle.id, "tasks": found})
    else:
        print_lines(*map(str, written))
    await _say_which_attempts(handle, [record for record in records.values() if record.outputs])
    _say_which_saves(records.values())
    if not tasks and (lacking := sum(status.counts.values()) - len(written)) > 0:
        say(f"no result for {plural(lacking, 'task')} ({counts})")


def _entry(path: Path, record: ResultRecord) -> dict[str, object]:
    told = {
        name: getattr(record, name) for name in ("attempt", "state", "accepted", "parameters", "checkpoint")
    }
    return {"index": record.task, "path": click.format_filename(path)} | told


def _say_which_saves(records: Iterable[ResultRecord]) -> None:
    """Nothing needs saying of a task that succeeded."""
    saves = ((r.task, r.checkpoint) for r in records if r.checkpoint and r.state != "succeeded")
    for task, save in islice(saves, _TASKS_SHOWN):
        age = format_duration(round(max((datetime.now(UTC) - save.saved_at).total_seconds(), 0)))
        say(f"task {task}: the checkpoint is from attempt {save.attempt}, and {age} old")


async def _say_which_attempts(job: AsyncJob, records: list[ResultRecord]) -> None:
    """Nothing needs saying of a task that succeeded at its first attempt."""
    odd = [r for r in records if not (r.accepted and r.attempt == 1 and r.state == "succeeded")]
    shown = sorted(odd, key=lambda r: (r.state == "succeeded", r.accepted))[:_TASKS_SHOWN]
    tasks = {t.index: t for t in (await job.status(tasks=[r.task for r in shown])).tasks} if shown else {}
    for record in shown:
        state = record.state + ("" if record.accepted else ", not accepted")
        kept = [a.number for a in tasks[record.task].attempts if a.has_result and not a.result_removed]
        others = ", ".join(str(number) for number in kept if number != record.attempt)
        also = f"; --attempt gives those of {others}" if others else ""
        say(f"task {record.task}: these are the outputs of attempt {record.attempt} ({state}){also}")
    if more := len(odd) - len(shown):
        say(f"and {more:,} more: --json lists every task's attempt")

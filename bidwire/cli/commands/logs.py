"""`bidwire logs`: prints a job's output."""

import re
from collections.abc import AsyncIterator

import click

from bidwire.cli.display.output import print_json_line, say
from bidwire.cli.display.task_output import (
    Gaps,
    TaskPrinter,
    WholeLines,
    has_several_ranks,
    has_several_tasks,
    tag_lines_flag,
)
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire.client.log_reader import Attempt, LogPiece
from bidwire_shared.model.units import plural, quoted
from bidwire_shared.protocol.views import JobStatus


def _attempt(_context: click.Context, _flag: click.Parameter, text: str | None) -> Attempt:
    if text is None:
        return None
    if text.lower() == "accepted":
        return "accepted"
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise click.BadParameter(f"{quoted(text)} is neither a number from 1 nor 'accepted'.")
    return int(text)


@click.command()
@click.argument("job")
@click.option("--task", metavar="N", type=int, help="Only this task.")
@click.option("--rank", metavar="R", type=click.IntRange(0), help="Only this node of a task across nodes.")
@click.option(
    "--attempt",
    metavar="N|accepted",
    callback=_attempt,
    help="Only this attempt of each task. Default: all in turn, or the accepted one of a verified job.",
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option(
    "-n",
    "--tail",
    metavar="N",
    type=click.IntRange(0),
    help="Start at the last N lines of each task's stdout, and of its stderr.",
)
@tag_lines_flag
@client_command
async def logs(
    client: AsyncClient,
    job: str,
    task: int | None,
    rank: int | None,
    attempt: Attempt,
    follow: bool,
    tail: int | None,
    tag_lines: bool,
    as_json: bool,
) -> None:
    """Print a job's output: its stdout on stdout, and its stderr on stderr.

    If some of it is gone, this says why and exits with 125.

    \b
    Examples:
      bidwire logs sweep --task 3 -f
      bidwire logs sweep --tail 1 --tag-lines | sort
    """
    status = await client.status(job, tasks=task, limit=0)
    if status.state == "queued" and status.reason:
        say(f"job {status.id} is queued: {status.reason}")
    chosen = attempt or ("accepted" if status.spec.verify else None)
    outputs = client.logs(status.id, task=task, attempt=chosen, follow=follow, tail=tail, rank=rank)
    gaps = Gaps()
    if as_json:
        await _print_json(outputs, gaps, status.spec.nodes > 1)
    else:
        several = task is None and has_several_tasks(status.spec)
        printer = TaskPrinter(several, tag_lines, rank is None and has_several_ranks(status.spec))
        with printer.live(lambda tasks: client.status(status.id, tasks=tasks)):
            await _print_bytes(outputs, printer, gaps, several)
    if chosen:
        _say_what_is_absent(await client.status(status.id, tasks=task), chosen)
    gaps.check()


def _say_what_is_absent(status: JobStatus, chosen: Attempt) -> None:
    if chosen != "accepted":
        if not any(attempt.number == chosen for task in status.tasks for attempt in task.attempts):
            say(f"there is no attempt {chosen}: `bidwire status {status.id}` lists them")
    elif absent := [task for task in status.tasks if task.attempts and task.accepted is None]:
        others = f", nor have {plural(len(absent) - 1, 'other')}" if absent[1:] else ""
        say(
            f"task {absent[0].index} has no accepted attempt (state: {absent[0].state}){others}:"
            " --attempt N prints what one attempt wrote"
        )


async def _print_bytes(
    outputs: AsyncIterator[LogPiece], printer: TaskPrinter, gaps: Gaps, several: bool
) -> None:
    attempt = None
    try:
        async for output in outputs:
            if not several and attempt not in (None, output.attempt):
                say(f"attempt {output.attempt}:")
            attempt = output.attempt
            gaps.note(output)
            printer.print(output)
    finally:
        printer.finish()


async def _print_json(outputs: AsyncIterator[LogPiece], gaps: Gaps, with_rank: bool) -> None:
    def emit(pieces: list[LogPiece]) -> None:
        for piece in pieces:
            text = piece.data.decode(errors="replace")
            line = {"index": piece.index, "attempt": piece.attempt, "stream": piece.stream, "text": text}
            print_json_line(line | {"rank": piece.rank} if with_rank else line)

    # Whole lines, since a chunk may end in the middle of a character.
    lines = WholeLines()
    try:
        async for output in outputs:
            gaps.note(output)
            emit(lines.add(output))
    finally:
        emit(lines.rest())

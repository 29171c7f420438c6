"""`bidwire wait`: waits until jobs have ended."""

import sys
import time

import click

from bidwire.cli.display.job_messages import task_progress
from bidwire.cli.display.output import describe_counts, print_json, print_table, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.display.terminal import can_draw
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient
from bidwire.jobfile.values import inside
from bidwire_shared.model.units import parse_duration
from bidwire_shared.protocol.views import JobSummary

TIMED_OUT = 124


def _seconds(_context: click.Context, _flag: click.Parameter, text: str | None) -> float | None:
    with inside("--timeout"):
        return None if text is None else parse_duration(text)


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=_seconds,
    help="Give up after this long, such as 90s. Cancels nothing.",
)
@tasks_flag
@client_command
async def wait(
    client: AsyncClient, jobs: tuple[str, ...], timeout: float | None, tasks: str | None, as_json: bool
) -> None:
    """Wait until jobs have ended.

    Exits with 0 if all succeeded, 1 if not, and 124 after --timeout.

    \b
    Example:
      bidwire wait prepare sweep --timeout 2h
    """
    started = time.monotonic()

    def show_bar(latest: list[JobSummary]) -> None:
        progress_bar.show(*task_progress(latest, started))

    try:
        with progress_bar:
            show = show_bar if can_draw(sys.stderr) else None
            ended = await client.wait_many(jobs, timeout, tasks=tasks, on_progress=show)
    except TimeoutError as error:
        if as_json:
            print_json({"error": {"code": "timeout", "message": str(error)}})
        else:
            say(str(error))
        sys.exit(TIMED_OUT)
    if as_json:
        print_json(ended)
    else:
        rows = ([job.id, job.name, job.state, describe_counts(job.counts)] for job in ended)
        print_table(["ID", "NAME", "STATE", "TASKS"], rows)
    sys.exit(0 if all(job.state == "succeeded" for job in ended) else 1)

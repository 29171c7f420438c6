"""`bidwire jobs`: lists the newest jobs."""

import shlex
from datetime import datetime

import click

from bidwire.cli.display.output import describe_counts, print_json, print_table, say
from bidwire.cli.flags.moment import moment
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire.slurm.runtime import layout
from bidwire_shared.model.job import TASK_STATES, TaskState

_TABLE_LIMIT = 50
_JSON_LIMIT = 1000
_COMMAND_LETTERS = 40
# What precedes the name and the arguments of a Slurm script.
_SCRIPT_START = shlex.join(layout.command("batch")[:3])


@click.command()
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, 10**9),
    help=f"How many to list. Default: {_TABLE_LIMIT}, or {_JSON_LIMIT:,} with --json.",
)
@click.option("--all", "everything", is_flag=True, help="List every job that the cluster keeps.")
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(TASK_STATES, case_sensitive=False),
    help="Only jobs in this state. Repeatable.",
)
@click.option("--name", metavar="NAME", help="Only jobs of this name, in which * stands for anything.")
@click.option("--owner", metavar="NAME", help="Only this client's jobs.")
@click.option("--since", metavar="TIME", callback=moment, help="Only jobs from this time, or this long ago.")
@client_command
async def jobs(
    client: AsyncClient,
    limit: int | None,
    everything: bool,
    states: tuple[TaskState, ...],
    name: str | None,
    owner: str | None,
    since: datetime | None,
    as_json: bool,
) -> None:
    """List the newest jobs.

    \b
    Examples:
      bidwire jobs --state queued --state running
      bidwire jobs --owner ada --name 'sweep*' --since 7d
    """
    if everything and limit:
        raise click.UsageError("give --all or --limit, not both")
    shown = None if everything else limit or (_JSON_LIMIT if as_json else _TABLE_LIMIT)
    found = await client.jobs(limit=shown and shown + 1, states=states, name=name, owner=owner, since=since)
    if as_json:
        print_json(found[:shown])
    else:
        rows = (
            [j.id, j.name, j.owner, j.state, j.submitted_at, describe_counts(j.counts), _start(j.command)]
            for j in found[:shown]
        )
        print_table(["ID", "NAME", "OWNER", "STATE", "SUBMITTED", "TASKS", "COMMAND"], rows)
    if shown and len(found) > shown:
        say(f"there are more jobs than the {shown:,} listed: use --limit N or --all")


def _start(command: str | None) -> str | None:
    text = command and " ".join(command.removeprefix(_SCRIPT_START).split())
    return f"{text[: _COMMAND_LETTERS - 3]}..." if text and len(text) > _COMMAND_LETTERS else text

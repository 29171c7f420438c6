"""`bidwire cancel`: stops jobs, or some of their tasks."""

import click

from bidwire.cli.display.output import print_json, print_lines
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@tasks_flag
@client_command
async def cancel(client: AsyncClient, jobs: tuple[str, ...], tasks: str | None, as_json: bool) -> None:
    """Stop jobs, or some of their tasks.

    Running tasks get SIGTERM, and SIGKILL after the job's kill_grace. `bidwire wait` waits for that.

    \b
    Example:
      bidwire cancel sweep --task 50-99
    """
    # Find them all first, so that a mistyped name cancels nothing.
    handles = dict.fromkeys([await client.job(job) for job in jobs])
    changes = []
    for handle in handles:
        changes.append(change := await handle.cancel(tasks=tasks))
        if not as_json:
            done = f"cancelled {plural(change.changed, 'task')}"
            nothing = f"nothing to cancel (state: {change.job.state})"
            print_lines(f"{handle.id}: {done if change.changed else nothing}")
    if as_json:
        print_json(changes)

"""`bidwire update`: changes a job that has not ended."""

from typing import Any

import click

from bidwire.cli.display.output import print_result, say
from bidwire.cli.flags.job import ChangeCommand, fields_to_update, flag_names, update_flags
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError


@click.command(cls=ChangeCommand)
@click.argument("job")
@update_flags
@client_command
async def update(client: AsyncClient, job: str, as_json: bool, **flags: Any) -> None:
    """Give a job more time, or change it while it waits.

    A timeout counts from an attempt's start, and reaches the attempts that run. `bidwire retry` takes
    the same flags for a job that has failed, and `bidwire rerun` changes anything else.

    \b
    Examples:
      bidwire update train --timeout 4d
      bidwire update train --priority 10 --gpu 2 --select zone=eu
    """
    if not (fields := fields_to_update(flags)):
        raise InputError("there is nothing to change: give a flag such as --timeout 4d or --priority 10")
    updated = await client.update(job, **fields)
    document = {"id": updated.id, "never_fits": updated.never_fits}
    print_result(as_json, document, f"{updated.id}: updated {flag_names(fields)}")
    if updated.never_fits:
        say(f"job {updated.id} stays queued: {updated.never_fits}")
    if "timeout" in fields:
        await _say_who_has_not_heard(client, updated.id)


async def _say_who_has_not_heard(client: AsyncClient, job: str) -> None:
    if away := {node.name for node in await client.nodes() if not node.connected and node.running}:
        tasks = (await client.status(job)).tasks
        nodes = {attempt.node for task in tasks for attempt in task.attempts if attempt.state == "running"}
        for name in sorted(away & nodes):
            say(f"warning: node {name} is not connected, so the old timeout holds there until it is back")

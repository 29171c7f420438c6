"""`bidwire retry`: runs a job's failed and cancelled tasks again."""

from typing import Any

import click

from bidwire.cli.display.output import print_result, say
from bidwire.cli.flags.job import ChangeCommand, fields_to_update, flag_names, update_flags
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import plural


@click.command(cls=ChangeCommand)
@click.argument("job")
@tasks_flag
@update_flags
@client_command
async def retry(client: AsyncClient, job: str, tasks: str | None, as_json: bool, **flags: Any) -> None:
    """Run a job's failed and cancelled tasks again, under the same id.

    A task that has a checkpoint goes on from it. The flags change the whole job first.

    \b
    Examples:
      bidwire retry sweep --task 3,10-20
      bidwire retry train --memory 64GiB --timeout 4d
    """
    fields = fields_to_update(flags)
    change = await client.retry(job, tasks=tasks, **fields)
    id, state = change.job.id, change.job.state
    nothing = f"no failed or cancelled task to retry (state: {state})"
    if fields and not change.changed:
        other = "rerun" if change.job.ended_at else "update"
        raise InputError(f"job {id} has {nothing}: give the change to `bidwire {other}`", "cannot_update")
    queued = f"queued {plural(change.changed, 'task')} again"
    queued += f", with the new {flag_names(fields)}" if fields else ""
    print_result(as_json, change, f"{id}: {queued if change.changed else nothing}")
    if fields and (status := await client.status(id, limit=0)).state == "queued" and status.reason:
        say(f"job {id} is queued: {status.reason}")

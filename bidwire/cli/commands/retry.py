"""`bidwire retry`: runs a job's failed and cancelled tasks again."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural


@click.command()
@click.argument("job")
@tasks_flag
@client_command
async def retry(client: AsyncClient, job: str, tasks: str | None, as_json: bool) -> None:
    """Run a job's failed and cancelled tasks again, under the same id.

    \b
    Example:
      bidwire retry sweep --task 3,10-20
    """
    change = await client.retry(job, tasks=tasks)
    queued = f"queued {plural(change.changed, 'task')} again"
    nothing = f"no failed or cancelled task to retry (state: {change.job.state})"
    print_result(as_json, change, f"{change.job.id}: {queued if change.changed else nothing}")

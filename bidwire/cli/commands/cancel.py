"""`bidwire cancel`: stops jobs, or some of their tasks."""

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import tasks_flag, with_client
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural
from bidwire_shared.protocol.views import Change


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@tasks_flag
@json_flag
@cluster_flags
def cancel(jobs: tuple[str, ...], tasks: str | None, as_json: bool, **cluster: str | None) -> None:
    """Stop jobs, or some of their tasks.

    Running tasks get SIGTERM, and SIGKILL after the job's kill_grace. `bidwire wait` waits for that.

    \b
    Example:
      bidwire cancel sweep --task 50-99
    """

    async def cancel_all(client: AsyncClient) -> list[Change]:
        # Find them all first, so that a mistyped name cancels nothing.
        handles = dict.fromkeys([await client.job(job) for job in jobs])
        changes = []
        for handle in handles:
            changes.append(change := await handle.cancel(tasks=tasks))
            if not as_json:
                done = f"cancelled {plural(change.changed, 'task')}"
                nothing = f"nothing to cancel (state: {change.job.state})"
                print_lines(f"{handle.id}: {done if change.changed else nothing}")
        return changes

    changes = with_client(cluster, cancel_all)
    if as_json:
        print_json(changes)

"""`bidwire retry`: runs a job's failed and cancelled tasks again."""

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import tasks_flag, with_client
from bidwire_shared.model.units import plural


@click.command()
@click.argument("job")
@tasks_flag
@json_flag
@cluster_flags
def retry(job: str, tasks: str | None, as_json: bool, **cluster: str | None) -> None:
    """Run a job's failed and cancelled tasks again, under the same id.

    \b
    Example:
      bidwire retry sweep --task 3,10-20
    """
    change = with_client(cluster, lambda client: client.retry(job, tasks=tasks))
    if as_json:
        print_json(change)
    elif change.changed:
        print_lines(f"{change.job.id}: queued {plural(change.changed, 'task')} again")
    else:
        print_lines(f"{change.job.id}: no failed or cancelled task to retry (state: {change.job.state})")

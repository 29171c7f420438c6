"""`bidwire rm`: deletes ended jobs, with their logs and files."""

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import with_client


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@json_flag
@cluster_flags
def rm(jobs: tuple[str, ...], as_json: bool, **cluster: str | None) -> None:
    """Delete ended jobs for good, with their logs, their uploads and their results, fetched or not.

    Results in S3 or in a shared folder stay. `bidwire cancel` stops a job that has not ended.

    \b
    Example:
      bidwire rm sweep 97eb54ea
    """
    removed = with_client(cluster, lambda client: client.rm(*jobs))
    if as_json:
        print_json(removed)
    else:
        print_lines(*(f"{job.id}: deleted" for job in removed))

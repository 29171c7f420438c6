"""`bidwire rm`: deletes ended jobs, with their logs and files."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Also delete results and checkpoints that were never fetched.")
@client_command
async def rm(client: AsyncClient, jobs: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Delete ended jobs for good, with their logs, their uploads and their results.

    It refuses a job whose results or checkpoints were never fetched, unless you add --force.
    Results in S3 or in a shared folder stay. `bidwire cancel` stops a job that has not ended.

    \b
    Example:
      bidwire rm sweep 97eb54ea
    """
    removed = await client.rm(*jobs, force=force)
    print_result(as_json, removed, *(f"{job.id}: deleted" for job in removed))

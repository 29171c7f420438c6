"""`bidwire share`: lets every client read a job."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient


@click.command()
@click.argument("job")
@click.option("--undo", is_flag=True, help="Make it private again.")
@client_command
async def share(client: AsyncClient, job: str, undo: bool, as_json: bool) -> None:
    """Let every client read a job: its command, values, logs and files.

    Its secrets and the values of its variables stay hidden. Others name it by its id.

    \b
    Example:
      bidwire share train
    """
    found = await client.share(job, undo=undo)
    readers = f"only {found.owner} and admins" if undo else "every client"
    print_result(as_json, found, f"{found.id}: {readers} can read it")

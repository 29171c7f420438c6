"""`bidwire resume`: gives a drained or suspended node tasks again."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient


@click.command()
@click.argument("node")
@client_command
async def resume(client: AsyncClient, node: str, as_json: bool) -> None:
    """Give a drained or suspended node tasks again.

    \b
    Example:
      bidwire resume gpu-7
    """
    view = await client.resume(node)
    print_result(as_json, view, f"{view.name} is {view.state}")

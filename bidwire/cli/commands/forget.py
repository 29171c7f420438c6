"""`bidwire forget`: removes a dead node."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural


@click.command()
@click.argument("node")
@client_command
async def forget(client: AsyncClient, node: str, as_json: bool) -> None:
    """Remove a dead node from the cluster.

    Its tasks count as lost at once, and another machine may take its name. Its token stays valid:
    `bidwire revoke` ends that.

    \b
    Example:
      bidwire forget gpu-7
    """
    view = await client.forget(node)
    lost = f", and {plural(view.running, 'task')} counted as lost" if view.running else ""
    print_result(as_json, view, f"{view.name} is forgotten{lost}")

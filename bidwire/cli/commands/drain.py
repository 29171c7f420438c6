"""`bidwire drain`: stops giving a node new tasks."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural


@click.command()
@click.argument("node")
@click.option("--evict", is_flag=True, help="Also queue its running tasks again, at no cost in retries.")
@client_command
async def drain(client: AsyncClient, node: str, evict: bool, as_json: bool) -> None:
    """Stop giving a node new tasks, until `bidwire resume`.

    Its running tasks finish. A drain survives restarts.

    \b
    Example:
      bidwire drain gpu-7 --evict
    """
    view = await client.drain(node, evict=evict)
    left = "being stopped" if evict else "left to finish"
    print_result(as_json, view, f"{view.name} is {view.state}, with {plural(view.running, 'task')} {left}")

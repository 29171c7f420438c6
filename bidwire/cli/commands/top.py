"""`bidwire top`: a live view of the nodes, the queue and the bids."""

import sys

import click

from bidwire.cli.display.output import print_json
from bidwire.cli.display.snapshot import ORDERS, take_snapshot
from bidwire.cli.display.terminal import can_draw
from bidwire.cli.session import check_pool, client_command
from bidwire.client.async_client import AsyncClient


@click.command()
@click.option("--pool", metavar="POOL", help="Only this pool's nodes.")
@click.option(
    "--sort",
    "order",
    type=click.Choice(list(ORDERS), case_sensitive=False),
    help="The order of nodes. Default: by name if all fit, else the busiest first.",
)
@click.option("--once", is_flag=True, help="Print one frame and return, as it does without a terminal.")
@client_command
async def top(client: AsyncClient, pool: str | None, order: str | None, once: bool, as_json: bool) -> None:
    """Watch the nodes, the queue and the bids, live.

    Each GPU has a bar, or x if its node withholds it. Bars show what tasks were awarded, not what they use.

    \b
    Example:
      bidwire top --pool gpu
    """
    await check_pool(client, pool)
    snapshot = await take_snapshot(client, pool)
    if as_json:
        return print_json(snapshot)
    from bidwire.cli.display.live_view import LiveView, print_frame

    if once or not can_draw(sys.stdout):
        return print_frame(snapshot, order)
    sys.exit(await LiveView(snapshot, order).run(lambda: take_snapshot(client, pool)))

"""`bidwire top`: a live view of the nodes, the queue and the bids."""

import sys

import click

from bidwire.cli.display.output import json_flag, print_json
from bidwire.cli.display.snapshot import ORDERS, take_snapshot
from bidwire.cli.display.terminal import can_draw
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import check_pool, with_client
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
@json_flag
@cluster_flags
def top(pool: str | None, order: str | None, once: bool, as_json: bool, **cluster: str | None) -> None:
    """Watch the nodes, the queue and the bids, live.

    Each GPU has a bar, or x if its node withholds it. Bars show what tasks were awarded, not what they use.

    \b
    Example:
      bidwire top --pool gpu
    """

    async def show(client: AsyncClient) -> None:
        await check_pool(client, pool)
        snapshot = await take_snapshot(client, pool)
        if as_json:
            return print_json(snapshot)
        from bidwire.cli.display.live_view import LiveView, print_frame

        if once or not can_draw(sys.stdout):
            return print_frame(snapshot, order)
        sys.exit(await LiveView(snapshot, order).run(lambda: take_snapshot(client, pool)))

    with_client(cluster, show)

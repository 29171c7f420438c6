"""`bidwire bids`: shows the bid stream."""

import click

from bidwire.cli.display.output import print_json_line, print_lines
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire.client.job_queries import BID_HISTORY
from bidwire_shared.protocol.bid_line import bid_line


@click.command()
@click.option("--job", metavar="JOB", help="Only this job's events.")
@click.option("--node", metavar="NODE", help="Only this node's events.")
@click.option(
    "--last",
    "--limit",
    metavar="N",
    type=click.IntRange(0, 100_000),
    default=BID_HISTORY,
    show_default=True,
    help="How many past events to show.",
)
@click.option("-f", "--follow", is_flag=True, help="Go on with new events, until interrupted.")
@client_command
async def bids(
    client: AsyncClient, job: str | None, node: str | None, last: int, follow: bool, as_json: bool
) -> None:
    """Show asks, bids, declines and awards.

    \b
    Example:
      bidwire bids --job sweep -f
    """
    async for event in client.bids(job=job, node=node, last=last, follow=follow):
        if as_json:
            print_json_line(event)
        else:
            print_lines(bid_line(event))

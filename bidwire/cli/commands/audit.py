"""`bidwire audit`: shows who changed what."""

from datetime import datetime

import click

from bidwire.cli.display.output import print_json, print_table, say
from bidwire.cli.flags.moment import moment
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient

_LIMIT = 1000


@click.command()
@click.option("--since", metavar="TIME", callback=moment, help="From this date or time, or this long ago.")
@click.option("--by", metavar="NAME", help="Only what this client did.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, 10**9),
    default=_LIMIT,
    help=f"The last N. Default: {_LIMIT:,}.",
)
@client_command
async def audit(
    client: AsyncClient, since: datetime | None, by: str | None, limit: int, as_json: bool
) -> None:
    """Show who invited, revoked, drained, cancelled or changed what, oldest first.

    An admin sees everything. Others see what they did, and what was done to their jobs.

    \b
    Example:
      bidwire audit --since 7d
    """
    found = await client.audit(limit=limit + 1, since=since, by=by)
    if as_json:
        print_json(found[-limit:])
    else:
        rows = ([e.time, e.by, e.action, e.target, e.owner, e.detail] for e in found[-limit:])
        print_table(["TIME", "BY", "ACTION", "TARGET", "OWNER", "DETAIL"], rows)
    if len(found) > limit:
        say(f"there are earlier entries than the {limit:,} listed: use --limit N")

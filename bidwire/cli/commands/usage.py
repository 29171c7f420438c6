"""`bidwire usage`: reports the hours that owners or autoscaled pools have used."""

from datetime import datetime
from typing import Literal

import click

from bidwire.cli.display.output import print_json, print_table, say
from bidwire.cli.flags.moment import moment
from bidwire.cli.session import check_pool, client_command
from bidwire.client.async_client import AsyncClient
from bidwire.client.cluster_calls import USAGE_BY, Period
from bidwire_shared.protocol.node_views import UsageView
from bidwire_shared.protocol.owner_views import OwnerUsage


@click.command()
@click.option("--since", metavar="TIME", callback=moment, help="From this date or time, or this long ago.")
@click.option("--until", metavar="TIME", callback=moment, help="Up to this moment. Default: now.")
@click.option(
    "--by",
    type=click.Choice(USAGE_BY, case_sensitive=False),
    default="all",
    help="A row for each owner, or for each pool and such period. Default: pools if any ran, else owners.",
)
@click.option("--pool", metavar="POOL", help="Only this pool.")
@client_command
async def usage(
    client: AsyncClient,
    since: datetime | None,
    until: datetime | None,
    by: Period | Literal["owner"],
    pool: str | None,
    as_json: bool,
) -> None:
    """Report the hours of each owner, or of autoscaled pools.

    With --by owner: the CPU and GPU hours that their tasks have held, on every node. That is also the table
    where no pool has launched a node. Otherwise: the node, CPU and GPU hours of launched instances, busy or
    not. Periods, and times without a zone, are in UTC.

    \b
    Examples:
      bidwire usage --by owner --since 30d
      bidwire usage --since 7d --by day
      bidwire usage --since 2026-03-01 --until 2026-04-01 --pool gpu
    """
    if by == "owner":
        await _report_owners(client, since, until, pool, as_json)
        return
    found = await client.usage(since=since, until=until, by=by, pool=pool)
    if not found:  # A pool that is gone may still have rows.
        await check_pool(client, pool)
    if as_json:
        print_json(found)
    elif found:
        print_usage(found)
    elif by == "all":  # A lab that launches no nodes can only mean this.
        await _report_owners(client, since, until, pool, as_json)
    else:
        say("no instance of an autoscaled pool ran in that time: `--by owner` counts the tasks on every node")


async def _report_owners(
    client: AsyncClient, since: datetime | None, until: datetime | None, pool: str | None, as_json: bool
) -> None:
    def hours(*rows: OwnerUsage) -> list[str]:
        return [f"{sum(row.cpu_hours for row in rows):.3f}", f"{sum(row.gpu_hours for row in rows):.3f}"]

    if not (found := await client.usage(since=since, until=until, by="owner", pool=pool)):
        await check_pool(client, pool)
    if as_json:
        print_json(found)
    elif found:
        rows = [[v.owner, f"{v.start:%Y-%m-%d %H:%M}", f"{v.end:%Y-%m-%d %H:%M}", *hours(v)] for v in found]
        total = [["(total)", "", "", *hours(*found)]] if found[1:] else []
        print_table(["OWNER", "FROM (UTC)", "TO (UTC)", "CPU HOURS", "GPU HOURS"], rows + total)
    else:
        say("no task ran in that time")


def print_usage(views: list[UsageView]) -> None:
    def hours(*rows: UsageView) -> list[str]:
        columns = zip(*((row.node_hours, row.cpu_hours, row.gpu_hours) for row in rows), strict=True)
        return [f"{sum(column):.3f}" for column in columns]

    rows = [[v.pool, f"{v.start:%Y-%m-%d %H:%M}", f"{v.end:%Y-%m-%d %H:%M}", *hours(v)] for v in views]
    if len(views) > 1:
        rows.append(["(total)", "", "", *hours(*views)])
    print_table(["POOL", "FROM (UTC)", "TO (UTC)", "NODE HOURS", "CPU HOURS", "GPU HOURS"], rows)

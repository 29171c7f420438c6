"""`bidwire pools`: lists the pools, their weights and their autoscaling."""

import click

from bidwire.cli.display.output import print_fields, print_json, print_lines, print_table, say, time_between
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import format_milli, format_size, plural
from bidwire_shared.protocol.node_views import AutoscaleView, PoolView


@click.command()
@client_command
async def pools(client: AsyncClient, as_json: bool) -> None:
    """List the pools, their free capacity and weights, and what their autoscalers do.

    WEIGHT, out of 1000, is a pool's part of a job with `--pools auto`. GPU WEIGHT is for a job with GPUs.

    \b
    Example:
      bidwire pools
    """
    found = await client.pools()
    if as_json:
        print_json(found)
    elif found:
        print_pools(found)
    else:
        say("there is no pool yet: `bidwire node --pool NAME` starts a node in one")


def print_pools(views: list[PoolView]) -> None:
    print_table(
        ["NAME", "NODES", "FREE CPU", "FREE MEMORY", "FREE GPU", "WEIGHT", "GPU WEIGHT"], map(_row, views)
    )
    for view in views:
        if view.autoscale:
            _print_autoscale(view.name, view.autoscale)


def _row(pool: PoolView) -> list[object]:
    free, total = pool.free, pool.total
    return [
        pool.name,
        pool.nodes,
        f"{format_milli(free.cpu_milli)}/{format_milli(total.cpu_milli)}",
        f"{format_size(free.memory_bytes)}/{format_size(total.memory_bytes)}",
        f"{format_milli(free.gpu_milli)}/{format_milli(total.gpu_milli)}" if total.gpu_milli else None,
        pool.weight,
        pool.gpu_weight if total.gpu_milli else None,
    ]


def _print_autoscale(pool: str, view: AutoscaleView) -> None:
    when = f" ({time_between(view.decided_at)} ago)" if view.decided_at else ""
    print_lines("")
    print_fields(
        {
            "pool": pool,
            "provider": view.provider,
            "size": f"{plural(len(view.instances), 'instance')} (min {view.min}, max {view.max})",
            "decision": view.decision and view.decision + when,
            "error": view.error,
        }
    )
    if view.instances:
        rows = ([each.node, each.state, time_between(each.launched_at), each.id] for each in view.instances)
        print_table(["NODE", "STATE", "AGE", "INSTANCE"], rows)

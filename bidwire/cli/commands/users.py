"""`bidwire users`: lists each owner's share, holdings and queue."""

import click

from bidwire.cli.display.output import print_json, print_table
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import format_milli, format_size
from bidwire_shared.protocol.owner_views import UserView

_TITLES = [
    "OWNER",
    "WEIGHT",
    "SHARE",
    "RECENT USE",
    "CPUS",
    "MEMORY",
    "GPUS",
    "GPU LIMIT",
    "RUNNING",
    "QUEUED",
]


@click.command()
@client_command
async def users(client: AsyncClient, as_json: bool) -> None:
    """List each owner's share, holdings and queue.

    SHARE is their part of the cluster if they and all who have work now want more. RECENT USE is the part
    that they have held in the last days. GPU LIMIT is for tasks that cannot be preempted.

    \b
    Example:
      bidwire users
    """
    found = await client.users()
    if as_json:
        print_json(found)
    else:
        print_table(_TITLES, map(_row, found))


def _row(user: UserView) -> list[object]:
    held, limit, preemptible = user.held, user.gpu_limit_milli, user.preemptible_gpu_milli
    return [
        user.owner,
        f"{user.weight:g}",
        f"{user.share:.0%}",
        f"{user.recent_use:.0%}",
        format_milli(held.cpu_milli),
        format_size(held.memory_bytes),
        format_milli(held.gpu_milli) + (f" ({format_milli(preemptible)} preemptible)" if preemptible else ""),
        None if limit is None else format_milli(limit),
        f"{user.running:,}",
        f"{user.queued:,}",
    ]

"""What the commands that talk to a cluster share: their client, and the `--task` and `--pool` flags."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import click

from bidwire.cli.display.output import json_flag, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.client.arguments import task_ranges
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

Result = TypeVar("Result")
_CLUSTER = ("url", "credentials", "prefix")


def _chosen_tasks(_context: click.Context, _flag: click.Parameter, lists: tuple[str, ...]) -> str | None:
    tasks = ",".join(lists) if lists else None
    task_ranges(tasks)  # A typo is reported before the cluster is looked for.
    return tasks


tasks_flag = click.option(
    "--task",
    "tasks",
    metavar="LIST",
    multiple=True,
    callback=_chosen_tasks,
    help="Only these tasks, such as 3,10-20.",
)


async def check_pool(client: AsyncClient, pool: str | None) -> None:
    """A mistyped name must not pass for a pool in which nothing happens."""
    if pool is not None and pool not in (known := [view.name for view in await client.pools()]):
        others = f"choose from {', '.join(known)}" if known else "no node has joined"
        raise InputError(f"there is no pool {quoted(pool)}: {others}", "not_found")


def say_outage(trouble: str) -> None:
    say(f"{trouble} (waiting for it to return; running tasks go on)")


def with_client(flags: Mapping[str, Any], work: Callable[[AsyncClient], Awaitable[Result]]) -> Result:
    """`flags` has the values of `cluster_flags`."""
    cluster: dict[str, Any] = {name: flags.get(name) for name in _CLUSTER}

    async def session() -> Result:
        async with AsyncClient(**cluster, on_outage=say_outage, on_transfer=progress_bar.show) as client:
            with progress_bar:
                return await work(client)

    return asyncio.run(session())


def client_command(work: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Add `--json` and the cluster's flags to a command, and run it with a client as its first argument."""

    @functools.wraps(work)
    def command(**flags: Any) -> None:
        own = {name: value for name, value in flags.items() if name not in _CLUSTER}
        with_client(flags, lambda client: work(client, **own))

    return json_flag(cluster_flags(command))

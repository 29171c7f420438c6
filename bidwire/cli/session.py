"""What the commands that talk to a cluster share: their client, and the `--task` and `--pool` flags."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from bidwire.cli.display.output import say
from bidwire.cli.display.progress import progress_bar
from bidwire.client.arguments import task_ranges
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted

Result = TypeVar("Result")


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


def with_client(cluster: dict[str, str | None], work: Callable[[AsyncClient], Awaitable[Result]]) -> Result:
    """`cluster` holds the values of `cluster_flags`."""

    async def session() -> Result:
        async with AsyncClient(
            cluster["url"],
            credentials=cluster["credentials"],
            prefix=cluster["prefix"],
            on_outage=say_outage,
            on_transfer=progress_bar.show,
        ) as client:
            with progress_bar:
                return await work(client)

    return asyncio.run(session())

"""`bidwire scale`: changes how many tasks a service keeps running."""

import re

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.job import MAX_TASKS
from bidwire_shared.model.units import plural


class _TotalOnly(click.Command):
    """`+2` and `-1` mean a change to those who type them, and `int` would take `+2` for a total of two."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        signed = next((arg for arg in args if re.fullmatch("[+-][0-9]+", arg)), None)
        if signed and not ctx.resilient_parsing:
            ctx.fail(
                f"N is how many tasks to keep running in all, from 0, and not a change such as {signed}."
            )
        return super().parse_args(ctx, args)


@click.command(cls=_TotalOnly)
@click.argument("job")
@click.argument("count", metavar="N", type=click.IntRange(0, MAX_TASKS))
@client_command
async def scale(client: AsyncClient, job: str, count: int, as_json: bool) -> None:
    """Change how many tasks a service keeps running.

    The tasks that stay are not disturbed. It returns without waiting for the others to start or stop.

    \b
    Example:
      bidwire scale web 20
    """
    change = await client.scale(job, count)
    moved = f"{change.changed:,} to start or stop" if change.changed else "as before"
    print_result(as_json, change, f"{change.job.id}: keeps {plural(count, 'task')} running ({moved})")

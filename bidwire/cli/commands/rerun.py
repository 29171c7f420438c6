"""`bidwire rerun`: submits a past job again, with changes."""

from typing import Any

import click

from bidwire.cli.display.new_job import dry_run_flag, print_job_file, submit_and_print
from bidwire.cli.flags.job import JobCommand, rerun_flags, settings_from_flags, warn
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient


class _CommandAfterDashes(JobCommand):
    """Without the dashes, a second job's name would be taken for the first one's new command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes = len(args) - args.index("--") - 1 if "--" in args else 0
        rest = super().parse_args(ctx, args)
        if not ctx.resilient_parsing and len(ctx.params["command"]) > after_dashes:
            ctx.fail("It takes one job. Put -- before a new command.")
        return rest


@click.command(cls=_CommandAfterDashes)
@click.argument("job")
@tasks_flag
@rerun_flags
@dry_run_flag
@client_command
async def rerun(
    client: AsyncClient, job: str, tasks: str | None, dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Submit a past job again, with the same uploads and the changes that you name. Prints the new id.

    \b
    Examples:
      bidwire rerun train --gpu 2 --env LR=0.01
      bidwire rerun sweep --matrix lr=0.3,1
      bidwire rerun train -- python evaluate.py
    """
    spec = await client._spec_to_rerun(job, settings_from_flags(flags), tasks, warn, send=not dry_run)
    if dry_run:
        print_job_file(spec, as_json)
    else:
        await submit_and_print(client, spec, as_json)

"""`bidwire cancel`: stops jobs, or some of their tasks."""

import click

from bidwire.cli.display.output import print_json, print_lines, say
from bidwire.cli.session import client_command, tasks_flag
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural
from bidwire_shared.protocol.views import Change


@click.command()
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@tasks_flag
@click.option("--all", "everything", is_flag=True, help="Every unfinished job of yours.")
@click.option("--owner", metavar="NAME", help="Every unfinished job of this client. For admins.")
@click.option("--force", is_flag=True, help="Kill the running tasks now, with no grace.")
@client_command
async def cancel(
    client: AsyncClient,
    jobs: tuple[str, ...],
    tasks: str | None,
    everything: bool,
    owner: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Stop jobs, or some of their tasks.

    Running tasks get their stop signal, and SIGKILL after the job's kill_grace, or after five minutes at
    most if the job is not yours. `bidwire wait` waits for that.

    \b
    Examples:
      bidwire cancel sweep --task 50-99
      bidwire cancel --all
    """
    everything |= owner is not None
    if everything == bool(jobs) or (everything and tasks):
        raise click.UsageError("name the jobs to cancel, or else give --all or --owner NAME")
    if everything:
        changes = await client.cancel_all(owner=owner, force=force)
    else:
        changes = await client.cancel_many(jobs, tasks=tasks, force=force)
    if not changes:
        say(f"{owner or client.identity} has no job to cancel")
    if as_json:
        print_json(changes)
    else:
        print_lines(*map(_describe, changes))


def _describe(change: Change) -> str:
    job = change.job
    if change.changed:
        return f"{job.id}: cancelled {plural(change.changed, 'task')}"
    if job.counts["running"] and not job.counts["queued"]:
        return f"{job.id}: nothing to cancel (state: running). If it is slow to stop, add --force"
    return f"{job.id}: nothing to cancel (state: {job.state})"

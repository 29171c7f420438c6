"""`bidwire exec`: runs a command inside a running task."""

import asyncio
from typing import Any

import click

from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.interruption import until_signal
from bidwire.cli.session import with_client
from bidwire.cli.streaming import join, join_terminal, rank_flag, task_flag, warn_of_unread_input
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError


@click.command()
@click.argument("job")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND [ARG]...")
@task_flag
@rank_flag
@click.option("-i", "--stdin", "pass_stdin", is_flag=True, help="Pass this standard input on.")
@click.option("-t", "--tty", "give_tty", is_flag=True, help="Give it a terminal, and pass the keys on.")
@cluster_flags
def exec(
    job: str,
    command: tuple[str, ...],
    task: int | None,
    rank: int,
    pass_stdin: bool,
    give_tty: bool,
    **cluster: Any,
) -> None:
    """Run a command inside a running task, and exit with its code.

    It has the task's folder, variables, limits and confinement, or its container.

    \b
    Examples:
      bidwire exec train -- nvidia-smi
      bidwire exec sweep --task 3 -it -- bash
    """
    if not command:
        raise InputError(f"there is no command to run: give one after --, as in `exec {job} -it -- bash`")

    async def run(client: AsyncClient) -> int:
        opening = client.exec(job, command, task=task, rank=rank, stdin=pass_stdin, tty=give_tty)
        warning = None if pass_stdin or give_tty else asyncio.create_task(warn_of_unread_input())
        async with await opening as stream:
            await (join_terminal(stream) if give_tty else join(stream, pass_stdin))
        if warning:
            warning.cancel()
        return stream.exit_code or 0

    raise SystemExit(with_client(cluster, lambda client: until_signal(run(client))))

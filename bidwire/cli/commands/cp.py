"""`bidwire cp`: copies a file or a folder from a running task."""

import os
from pathlib import Path

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.flags.job import warn
from bidwire.cli.interruption import until_signal
from bidwire.cli.session import client_command
from bidwire.cli.streaming import rank_flag, task_flag
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted


@click.command()
@click.argument("source", metavar="JOB:PATH")
@click.argument("dest", metavar="DEST")
@task_flag
@rank_flag
@client_command
async def cp(client: AsyncClient, source: str, dest: str, task: int | None, rank: int, as_json: bool) -> None:
    """Copy a file or a folder from a running task, with the task's rights.

    A relative PATH starts at the task's folder. `bidwire get` fetches an ended task's outputs.

    \b
    Example:
      bidwire cp train:runs/loss.csv .
    """
    job, colon, path = source.partition(":")
    if not colon:
        raise InputError(
            f"{quoted(source)} is not JOB:PATH. To send a file to a task:"
            " `bidwire exec JOB -i -- sh -c 'cat > NAME' < FILE`"
        )
    if dest == "-":
        raise InputError(f"to print a file, use `bidwire exec {job} -- cat {path}`")
    if dest.endswith("/") and not os.path.isdir(dest):
        raise InputError(f"there is no folder {quoted(dest)} to copy into: make it first")
    place = await until_signal(client._copy(job, path, Path(dest), task, rank, warn))
    print_result(as_json, {"path": str(place)}, str(place))

"""`bidwire forward`: serves a running task's port on this machine's loopback."""

import asyncio
import re

import click

from bidwire.cli.display.output import print_json_line, print_lines, say
from bidwire.cli.interruption import until_signal
from bidwire.cli.session import client_command
from bidwire.cli.streaming import join, rank_flag, task_flag
from bidwire.client.async_client import AsyncClient
from bidwire.client.forwarding import LOOPBACK
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.streams import TASK_ENDED

_SHORT_WAIT_S = 1.0


@click.command()
@click.argument("job")
@click.argument("ports", metavar="[LOCAL:]REMOTE")
@click.option("--stdio", is_flag=True, help="Make one connection on stdin and stdout, as ssh's ProxyCommand.")
@task_flag
@rank_flag
@client_command
async def forward(
    client: AsyncClient, job: str, ports: str, stdio: bool, task: int | None, rank: int, as_json: bool
) -> None:
    """Serve a port of a running task on this machine's loopback, until Ctrl-C or the task's end.

    A LOCAL of 0 is any free port.

    \b
    Examples:
      bidwire forward notebook 8888:8888
      ssh -o ProxyCommand='bidwire forward dev 2222 --stdio' dev
    """
    if not (found := re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", ports)):
        raise InputError(
            f"{quoted(ports)} is not LOCAL:REMOTE: give two ports, such as 8888:8888."
            " It listens only on loopback, and reaches only the task's"
        )
    if stdio and (found[1] or as_json):
        raise InputError("--stdio takes only the task's port, and prints only what comes from there")
    local, remote = int(found[1] or found[2]), int(found[2])

    async def connect() -> None:
        async with await client.connect(job, remote, task=task, rank=rank) as stream:
            await join(stream)

    await until_signal(connect() if stdio else _serve(client, job, local, remote, task, rank, as_json))


async def _serve(
    client: AsyncClient, job: str, local: int, remote: int, task: int | None, rank: int, as_json: bool
) -> None:
    waits = f"waiting for the task to start: see `bidwire why {job}`"
    note = asyncio.get_running_loop().call_later(_SHORT_WAIT_S, say, waits)
    try:
        serving = await client.forward(job, remote, local, task=task, rank=rank, on_error=say)
    finally:
        note.cancel()
    route = serving.route
    if as_json:
        where = {"job": route.job, "task": route.task, "node": route.node}
        print_json_line({"host": LOOPBACK, "port": serving.port, "remote_port": remote, **where})
    else:
        print_lines(f"{LOOPBACK}:{serving.port} leads to port {remote} of job {route.job} on {route.node}")
    status = await serving.wait()
    ended = status.tasks[0]
    how = "was cancelled" if ended.state == "cancelled" else f"has {ended.state}"
    why = f": {ended.attempts[-1].error}" if ended.attempts and ended.attempts[-1].error else ""
    raise ClusterError(f"the task of job {route.job} {how}{why}", TASK_ENDED)

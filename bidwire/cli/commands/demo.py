"""`bidwire demo`: a short, live tour on a temporary cluster."""

import sys
from contextlib import aclosing
from functools import partial
from typing import Any

import anyio
import click

from bidwire.cli.busy_lab import busy_lab
from bidwire.cli.commands.web import serve_dashboard, serving_flags
from bidwire.cli.display.output import print_lines, print_table
from bidwire.cli.interruption import until_signal
from bidwire.client.async_client import AsyncClient, AsyncJob
from bidwire.local.temporary.cluster import temporary_cluster
from bidwire_shared.errors import ClusterError, InputError, bare_errors
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.model.units import format_milli, format_size
from bidwire_shared.protocol.bid_line import bid_line
from bidwire_shared.protocol.views import JobStatus

_NODES: list[dict[str, Any]] = [
    {"name": "cpu-eu", "cpu": "8", "memory": "32GiB", "gpus": "none", "labels": "zone=eu,disk=ssd"},
    {"name": "t4-eu", "cpu": "8", "memory": "64GiB", "gpus": "2xT4:16GiB", "labels": "zone=eu"},
    {"name": "a100-us", "cpu": "16", "memory": "128GiB", "gpus": "2xA100:80GiB", "labels": "zone=us"},
]
_PAUSE_S = 1.5
_STEP_LIMIT_S = 60.0


@click.command()
@click.option("--web", is_flag=True, help="Show a busy lab in the dashboard instead, until Ctrl-C.")
@serving_flags
def demo(web: bool, port: int | None, no_open: bool) -> None:
    """Start three nodes on a temporary cluster, run jobs on them, and show each auction as it happens.

    The nodes' GPUs are declared, so any machine will do. Nothing is left behind.

    \b
    Examples:
      bidwire demo
      bidwire demo --web
    """
    if not web and (port is not None or no_open):
        raise InputError("--port and --no-open are for the dashboard: add --web")
    with bare_errors():
        anyio.run(partial(until_signal, _show_lab(port, not no_open)) if web else _tour)


async def _show_lab(port: int | None, opens: bool) -> None:
    async with busy_lab() as (client, folder):
        await serve_dashboard(client, port, folder, opens)


async def _tour() -> None:
    nodes = [flags | {"engines": ["process"]} for flags in _NODES]
    async with temporary_cluster(nodes) as address, AsyncClient(address) as client:
        await _heading(f"Three nodes have joined over NATS at {address}. Their hardware is declared.")
        await _show_nodes(client)

        await _heading("The requester ranks the nodes and asks the best. They bid, and the winner runs it.")
        await _run(client, "hello", 'echo "hello from $BIDWIRE_NODE"')

        await _heading("A selector narrows who is asked, and favour_ lifts a node's rank.")
        await _run(client, "in-eu", 'echo "ran on $BIDWIRE_NODE"', select="zone=eu,favour_disk=ssd")

        await _heading("A failed task is tried again, on another node where there is one.")
        await _run(client, "flaky", 'echo "attempt $BIDWIRE_ATTEMPT"; test $BIDWIRE_ATTEMPT = 2', retries=1)

        await _heading("GPU bids are priced by the fragmentation that they add. First, a whole GPU.")
        await _run(client, "whole", 'echo "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"', gpu=1)

        await _heading("Now two halves. The second joins the first, and leaves whole GPUs whole.")
        halves = [await _run(client, f"half-{n}", "sleep 600", until_running=True, gpu=0.5) for n in (1, 2)]
        print_lines("")
        await _show_nodes(client)
        for job in halves:
            await job.cancel()

        await _heading("A job that cannot start says why.")
        job = await _submit(client, "too-big", "true", gpu=4)
        print_lines((await job.why()).summary)
        await job.cancel()

    print_lines("", "The cluster is gone. For one that lasts: bidwire up --detach; bidwire run -- echo hello")


async def _heading(text: str) -> None:
    """On a terminal, first give the reader a moment with what came before."""
    if sys.stdout.isatty():
        await anyio.sleep(_PAUSE_S)
    click.secho(f"\n{text}", bold=True)


async def _show_nodes(client: AsyncClient) -> None:
    rows = [
        (
            node.name,
            node.labels["zone"],
            f"{format_milli(node.free.cpu_milli)}/{format_milli(node.total.cpu_milli)}",
            format_size(node.total.memory_bytes),
            ", ".join(f"{gpu.model} {1 - gpu.free_milli / WHOLE_GPU:.0%} used" for gpu in node.gpus),
        )
        for node in await client.nodes()
    ]
    print_table(("NODE", "ZONE", "FREE CPU", "MEMORY", "GPUS"), rows)


async def _submit(client: AsyncClient, name: str, script: str, **fields: Any) -> AsyncJob:
    flags = "".join(f" --{key} {value}" for key, value in fields.items())
    print_lines(f"$ bidwire submit --name {name}{flags} --shell '{script}'")
    resources = {"gpu": fields.pop("gpu")} if "gpu" in fields else {}
    return await client.submit(script, name=name, resources=resources, **fields)


async def _run(
    client: AsyncClient, name: str, script: str, until_running: bool = False, **fields: Any
) -> AsyncJob:
    """Submit a job, and show its auctions and then what came of it."""
    job = await _submit(client, name, script, **fields)
    with anyio.move_on_after(_STEP_LIMIT_S):
        await _show_auctions(client, job, awards=1 + fields.get("retries", 0))
        status = await (job.status() if until_running else job.wait())
        async for output in job.logs():
            print_lines(*(f"  | {line}" for line in output.data.decode(errors="replace").splitlines()))
        _show_outcome(status)
        if status.state in ("running", "succeeded"):
            return job
    status = await job.status()
    raise ClusterError(f"the demo's job {name} is {status.state}: {status.reason}")


async def _show_auctions(client: AsyncClient, job: AsyncJob, awards: int) -> None:
    async with aclosing(client.bids(job=job, follow=True)) as events:
        async for event in events:
            print_lines(f"  {bid_line(event)}")
            awards -= event.event == "awarded"
            if not awards:
                return


def _show_outcome(status: JobStatus) -> None:
    attempts = (f"{attempt.state} on {attempt.node}" for attempt in status.tasks[0].attempts)
    print_lines(f"  {status.name}: {', then '.join(attempts)}")

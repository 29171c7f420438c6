"""`bidwire web`: serves the dashboard."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio
import click
import psutil

from bidwire.cli.display.output import json_flag, print_json_line, print_lines, say
from bidwire.cli.flags import combined
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.interruption import until_signal
from bidwire.client.dashboard_client import DashboardClient
from bidwire.home.folder import home, private_folder
from bidwire_shared.files.safe_paths import remove_tree

serving_flags = combined(
    click.option(
        "--port", metavar="N", type=click.IntRange(0, 65535), help="Default: 8642, or else any free one."
    ),
    click.option("--no-open", is_flag=True, help="Only print the address, and open no browser."),
)


@click.command()
@serving_flags
@json_flag
@cluster_flags
def web(port: int | None, no_open: bool, as_json: bool, **cluster: Any) -> None:
    """Serve the dashboard on this machine's loopback, until Ctrl-C.

    It has your credentials, so whoever has the printed address can see and do all that you can.

    \b
    Example:
      bidwire web
    """

    async def main() -> None:
        async with DashboardClient(**cluster) as client:
            await client.census()
            with _own_folder() as folder:
                await serve_dashboard(client, port, folder, not no_open, as_json)

    asyncio.run(until_signal(main()))


async def serve_dashboard(
    client: DashboardClient, port: int | None, folder: Path, opens: bool, as_json: bool = False
) -> None:
    """Until it is cancelled."""
    from bidwire.web.server import dashboard, open_in_browser

    async with dashboard(client, port, folder) as address:
        if as_json:
            print_json_line({"url": address, "token": address.partition("=")[2]})
        else:
            print_lines(address)
        say(f"the dashboard acts as {client.identity}, so keep this address to yourself. Ctrl-C ends it")
        if opens:
            await anyio.to_thread.run_sync(open_in_browser, address, folder, abandon_on_cancel=True)
        await anyio.sleep_forever()


@contextlib.contextmanager
def _own_folder() -> Iterator[Path]:
    """In the home, which colleagues' tasks cannot see. What a killed dashboard has left goes first."""
    parent = private_folder(home() / "web")
    machine = f"{os.uname().nodename}."
    for left in parent.iterdir():
        pid = left.name.removeprefix(machine).partition(".")[0]
        if left.name.startswith(machine) and pid.isdigit() and not psutil.pid_exists(int(pid)):
            remove_tree(left)
    with tempfile.TemporaryDirectory(prefix=f"{machine}{os.getpid()}.", dir=parent) as folder:
        yield Path(folder)

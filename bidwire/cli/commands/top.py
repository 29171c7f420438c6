"""`bidwire top`: a live view of the nodes, the queue and the bids."""

import asyncio
import contextlib
import os
import shutil
import sys
import time
from datetime import UTC, datetime
from typing import NoReturn

import click

from bidwire.cli.display.dashboard import ORDERS, Dashboard, Line, Snapshot, painted, waiting_first
from bidwire.cli.display.output import json_flag, print_json, write_bytes
from bidwire.cli.display.screen import Screen
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import check_pool, with_client
from bidwire.client.async_client import AsyncClient
from bidwire.terminal import can_colour, can_draw, drawn
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.text import printable

_JOBS = 1000
_REASONS = 12
_BIDS = 40
_REFRESH_S = 1.0
# On a large cluster a look is slow, and looks may take a fifth of the time at most.
_REST_PER_LOOK = 4
# A longer one met an outage.
_SLOWEST_LOOK_S = 2.0
_PLAIN_HEIGHT = 60
_KEYS = "q quit   s sort   up, down, page up, page down, home, end: scroll"


@click.command()
@click.option("--pool", metavar="POOL", help="Only this pool's nodes.")
@click.option(
    "--sort",
    "order",
    type=click.Choice(list(ORDERS), case_sensitive=False),
    help="The order of nodes. Default: by name if all fit, else the busiest first.",
)
@click.option("--once", is_flag=True, help="Print one frame and return, as it does without a terminal.")
@json_flag
@cluster_flags
def top(pool: str | None, order: str | None, once: bool, as_json: bool, **cluster: str | None) -> None:
    """Watch the nodes, the queue and the bids, live.

    Each GPU has a bar, or x if its node withholds it. Bars show what tasks were awarded, not what they use.

    \b
    Example:
      bidwire top --pool gpu
    """

    async def show(client: AsyncClient) -> int:
        await check_pool(client, pool)
        snapshot, dashboard = await _look(client, pool), Dashboard(order)
        if as_json:
            print_json(snapshot)
        elif once or not can_draw(sys.stdout):
            width = shutil.get_terminal_size().columns
            lines = _painted(dashboard.frame(snapshot, width, _PLAIN_HEIGHT), width)
            write_bytes(sys.stdout, drawn("".join(f"{line}\n" for line in lines), sys.stdout))
        else:
            return await _LiveView(client, pool, dashboard, snapshot).run()
        return 0

    sys.exit(with_client(cluster, show))


async def _look(client: AsyncClient, pool: str | None) -> Snapshot:
    nodes = [node for node in await client.nodes() if pool in (None, node.pool)]
    jobs = await client.jobs(limit=_JOBS + 1, states=("queued", "running"))
    reasons = {}
    for job in waiting_first(jobs[:_JOBS])[:_REASONS]:
        with contextlib.suppress(InputError):  # It has ended and been forgotten since.
            if job.state == "queued" and (reason := (await client.status(job.id, limit=0)).reason):
                reasons[job.id] = reason
    bids = [event async for event in client.bids(last=_BIDS)]
    return Snapshot(datetime.now(UTC), nodes, jobs[:_JOBS], len(jobs) > _JOBS, reasons, bids)


def _painted(lines: list[Line], width: int) -> list[str]:
    colour = can_colour(sys.stdout)
    return [painted(line, width, colour) for line in lines]


class _LiveView:
    def __init__(self, client: AsyncClient, pool: str | None, dashboard: Dashboard, first: Snapshot) -> None:
        self._client, self._pool, self._dashboard, self._snapshot = client, pool, dashboard, first
        self._screen = Screen()
        self._trouble = ""

    async def run(self) -> int:
        with self._screen as screen:
            looking = asyncio.create_task(self._keep_looking())
            looking.add_done_callback(lambda _: screen.events.put_nowait(""))
            try:
                while not looking.done():
                    event = await screen.events.get()
                    if isinstance(event, int):
                        return 128 + event
                    if event in ("q", "Q"):
                        return 0
                    self._obey(event)
                    if screen.events.empty():
                        self._draw()
                looking.result()
            finally:
                looking.cancel()

    async def _keep_looking(self) -> NoReturn:
        took = 0.0
        while True:
            await asyncio.sleep(max(_REFRESH_S, _REST_PER_LOOK * took))
            started = time.monotonic()
            try:
                self._snapshot, self._trouble = await _look(self._client, self._pool), ""
                took = min(time.monotonic() - started, _SLOWEST_LOOK_S)
            except ClusterError as error:
                if error.code not in ("unreachable", "no_answer"):
                    raise
                self._trouble = f"out of date: {error}"
            self._screen.events.put_nowait("")

    def _obey(self, key: str) -> None:
        board, everything = self._dashboard, len(self._snapshot.nodes)
        if key == "s":
            orders = list(ORDERS)
            board.order = orders[(orders.index(board.order or "busiest") + 1) % len(orders)]
            board.first = 0
        steps = {"down": 1, "j": 1, "page down": board.page, " ": board.page, "end": everything}
        steps |= {"up": -1, "k": -1, "page up": -board.page, "home": -everything}
        board.first = max(min(board.first + steps.get(key, 0), everything - board.page), 0)

    def _draw(self) -> None:
        size = os.get_terminal_size(sys.stdout.fileno())
        width, height = size.columns or 80, (size.lines or 24) - 1
        lines = self._dashboard.frame(self._snapshot, width, height)
        footer = (printable(self._trouble), "red") if self._trouble else (_KEYS, "bright_black")
        self._screen.draw(_painted([*lines, *[[]] * (height - len(lines)), [footer]], width))

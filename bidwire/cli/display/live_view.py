"""Draws the dashboard of `top`: once, or on the whole screen with keys until the user leaves."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

from rich.console import Group
from rich.live import Live
from rich.text import Text

from bidwire.cli.display.dashboard import Dashboard, lines_of
from bidwire.cli.display.output import write_bytes
from bidwire.cli.display.snapshot import ORDERS, Snapshot
from bidwire.cli.display.terminal import console_for
from bidwire_shared.errors import ClusterError
from bidwire_shared.text import printable

_REFRESH_S = 1.0
# On a large cluster a snapshot is slow, and they may take a fifth of the time at most.
_REST_PER_SNAPSHOT = 4
# A longer one met an outage.
_SLOWEST_SNAPSHOT_S = 2.0
_PLAIN_HEIGHT = 60
_KEYS = "q quit   s sort   up, down, page up, page down, home, end: scroll"
_KEY = re.compile(r"\x1b[\[O]([0-9;]*[A-Z~])|(.)", re.DOTALL)
_KEY_NAMES = {"A": "up", "B": "down", "5~": "page up", "6~": "page down"}
_KEY_NAMES |= {"H": "home", "1~": "home", "F": "end", "4~": "end"}
_CLOSING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


def print_frame(snapshot: Snapshot, order: str | None) -> None:
    console = console_for(sys.stdout)
    console.width = shutil.get_terminal_size().columns
    with console.capture() as drawn:
        console.print(Group(*Dashboard(order).frame(snapshot, console, _PLAIN_HEIGHT)))
    # Not written by rich, which gives a closed pipe another exit code.
    write_bytes(sys.stdout, re.sub(" +\n", "\n", drawn.get()).encode(console.encoding))


class LiveView:
    def __init__(self, first: Snapshot, order: str | None) -> None:
        self._snapshot, self._dashboard, self._trouble = first, Dashboard(order), ""
        self._live = Live(
            console=console_for(sys.stdout), screen=True, auto_refresh=False, redirect_stderr=False
        )
        self._loop = asyncio.get_running_loop()
        # Each key, "" when the screen needs drawing, and the number of a signal that ends or suspends it.
        self._events: asyncio.Queue[str | int] = asyncio.Queue()

    async def run(self, take_snapshot: Callable[[], Awaitable[Snapshot]]) -> int:
        for number in _CLOSING_SIGNALS:
            self._loop.add_signal_handler(number, self._events.put_nowait, number)
        self._loop.add_signal_handler(signal.SIGWINCH, self._events.put_nowait, "")
        refreshing = asyncio.create_task(self._refresh(take_snapshot))
        refreshing.add_done_callback(lambda _: self._events.put_nowait(""))
        try:
            while (code := await self._show(refreshing)) == 128 + signal.SIGTSTP:
                signal.raise_signal(signal.SIGSTOP)
            return code
        finally:
            refreshing.cancel()

    async def _show(self, refreshing: asyncio.Task[NoReturn]) -> int:
        with self._whole_terminal():
            while True:
                if refreshing.done():
                    refreshing.result()
                if self._events.empty():
                    self._draw()
                event = await self._events.get()
                if isinstance(event, int):
                    return 128 + event
                if event in ("q", "Q"):
                    return 0
                self._handle_key(event)

    @contextlib.contextmanager
    def _whole_terminal(self) -> Iterator[None]:
        if modes := os.isatty(0) and termios.tcgetattr(0):
            tty.setcbreak(0)
            self._loop.add_reader(0, self._read_keys)
        self._live.start()
        try:
            yield
        finally:
            with contextlib.suppress(OSError, termios.error):  # After a hang-up there is no terminal.
                if modes:
                    self._loop.remove_reader(0)
                    termios.tcsetattr(0, termios.TCSADRAIN, modes)
                self._live.stop()

    def _read_keys(self) -> None:
        try:
            typed = os.read(0, 1024)
        except OSError:
            typed = b""
        if not typed:
            self._loop.remove_reader(0)
            self._events.put_nowait(signal.SIGHUP)
        for sequence, letter in _KEY.findall(typed.decode(errors="ignore")):
            self._events.put_nowait(letter or _KEY_NAMES.get(sequence, ""))

    async def _refresh(self, take_snapshot: Callable[[], Awaitable[Snapshot]]) -> NoReturn:
        took = 0.0
        while True:
            await asyncio.sleep(max(_REFRESH_S, _REST_PER_SNAPSHOT * took))
            started = time.monotonic()
            try:
                self._snapshot, self._trouble = await take_snapshot(), ""
                took = min(time.monotonic() - started, _SLOWEST_SNAPSHOT_S)
            except ClusterError as error:
                if error.code not in ("unreachable", "no_answer"):
                    raise
                self._trouble = f"out of date: {error}"
            self._events.put_nowait("")

    def _handle_key(self, key: str) -> None:
        board, everything = self._dashboard, len(self._snapshot.nodes)
        if key == "s":
            orders = list(ORDERS)
            board.order = orders[(orders.index(board.order or "busiest") + 1) % len(orders)]
            board.first = 0
        steps = {"down": 1, "j": 1, "page down": board.page, " ": board.page, "end": everything}
        steps |= {"up": -1, "k": -1, "page up": -board.page, "home": -everything}
        board.first = max(min(board.first + steps.get(key, 0), everything - board.page), 0)

    def _draw(self) -> None:
        console, size = self._live.console, os.get_terminal_size(sys.stdout.fileno())
        console.size = size.columns or 80, size.lines or 24
        height = console.height - 1
        lines = self._dashboard.frame(self._snapshot, console, height)
        footer = Text(printable(self._trouble), "red") if self._trouble else Text(_KEYS, "bright_black")
        self._live.update(
            Group(*lines, *[""] * (height - len(lines)), *lines_of(footer, console)), refresh=True
        )

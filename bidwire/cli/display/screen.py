"""Borrows the whole terminal, and gives it back as it was."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import termios
import tty
from typing import Any, Self

from bidwire.cli.display.output import write_bytes
from bidwire.terminal import drawn

# The alternate screen, no cursor and no wrapping; and back.
_ENTER = b"\x1b[?1049h\x1b[?25l\x1b[?7l"
_LEAVE = b"\x1b[?7h\x1b[?25h\x1b[?1049l"
_KEY = re.compile(r"\x1b[\[O]([0-9;]*[A-Z~])|(.)", re.DOTALL)
_KEY_NAMES = {"A": "up", "B": "down", "5~": "page up", "6~": "page down"}
_KEY_NAMES |= {"H": "home", "1~": "home", "F": "end", "4~": "end"}
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Screen:
    """`events` gets each key, "" when the screen needs drawing, and the number of a signal that ends it."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[str | int] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._modes: list[Any] | None = None

    def __enter__(self) -> Self:
        for number in _ENDING_SIGNALS:
            self._loop.add_signal_handler(number, self.events.put_nowait, number)
        self._loop.add_signal_handler(signal.SIGWINCH, self.events.put_nowait, "")
        self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_signal_handler(signal.SIGTSTP)
        self._give_back()

    def draw(self, lines: list[str]) -> None:
        """Each line is written over the old one, since clearing the screen first would flicker."""
        rows = "".join(f"\x1b[{row};1H\x1b[K{line}" for row, line in enumerate(lines, 1))
        write_bytes(sys.stdout, drawn(rows, sys.stdout))

    def _take(self) -> None:
        if os.isatty(0):
            self._modes = termios.tcgetattr(0)
            tty.setcbreak(0)
            self._loop.add_reader(0, self._read_keys)
        write_bytes(sys.stdout, _ENTER)
        self.events.put_nowait("")

    def _give_back(self) -> None:
        with contextlib.suppress(OSError, termios.error):  # After a hang-up there is no terminal.
            if self._modes:
                self._loop.remove_reader(0)
                termios.tcsetattr(0, termios.TCSADRAIN, self._modes)
            write_bytes(sys.stdout, _LEAVE)

    def _suspend(self) -> None:
        self._give_back()
        signal.raise_signal(signal.SIGSTOP)
        self._take()

    def _read_keys(self) -> None:
        try:
            typed = os.read(0, 1024)
        except OSError:
            typed = b""
        if not typed:
            self._loop.remove_reader(0)
            self.events.put_nowait(signal.SIGHUP)
        for sequence, letter in _KEY.findall(typed.decode(errors="ignore")):
            self.events.put_nowait(letter or _KEY_NAMES.get(sequence, ""))

"""The progress bar: the terminal's last line, on stderr, below all other output.

rich's `Live` would hold the line only above text that it renders, and tasks' bytes must pass as they are.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from bidwire.cli.display.terminal import can_draw, console_for

_ERASE_LINE = b"\r\x1b[K"
_REDRAW_S = 0.05
_BAR_WIDTH = 20


class _ProgressBar(contextlib.AbstractContextManager["_ProgressBar"]):
    """A `with` block removes it at its end. Whatever else goes to the terminal is written inside `hidden`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._line = b""
        self._shown_at = 0.0
        self._on_screen = self._below_open_line = False

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._line, self._shown_at = b"", 0.0
            self._erase()

    def show(self, done: int, total: int, text: str) -> None:
        if (done >= total or time.monotonic() - self._shown_at >= _REDRAW_S) and can_draw(sys.stderr):
            with self._lock, contextlib.suppress(OSError):
                self._line, self._shown_at = _rendered(done, total, text), time.monotonic()
                self._draw()

    @contextlib.contextmanager
    def hidden(self, ends_line: bool) -> Iterator[None]:
        """After a write that leaves its line unfinished, the bar stays away until that line ends."""
        with self._lock:
            self._erase()
            yield
            self._below_open_line = not ends_line
            self._draw()

    def _draw(self) -> None:
        if self._line and not self._below_open_line and _in_foreground():
            self._write(self._line)

    def _erase(self) -> None:
        if self._on_screen:
            self._write(b"")

    def _write(self, line: bytes) -> None:
        self._on_screen = bool(line)
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), _ERASE_LINE + line)


def _rendered(done: int, total: int, text: str) -> bytes:
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table

    line = Table.grid(Column(width=_BAR_WIDTH), Column(no_wrap=True, overflow="crop"), padding=(0, 1))
    line.add_row(ProgressBar(total, done, complete_style="cyan", finished_style="cyan"), text)
    with (console := console_for(sys.stderr)).capture() as drawn:
        # A line that reached the last column could wrap, and then could not be erased.
        console.print(line, width=(os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1)
    return drawn.get().rstrip().encode()


def _in_foreground() -> bool:
    """A command put in the background with `&` must not draw over the shell's prompt."""
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # It is not this process's controlling terminal.
        return True


progress_bar = _ProgressBar()

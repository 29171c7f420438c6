"""Lends this terminal to a task, and puts it back as it was however that ends."""

import contextlib
import os
import re
import termios
import tty
from collections.abc import Iterator

_MODE = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])")
_LONGEST_MODE = 48
# Arrow keys, the second screen, the mouse, focus and pasting are off at first, and the cursor is on.
_USUAL = dict.fromkeys(b"1 47 1047 1049 1000 1002 1003 1004 1006 1015 2004".split(), b"l") | {b"25": b"h"}


class Modes:
    """Follows what a task's output switches on, since a program that is cut off cannot switch it off."""

    def __init__(self) -> None:
        self._changed: dict[bytes, bytes] = {}
        self._last = b""

    def note(self, output: bytes) -> None:
        text = self._last + output
        for numbers, state in _MODE.findall(text):
            self._changed |= dict.fromkeys(numbers.split(b";"), state)
        self._last = text[-_LONGEST_MODE:]

    def undoing(self) -> bytes:
        """What to print for that, and to end an unfinished line."""
        odd = [mode for mode, state in self._changed.items() if _USUAL.get(mode, state) != state]
        undo = b"".join(b"\x1b[?%s%s" % (mode, _USUAL[mode]) for mode in odd)
        is_open = self._last and not self._last.rstrip(b"\r").endswith(b"\n")
        # The second also ends the keypad's mode, and the third the reports of modified keys.
        return (undo and undo + b"\x1b[m\x1b>\x1b[>4m") + (b"\r\n" if is_open else b"")


@contextlib.contextmanager
def raw_terminal() -> Iterator[Modes]:
    """Each key then goes to the task as it is, Ctrl-C too. It does nothing where there is no terminal."""
    modes, before = Modes(), termios.tcgetattr(0) if os.isatty(0) else None
    try:
        if before:
            tty.setraw(0, termios.TCSANOW)
        yield modes
    finally:
        # The terminal may have hung up.
        with contextlib.suppress(OSError, termios.error):
            if before:
                termios.tcsetattr(0, termios.TCSANOW, before)
            if os.isatty(1):
                os.write(1, modes.undoing())

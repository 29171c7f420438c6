"""The standard streams of a process that is about to start: pipes, or a terminal."""

import contextlib
import os
import termios
from collections.abc import Callable
from typing import NamedTuple

from bidwire_shared.model.job import Terminal

# Python's termios lacks it. With it, erasing takes a whole character, and not its last byte.
_IUTF8 = 0x4000


class Stdio(NamedTuple):
    """Three descriptors. Without a `stdin`, a process has the keeper's, which is /dev/null."""

    stdout: int
    stderr: int
    stdin: int | None = None

    @property
    def fds(self) -> list[int]:
        return [fd for fd in self if fd is not None]


def open_stdio(
    fds: list[int], has_input: bool, terminal: Terminal | None, open_terminal: Callable[[], tuple[int, int]]
) -> tuple[Stdio, Stdio]:
    """Our ends, which do not block, and the process's. Each is also added to `fds`, to be closed."""

    def pair(make: Callable[[], tuple[int, int]] = os.pipe) -> tuple[int, int]:
        fds.extend(made := make())
        return made

    def copy(fd: int) -> int:
        fds.append(os.dup(fd))
        return fds[-1]

    # On a terminal nothing comes on the second pipe, and so its readers need no special case.
    (out, their_out), (error, their_error) = pair(open_terminal if terminal else os.pipe), pair()
    if terminal:
        resize(out, terminal)
        modes = termios.tcgetattr(their_out)
        modes[0] |= _IUTF8
        termios.tcsetattr(their_out, termios.TCSANOW, modes)
        ours, theirs = Stdio(out, error, copy(out)), Stdio(their_out, their_out, their_out)
    else:
        their_input, our_input = pair() if has_input else (None, None)
        ours, theirs = Stdio(out, error, our_input), Stdio(their_out, their_error, their_input)
    for fd in ours.fds:
        os.set_blocking(fd, False)
    return ours, theirs


def resize(fd: int, terminal: Terminal) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(fd, (terminal.rows, terminal.columns))

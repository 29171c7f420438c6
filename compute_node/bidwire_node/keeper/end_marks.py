"""Empty files by which the keeper tells whoever saves a task's checkpoint how that task is ending.

A dead writer's files stand as still as finished ones, and its exit is reported only once the whole tree is
gone, which may take all of the grace. So a mark is made at the first sign of the end, before any signal.
"""

import contextlib
import os
from collections.abc import Iterable
from signal import SIGINT, SIGTERM
from typing import Literal

# `asked`: it is about to get its stop signal. `ended`: it has exited, or is being killed. `handled`: a
# program of it has a handler for the stop signal. `obeyed`: it then ended as one does that has saved.
# The agent adds three: a stop is `wanted`, the folder is `ready` for it, and a save across nodes is `due`.
Mark = Literal["asked", "ended", "handled", "obeyed", "wanted", "ready", "due"]
# Gives the folder to the program that stops a container.
VARIABLE = "BIDWIRE_END_MARKS"
_EXIT_STATUS_FIELD = 49


def mark(folder: str, what: Mark) -> None:
    """A mark keeps the time at which it was first made."""
    if folder:
        with contextlib.suppress(OSError):
            os.close(os.open(f"{folder}/{what}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def marked_at(folder: str, what: Mark) -> float | None:
    try:
        return os.stat(f"{folder}/{what}").st_mtime
    except OSError:
        return None


def is_orderly(returncode: int, stop_signal: int, handled: bool) -> bool:
    """Whether a stopped task's end says that it finished what it was writing. A signal's number is negative.

    A script above the trainer is ended with SIGTERM. Python dies of SIGINT where it does not catch that.
    """
    by_convention = 128 + stop_signal, -stop_signal, 128 + SIGTERM, -SIGTERM
    return returncode == 0 or (handled and returncode in by_convention and returncode != -SIGINT)


def unreaped_codes(pids: Iterable[int]) -> dict[int, int]:
    """The return codes of those that have exited below a paused script, which would hide them."""
    codes = {}
    for pid in pids:
        with contextlib.suppress(OSError, IndexError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if fields[0] == b"Z":
                codes[pid] = os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS_FIELD]))
    return codes

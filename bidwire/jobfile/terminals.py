"""The caller's terminal, and the job that is a shell."""

import contextlib
import os
import re

from bidwire.jobfile.fields import Settings
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_TERMINAL_SIDE, TERM_PATTERN, Terminal

# It is no login shell, which would reset the task's PATH.
_SHELL = '[ "${SHELL:-/bin/sh}" != /bin/sh ] || SHELL=$(command -v bash || echo /bin/sh); exec "$SHELL"'
_IDLE_S = 3600.0


def as_shell(settings: Settings) -> Settings:
    """The job of `bidwire shell`, with these settings over its own."""
    if settings.get("tty") is False:
        raise InputError("a shell has a terminal: for one without, use `bidwire run -i -- sh`")
    own: Settings = {"name": "shell", "command": _SHELL, "tty": True, "idle_timeout_s": _IDLE_S}
    return own | ({"only_rank_0": True} if settings.get("nodes", 1) > 1 else {}) | settings


def callers_terminal() -> Terminal:
    """With the usual values for what it lacks."""
    usual, term = Terminal(), os.environ.get("TERM", "")
    term = term if re.match(TERM_PATTERN, term) else usual.term
    for fd in range(3):
        with contextlib.suppress(OSError):
            if all(size := os.get_terminal_size(fd)):
                return Terminal(
                    min(size.columns, MAX_TERMINAL_SIDE), min(size.lines, MAX_TERMINAL_SIDE), term
                )
    return Terminal(term=term)

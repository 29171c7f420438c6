"""What a terminal can show. rich is slow to import, so only a command that draws loads it."""

import os
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console


def can_draw(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def can_colour(stream: TextIO) -> bool:
    return can_draw(stream) and not os.environ.get("NO_COLOR")


def console_for(stream: TextIO) -> "Console":
    """It prints users' text as it is, and no variable such as FORCE_COLOR makes it draw into a pipe."""
    from rich.console import Console

    return Console(
        file=stream,
        force_terminal=can_draw(stream),
        force_interactive=can_draw(stream),
        color_system="standard" if can_colour(stream) else None,
        markup=False,
        emoji=False,
        highlight=False,
    )


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)

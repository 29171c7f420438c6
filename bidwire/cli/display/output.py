"""What commands print: lines, tables and JSON. Users' text cannot steer the terminal through these."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TextIO

import click
import msgspec

from bidwire.cli.display.progress import progress_bar
from bidwire.cli.display.terminal import can_colour, width_of
from bidwire_shared.model.units import format_duration
from bidwire_shared.text import printable

if TYPE_CHECKING:
    from bidwire_shared.protocol.node_views import NodeView

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# JSON must escape only the first 32 controls. A terminal acts on these too.
_RAW_IN_JSON = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")

STATE_COLOURS = {
    "queued": "yellow",
    "running": "cyan",
    "succeeded": "green",
    "failed": "red",
    "lost": "red",
    "preempted": "yellow",
    "ready": "green",
    "suspended": "red",
    "draining": "yellow",
    "silent": "yellow",
}


def write_bytes(stream: TextIO, data: bytes) -> None:
    with progress_bar.hidden(data.endswith(b"\n")) if stream.isatty() else contextlib.nullcontext():
        # An unbuffered stream (PYTHONUNBUFFERED) may take only a part.
        rest = memoryview(data)
        while rest:
            rest = rest[stream.buffer.write(rest) :]
        stream.buffer.flush()


def discard_stdout() -> None:
    """After a write has failed: Python flushes stdout once more as it exits, and would complain there."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_lines(*lines: str) -> None:
    _write(sys.stdout, map(printable, lines))


def say(first: str, *more: str) -> None:
    """Tell the user something on stderr, apart from the data on stdout. Nobody need be listening."""
    with contextlib.suppress(OSError):
        _write(sys.stderr, map(printable, (f"bidwire: {first}", *more)))


def print_json(document: object) -> None:
    """One line, or indented on a terminal."""
    data = msgspec.json.encode(document)
    _write_json(msgspec.json.format(data) if sys.stdout.isatty() else data)


def print_result(as_json: bool, document: object, *lines: str) -> None:
    if as_json:
        print_json(document)
    else:
        print_lines(*lines)


def print_json_line(item: object) -> None:
    _write_json(msgspec.json.encode(item))


def _write_json(data: bytes) -> None:
    text = _RAW_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode())
    write_bytes(sys.stdout, f"{text}\n".encode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, never wrapped or cut, so that grep works. A STATE column is coloured on a terminal.

    rich's `Table` is many times slower, and a sweep has 100,000 rows.
    """
    table = [list(header), *([printable(_cell(value)) for value in row] for row in rows)]
    widths = [max(map(width_of, column)) for column in zip(*table, strict=True)]
    coloured = can_colour(sys.stdout)

    def padded(title: str, text: str, width: int) -> str:
        colour = STATE_COLOURS.get(text) if coloured and title == "STATE" else None
        return (click.style(text, fg=colour) if colour else text) + " " * (width - width_of(text))

    _write(sys.stdout, ("  ".join(map(padded, header, row, widths)).rstrip() for row in table))


def print_fields(fields: Mapping[str, object]) -> None:
    """A name and its value on each line. Empty values are left out."""
    width = max(map(len, fields))
    print_lines(*(f"{name:{width}}  {_cell(value)}" for name, value in fields.items() if value))


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def shown_state(node: "NodeView") -> str:
    """A node that is not connected takes no tasks, although it is not yet lost."""
    if not node.connected and node.state != "lost":
        return "silent"
    return "suspended" if node.suspended and node.state == "ready" else node.state


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def time_between(start: datetime | None, end: datetime | None = None) -> str:
    """In whole seconds. None is now, and clocks that differ never make it negative."""
    now = datetime.now(UTC)
    return format_duration(max(round(((end or now) - (start or now)).total_seconds()), 0))


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return local_time(value)
    return "-" if value is None or value == "" else str(value)


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    write_bytes(stream, "".join(f"{line}\n" for line in lines).encode(stream.encoding, "backslashreplace"))

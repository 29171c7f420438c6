"""Passes tasks' output on to this process's stdout and stderr."""

import sys

from msgspec.structs import replace

from bidwire.cli.output import say, write_bytes
from bidwire.client.log_reader import LogPiece, describe_gap
from shared.errors import ClusterError
from shared.job import JobSpec
from shared.units import plural

_MAX_LINE_BYTES = 1 << 20
_MAX_HELD_BYTES = 32 << 20
_GAPS_SAID = 10


def has_several_tasks(spec: JobSpec) -> bool:
    """A service may be scaled up, and an ops job or a daemon has a task for each node."""
    return spec.count > 1 or spec.type != "batch"


class WholeLines:
    """Holds back each stream's unfinished line, as far as a bound on memory allows."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, int, str], LogPiece] = {}
        self._held_bytes = 0

    def add(self, output: LogPiece) -> list[LogPiece]:
        key = (output.index, output.attempt, output.stream)
        data = output.data
        if held := self._held.pop(key, None):
            self._held_bytes -= len(held.data)
            data = held.data + data
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > _MAX_LINE_BYTES:
            cut = len(data)
        if cut < len(data):
            self._held[key] = replace(output, data=data[cut:])
            self._held_bytes += len(data) - cut
        ready = [replace(output, data=data[:cut])] if cut else []
        return ready + self.rest() if self._held_bytes > _MAX_HELD_BYTES else ready

    def rest(self) -> list[LogPiece]:
        held, self._held, self._held_bytes = self._held, {}, 0
        return list(held.values())


class TaskPrinter:
    """One task's bytes pass as they are. Those of `several` pass by the line, labelled on a terminal."""

    def __init__(self, several: bool) -> None:
        self._lines = WholeLines() if several else None
        # For each stream, the attempt whose line stands unfinished on it.
        self._unfinished: dict[str, tuple[int, int] | None] = {}

    def print(self, output: LogPiece) -> None:
        if self._lines is None:
            write_bytes(getattr(sys, output.stream), output.data)
        else:
            for lines in self._lines.add(output):
                self._print_lines(lines)

    def finish(self) -> None:
        for lines in self._lines.rest() if self._lines else ():
            self._print_lines(lines)

    def _print_lines(self, output: LogPiece) -> None:
        stream, writer = getattr(sys, output.stream), (output.index, output.attempt)
        unfinished = self._unfinished.get(output.stream)
        label = b"[%d] " % output.index if stream.isatty() else b""
        start = b"" if unfinished == writer else b"\n" + label if unfinished else label
        body, last = output.data[:-1], output.data[-1:]
        write_bytes(stream, start + body.replace(b"\n", b"\n" + label) + last)
        self._unfinished[output.stream] = None if last == b"\n" else writer


class Gaps:
    """Says where output is gone, and fails the command at its end, so that no script takes it for whole."""

    def __init__(self) -> None:
        self._count = self._bytes = 0

    def note(self, output: LogPiece) -> None:
        if output.gone:
            self._count, self._bytes = self._count + 1, self._bytes + output.missed
            if self._count <= _GAPS_SAID:
                say(describe_gap(output))

    def check(self) -> None:
        if self._count:
            amount = f": {self._bytes:,} bytes are gone, in {plural(self._count, 'place')}"
            raise ClusterError(f"the output is incomplete{amount if self._bytes else ''}", "expired")

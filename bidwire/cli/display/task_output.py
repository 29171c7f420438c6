"""Passes tasks' output on to this process's stdout and stderr."""

import asyncio
import contextlib
import os
import re
import stat
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator

import click
from msgspec.structs import replace

from bidwire.cli.display.output import say, write_bytes
from bidwire.client.log_reader import LogPiece, describe_gap
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import plural
from bidwire_shared.protocol.views import JobStatus

_MAX_LINE_BYTES = 1 << 20
_MAX_HELD_BYTES = 32 << 20
_GAPS_SAID = 10
_LINE_START = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\r\n])", re.DOTALL)
_HOLD_S = 0.5
_TASKS_ASKED = 1000

# A task's index, an attempt's number, the stream's name and the rank.
_Writer = tuple[int, int, str, int]

tag_lines_flag = click.option(
    "--tag-lines", is_flag=True, help="Start each line with [TASK] or [rank R], in a pipe or a file too."
)


def goes_to_one_place() -> bool:
    """Whether this process's stdout and stderr are one terminal, pipe or file."""
    out, error = os.fstat(1), os.fstat(2)
    # What goes to /dev/null is read later with `logs`, if at all.
    return os.path.samestat(out, error) and (os.isatty(1) or not stat.S_ISCHR(out.st_mode))


def has_several_tasks(spec: JobSpec) -> bool:
    """A service may be scaled up, and an ops job or a daemon has a task for each node."""
    return spec.count > 1 or spec.type != "batch"


def has_several_ranks(spec: JobSpec) -> bool:
    """That print. With `only_rank_0`, all output comes through the command."""
    return spec.nodes > 1 and not spec.is_only_rank_0


def _writer_of(output: LogPiece) -> _Writer:
    return output.index, output.attempt, output.stream, output.rank


class WholeLines:
    """Holds back each stream's unfinished line, as far as a bound on memory allows.

    With `bars`, a line that has a carriage return is a progress bar, and is not held.
    """

    def __init__(self, bars: bool = False) -> None:
        self.held: dict[_Writer, LogPiece] = {}
        # How far each stream has been read.
        self.sizes: dict[_Writer, int] = {}
        self._bars = bars
        self._held_bytes = 0

    def add(self, output: LogPiece) -> list[LogPiece]:
        key = _writer_of(output)
        self.sizes[key] = self.sizes.get(key, 0) + output.missed + len(output.data)
        data = self.take(key).data + output.data if key in self.held else output.data
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > _MAX_LINE_BYTES or (self._bars and data.find(b"\r", cut) >= 0):
            cut = len(data)
        if cut < len(data):
            self.held[key] = replace(output, data=data[cut:])
            self._held_bytes += len(data) - cut
        ready = [replace(output, data=data[:cut])] if cut else []
        return ready + self.rest() if self._held_bytes > _MAX_HELD_BYTES else ready

    def take(self, writer: _Writer) -> LogPiece:
        self._held_bytes -= len(self.held[writer].data)
        return self.held.pop(writer)

    def rest(self) -> list[LogPiece]:
        return [self.take(writer) for writer in list(self.held)]


class TaskPrinter:
    """One task's bytes pass as they are. Those of `several` pass by the line, labelled on a terminal.

    With `label`, every line is labelled, wherever it goes. Several `ranks` are told apart in the same way.
    """

    def __init__(self, several: bool, label: bool = False, ranks: bool = False) -> None:
        self._label = label
        self._form = "[{0} rank {1}] " if several and ranks else "[rank {1}] " if ranks else "[{0}] "
        several |= ranks
        self._lines = WholeLines(bars=True) if several or label else None
        self._one_place = (several or label) and goes_to_one_place()
        # For each place, whose line stands unfinished there.
        self._unfinished: dict[str, _Writer | None] = {}
        # Those whose line was ended for them, to let another print.
        self._interrupted: set[_Writer] = set()
        self._after_return = False
        self._lock = threading.Lock()

    def print(self, output: LogPiece) -> None:
        if self._lines is None:
            write_bytes(getattr(sys, output.stream), output.data)
            return
        with self._lock:
            for lines in self._lines.add(output):
                self._print_lines(lines)

    def finish(self) -> None:
        with self._lock:
            for lines in self._lines.rest() if self._lines else ():
                self._print_lines(lines)

    @contextlib.contextmanager
    def live(self, status_of: Callable[[list[int]], Awaitable[JobStatus]]) -> Iterator[None]:
        """Meanwhile, unfinished lines are printed: soon on a terminal, and else once their attempt has ended.

        A file's lines must stay whole, however long a program's buffer holds half of one.
        """
        releasing = asyncio.create_task(self._release_lines(status_of))
        try:
            yield
        finally:
            releasing.cancel()

    async def _release_lines(self, status_of: Callable[[list[int]], Awaitable[JobStatus]]) -> None:
        while lines := self._lines:
            before = lines.held.copy()
            await asyncio.sleep(_HOLD_S)
            still = [writer for writer, piece in before.items() if lines.held.get(writer) is piece]
            due = [writer for writer in still if getattr(sys, writer[2]).isatty()]
            # Whoever reads and prints the output meets the same trouble, and reports it.
            with contextlib.suppress(ClusterError, InputError, OSError):
                if indices := sorted({writer[0] for writer in set(still).difference(due)})[:_TASKS_ASKED]:
                    ended = _ended_streams(await status_of(indices))
                    due += (writer for writer in still if ended.get(writer) == lines.sizes[writer])
                if due:
                    await asyncio.to_thread(self._release, lines, due)

    def _release(self, lines: WholeLines, writers: list[_Writer]) -> None:
        with self._lock:
            for writer in writers:
                if writer in lines.held:
                    self._print_lines(lines.take(writer))

    def _print_lines(self, output: LogPiece) -> None:
        stream, writer = getattr(sys, output.stream), _writer_of(output)
        place, data = "" if self._one_place else output.stream, output.data
        if writer in self._interrupted:
            self._interrupted.remove(writer)
            if not (data := data.removeprefix(b"\n")):
                return
        unfinished = self._unfinished.get(place)
        is_labelled = self._label or stream.isatty()
        label = self._form.format(output.index, output.rank).encode() if is_labelled else b""
        start = label
        if unfinished == writer:
            start = label if self._after_return and data[:1] not in b"\r\n" else b""
        elif unfinished:
            start = b"\n" + label
            self._interrupted.add(unfinished)
        write_bytes(stream, start + (_LINE_START.sub(label, data) if label else data))
        self._unfinished[place] = None if data.endswith(b"\n") else writer
        self._after_return = data.endswith(b"\r")


def _ended_streams(status: JobStatus) -> dict[_Writer, int]:
    """Each with its size."""
    return {
        (task.index, attempt.number, stream, rank): size
        for task in status.tasks
        for attempt in task.attempts
        if attempt.ended_at
        for rank, part in enumerate(attempt.parts)
        for stream, size in (("stdout", part.stdout_bytes), ("stderr", part.stderr_bytes))
    }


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

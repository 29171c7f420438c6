"""Follows the JSON lines that a task appends to its $BIDWIRE_METRICS."""

import contextlib
import json
import math
import os
import stat
from collections.abc import Iterator

from msgspec import Struct

from bidwire_node.logs.cursor import punch_hole
from bidwire_shared.model.usage import MAX_METRIC_NAME, MAX_METRICS, MAX_POINTS, Metrics, Point

MAX_LINE_BYTES = 64 * 1024
# Of more than this since the last look, only the start and the end are read.
MAX_READ_BYTES = 4 * 2**20
_RECOGNISED_BYTES = 256
_FREEING_STEP_BYTES = 8 * 2**20
_MAX_EXACT = 2**53


class _Curve(Struct):
    """`points` has every `stride`th value."""

    last: Point
    points: list[Point] = []
    seen: int = 0
    stride: int = 1


class MetricsFile(Struct):
    """It is stored with the attempt's tally. `tail` is what came just before `offset`."""

    offset: int = 0
    tail: bytes = b""
    freed: int = 0
    # Whether `offset` is within a line that is being passed over.
    in_long_line: bool = False
    curves: dict[str, _Curve] = {}
    skipped_lines: int = 0

    def last_values(self) -> Metrics | None:
        values = {name: curve.last.value for name, curve in self.curves.items()}
        return Metrics(values, self.skipped_lines) if values or self.skipped_lines else None

    def series(self) -> dict[str, list[Point]]:
        """Each ends with its last value."""
        return {
            name: [*curve.points, curve.last] if (curve.seen - 1) % curve.stride else list(curve.points)
            for name, curve in self.curves.items()
        }

    def read(self, path: str, at: float, final: bool = False) -> None:
        """Takes the new lines, and if `final` an unfinished one too. Blocks."""
        with contextlib.suppress(OSError), _opened(path, os.O_RDONLY) as file:
            size = os.fstat(file).st_size
            if os.pread(file, len(self.tail), self.offset - len(self.tail)) != self.tail:
                # The task has written the file anew.
                self.offset, self.freed, self.in_long_line = 0, 0, False
            if size - self.offset > MAX_READ_BYTES:
                self._take(os.pread(file, MAX_READ_BYTES // 2, self.offset), at, False)
                self.offset, self.in_long_line = size - MAX_READ_BYTES // 2, True
                self.skipped_lines += 1
            self._take(os.pread(file, max(size - self.offset, 0), self.offset), at, final)
            start = max(self.offset - _RECOGNISED_BYTES, 0)
            self.tail = os.pread(file, self.offset - start, start)

    @property
    def can_free(self) -> bool:
        return self.offset - self.freed >= _FREEING_STEP_BYTES

    def free(self, path: str) -> None:
        """Give the disk back what has been read. Store this first, or the next agent would read the hole."""
        with contextlib.suppress(OSError), _opened(path, os.O_WRONLY) as file:
            punch_hole(file, 0, self.offset - len(self.tail))
        self.freed = self.offset

    def _take(self, data: bytes, at: float, final: bool) -> None:
        *lines, rest = data.split(b"\n")
        if final:
            lines, rest = [*lines, rest], b""
        for line in lines:
            if self.in_long_line:
                self.in_long_line = False
            elif line.strip() and not self._take_line(line, at):
                self.skipped_lines += 1
        if self.in_long_line or len(rest) > MAX_LINE_BYTES:
            self.skipped_lines += not self.in_long_line
            self.in_long_line, rest = True, b""
        self.offset += len(data) - len(rest)

    def _take_line(self, line: bytes, at: float) -> bool:
        """Whether all of it was taken."""
        try:
            # Unlike msgspec, this reads the NaN and Infinity that Python writes.
            found = json.loads(line.decode("utf-8-sig")) if len(line) <= MAX_LINE_BYTES else None
        except (ValueError, RecursionError):
            return False
        if not isinstance(found, dict):
            return False
        step, is_whole = _number(found["step"]) if "step" in found else None, True
        for name, given in found.items():
            if (value := _number(given)) is None or not (name in self.curves or self._has_room_for(name)):
                is_whole = False
            else:
                self._add(name, Point(at, value, step))
        return is_whole

    def _has_room_for(self, name: str) -> bool:
        return len(self.curves) < MAX_METRICS and 0 < len(name) <= MAX_METRIC_NAME and name.isprintable()

    def _add(self, name: str, point: Point) -> None:
        curve = self.curves.get(name) or self.curves.setdefault(name, _Curve(point))
        if not curve.seen % curve.stride:
            curve.points.append(point)
            if len(curve.points) > MAX_POINTS:
                curve.points, curve.stride = curve.points[::2], 2 * curve.stride
        curve.last, curve.seen = point, curve.seen + 1


def _number(value: object) -> int | float | None:
    if value is None:
        # That is how most other languages write NaN, and the value before it must not pass for the last.
        return math.nan
    if isinstance(value, int):
        # By way of text, a number beyond a float's range becomes infinity.
        return int(value) if abs(value) <= _MAX_EXACT else float(str(value))
    if isinstance(value, str):
        # Shell scripts quote their numbers, and some libraries their NaN.
        with contextlib.suppress(ValueError):
            return _number(int(value)) if value.isdecimal() else float(value)
    return value if isinstance(value, float) else None


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    """The task may have put anything in its place, and the agent may have more rights than the task."""
    file = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        found = os.fstat(file)
        if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
            raise OSError("it is not a plain file")
        yield file
    finally:
        os.close(file)

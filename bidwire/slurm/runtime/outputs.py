"""Copies the output of a step's tasks from their pipes to files."""

from __future__ import annotations

import os

from .processes import write_all

_MOST_HELD_BYTES = 65536


class Outputs:
    """Copies pipes to files. With `whole_lines`, no two sources' lines get mixed."""

    def __init__(self, whole_lines: bool) -> None:
        self._whole_lines = whole_lines
        self.sources: dict[int, tuple[int, bytes]] = {}
        self._held: dict[int, bytes] = {}

    def add(self, source: int, target: int, label: str = "") -> None:
        self.sources[source] = target, label.encode()

    def copy(self, source: int) -> None:
        """Call it once the source is readable."""
        data = os.read(source, _MOST_HELD_BYTES)
        if not data:
            return self.finish(source)
        data = self._held.pop(source, b"") + data
        if self._whole_lines and len(data) < 2 * _MOST_HELD_BYTES:
            cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            data, self._held[source] = data[:cut], data[cut:]
        return self._write(source, data)

    def finish(self, source: int) -> None:
        self._write(source, self._held.pop(source, b""))
        del self.sources[source]

    def _write(self, source: int, data: bytes) -> None:
        target, label = self.sources[source]
        write_all(target, b"".join(label + line for line in data.splitlines(True)) if label else data)

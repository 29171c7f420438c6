"""Replaces a task's secrets in its output, before any of it is written."""

import os
import re
from collections.abc import Iterable

MASK = b"***"
# A shorter line of a secret that has several, such as the `}` of a JSON key, would match everywhere.
_LEAST_LINE_BYTES = 8


class Masker:
    """A secret may come in several reads, so an end that could start one waits for what follows."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {os.fsencode(secret).strip() for secret in secrets}
        # A program may indent the lines, or end them in another way.
        lines = {line.strip() for value in values for line in value.splitlines()}
        values |= {line for line in lines if len(line) >= _LEAST_LINE_BYTES}
        self._values = sorted(filter(None, values), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._values)) or b"(?!)")
        self._waiting = b""

    def mask(self, chunk: bytes) -> bytes:
        """What can be written now. An empty chunk is the stream's end."""
        data, done = self._waiting + chunk, 0
        parts: list[bytes] = []
        wait_from = self._undecided_from(data, 0) if chunk else len(data)
        for match in self._pattern.finditer(data):
            if match.start() >= wait_from:
                break
            parts += data[done : match.start()], MASK
            done = match.end()
            if done > wait_from:
                wait_from = self._undecided_from(data, done)
        self._waiting = data[wait_from:]
        return b"".join([*parts, data[done:wait_from]])

    def _undecided_from(self, data: bytes, start: int) -> int:
        """The first place from which the rest of `data` is the beginning of a secret."""
        earliest = len(data)
        for value in self._values:
            at = data.find(value[0], max(start, len(data) - len(value) + 1), earliest)
            while at >= 0 and not value.startswith(data[at:]):
                at = data.find(value[0], at + 1, earliest)
            earliest = earliest if at < 0 else at
        return earliest

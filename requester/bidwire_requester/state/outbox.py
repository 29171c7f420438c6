"""Holds back what the requester wants to send until the records before it are in the journal."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Raw

from bidwire_requester.state.records import Fragment, Record
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode

Held = TypeVar("Held")
_ARRAY_HEADER_BYTES = 5
_FRAGMENT_BYTES = MAX_MESSAGE_BYTES - 1000


class Outbox(Generic[Held]):
    """Records gather while one batch is being written, and go together in the next."""

    def __init__(self) -> None:
        self._unwritten: deque[bytes] = deque()
        self._held: deque[tuple[int, Held]] = deque()
        self._taken = self._committed = 0

    @property
    def backlog(self) -> int:
        """How many records are not yet in a batch."""
        return len(self._unwritten)

    def add(self, records: list[Record], held: Held) -> None:
        for data in map(encode, records):
            self._unwritten += [data] if len(data) <= _FRAGMENT_BYTES else _fragments(data)
        self._held.append((self._taken + self.backlog, held))

    def next_batch(self) -> bytes:
        """The payload to append next. Call `committed` once it is stored."""
        batch: list[Raw] = []
        room = MAX_MESSAGE_BYTES - _ARRAY_HEADER_BYTES
        while self._unwritten and (not batch or len(self._unwritten[0]) <= room):
            room -= len(self._unwritten[0])
            batch.append(Raw(self._unwritten.popleft()))
        self._taken += len(batch)
        return encode(batch)

    def committed(self) -> None:
        self._committed = self._taken

    def release(self) -> Iterator[Held]:
        """What may go out now, in order."""
        while self._held and self._held[0][0] <= self._committed:
            yield self._held.popleft()[1]


def _fragments(data: bytes) -> list[bytes]:
    starts = range(0, len(data), _FRAGMENT_BYTES)
    return [encode(Fragment(n, len(starts), data[at : at + _FRAGMENT_BYTES])) for n, at in enumerate(starts)]

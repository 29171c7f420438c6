"""The stream of logs, which remembers what was read last.

Tasks share their messages, and followers of a job read the same ones, so most reads repeat an earlier one.
"""

from collections import OrderedDict
from typing import NamedTuple

from bidwire_requester.store.envelopes import Envelope, unpack
from bidwire_requester.store.jetstream import Stream
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.transport.connection import Connection

# Room for the heads of a whole block of tasks.
_REMEMBERED_BYTES = 12 * 2**20
# About what Python takes for a chunk or a message, besides its data.
_OBJECT_BYTES = 400
_PURGE_S = 30.0


class StoredLogs(Envelope):
    """`total` is the size of all that was ever stored on its subject, with this. Format 1 has only chunks."""

    chunks: list[LogChunk]
    total: int | None = None
    at: float = 0.0


class LogMessage(NamedTuple):
    """`size` is about what it takes in memory."""

    seq: int
    chunks: list[LogChunk]
    size: int


class RememberingStream(Stream):
    """Whatever has a sequence up to `seen` is known to have been stored."""

    seen = 0

    def __init__(self, connection: Connection, name: str, subject: str) -> None:
        super().__init__(connection, name, subject)
        # By the subjects that were asked for and the cursor, the least recently used first.
        self._remembered: OrderedDict[tuple[str, int], LogMessage] = OrderedDict()
        self._remembered_bytes = self._removals = 0

    async def next_message(self, subjects: str, after: int) -> LogMessage | None:
        key, removals = (subjects, after), self._removals
        if message := self._remembered.get(key):
            self._remembered.move_to_end(key)
            return message
        if not (stored := await self.next_on(subjects, after)):
            return None
        chunks = unpack(StoredLogs, stored.data, self.name, stored.seq).chunks
        message = LogMessage(stored.seq, chunks, len(stored.data) + _OBJECT_BYTES * (1 + len(chunks)))
        self.seen = max(self.seen, stored.seq)
        if removals == self._removals and key not in self._remembered:
            self._remembered[key] = message
            self._remembered_bytes += message.size
            while self._remembered_bytes > _REMEMBERED_BYTES:
                self._remembered_bytes -= self._remembered.popitem(last=False)[1].size
        return message

    async def remove(self, subjects: str, before: int | None = None) -> None:
        """All of their messages, or those `before` a sequence."""
        try:
            await self.call("PURGE", {"filter": subjects} | ({"seq": before} if before else {}), _PURGE_S)
        finally:
            self._removals, self._remembered_bytes = self._removals + 1, 0
            self._remembered.clear()

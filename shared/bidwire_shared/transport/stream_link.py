"""One end of a stream: makes items arrive once and in order, and no faster than they are taken.

NATS keeps frames in order, but drops them during an outage. So a frame that comes too early proves a loss,
and only that makes the sender repeat. A timer would repeat on a slow link too, and choke it.
"""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec

from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.streams import End, Frame, Item
from bidwire_shared.wire import MALFORMED, encode

# The most items that are on their way or not yet taken, in each direction. It bounds a stream's memory.
WINDOW = 16
_decode = msgspec.msgpack.Decoder(Frame).decode


class StreamLink:
    """Its owner passes what arrives to `hear`, and calls `beat` every `BEAT_S`.

    `silence` counts beats and not time, so that a process which was suspended does not blame the other end.
    """

    def __init__(self, publish: Callable[[bytes], None]) -> None:
        self.silence = 0
        self.heard = False
        self.failure: End | None = None
        self._publish = publish
        self._changed = asyncio.Event()
        # Sending: the last items, which the other end may lack.
        self._unconfirmed: deque[Item] = deque()
        self._sent, self._limit, self._round = 0, WINDOW, 1
        # Receiving.
        self._inbox: deque[Item] = deque()
        self._received, self._told_limit, self._gap = 0, WINDOW, 0

    async def send(self, item: Item) -> None:
        """Waits while the other end has no room."""
        await self._until(lambda: self._sent < self._limit and not self.failure)
        self._unconfirmed.append(item)
        self._sent += 1
        self._tell(self._sent - 1, item)

    async def receive(self) -> Item:
        """What came before a failure is still given out."""
        await self._until(lambda: bool(self._inbox))
        item = self._inbox.popleft()
        if self._own_limit - self._told_limit >= WINDOW // 4:
            self._tell(self._sent)
        return item

    async def until_heard(self) -> None:
        await self._until(lambda: self.heard and not self.failure)

    async def until_delivered(self) -> None:
        await self._until(lambda: not self._unconfirmed)

    def beat(self) -> None:
        self.silence += 1
        self._tell(self._sent)

    def reset(self, why: End) -> None:
        """End the stream now. If the other end does not hear of it, it gives up in time."""
        if not self.failure:
            self._publish(encode(Frame(reset=why)))
            self._fail(why)

    def hear(self, data: bytes) -> None:
        try:
            frame = _decode(data)
        except MALFORMED:
            return  # Such as the server's empty word that nobody listens.
        if frame.reset:
            self._fail(frame.reset)
        if self.failure:
            return
        self.heard, self.silence = True, 0
        self._limit = max(self._limit, frame.limit)
        while len(self._unconfirmed) > max(self._sent - frame.received, 0):
            self._unconfirmed.popleft()
        if frame.seq == self._received and frame.item and len(self._inbox) < WINDOW:
            self._inbox.append(frame.item)
            self._received += 1
        elif frame.seq > self._received and frame.round > self._gap:
            self._gap = frame.round
            self._tell(self._sent)
        if frame.gap == self._round:
            self._round += 1
            for seq, item in enumerate(self._unconfirmed, self._sent - len(self._unconfirmed)):
                self._tell(seq, item)
        self._changed.set()

    @property
    def _own_limit(self) -> int:
        return self._received - len(self._inbox) + WINDOW

    def _tell(self, seq: int, item: Item | None = None) -> None:
        if not self.failure:
            self._told_limit = self._own_limit
            self._publish(encode(Frame(seq, item, self._received, self._told_limit, self._round, self._gap)))

    def _fail(self, why: End) -> None:
        self.failure = self.failure or why
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.failure:
                raise ClusterError(self.failure.message, self.failure.code)
            self._changed.clear()
            await self._changed.wait()


def is_reset(data: bytes) -> bool:
    try:
        return _decode(data).reset is not None
    except MALFORMED:
        return False

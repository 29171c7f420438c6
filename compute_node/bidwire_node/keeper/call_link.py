"""The agent's end of one call on the keeper's socket for streams."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from bidwire_node.keeper import passing
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.link import connect
from bidwire_node.keeper.streams.calls import Accepted, Answer, Call, Finished
from bidwire_shared.protocol.streams import TASK_ENDED
from bidwire_shared.runtime.descriptors import readable

_MESSAGE_S = 2.0
_GONE = Finished(None, TASK_ENDED, "was lost with its node's keeper")
_decode = msgspec.msgpack.Decoder(Answer).decode


class KeeperCall:
    """`fds` has what the keeper handed over, by the number of the stream. None of them blocks."""

    def __init__(self, link: socket.socket) -> None:
        self.fds: dict[int, int] = {}
        self._link = link

    def send(self, call: Call) -> None:
        with contextlib.suppress(OSError):  # The next answer says so.
            passing.send(self._link, call)

    async def answer(self) -> Answer:
        """The first may be `Accepted`, and the last is `Finished`."""
        try:
            await readable(self._link.fileno())
            body, fds = passing.receive(self._link)
        except (EOFError, OSError):
            return _GONE
        answer: Answer = _decode(body)
        if isinstance(answer, Accepted):
            self.fds = dict(zip(answer.streams, fds, strict=False))
        return answer

    def close_stream(self, number: int) -> None:
        os.close(self.fds.pop(number))


@contextlib.asynccontextmanager
async def call_keeper(state_dir: Path, call: Call) -> AsyncIterator[KeeperCall]:
    """Leaving it hangs up. Raises OSError if no keeper listens."""
    if not (link := connect(Layout(state_dir).streams)):
        raise ConnectionError("its keeper does not answer")
    link.settimeout(_MESSAGE_S)
    made = KeeperCall(link)
    try:
        made.send(call)
        yield made
    finally:
        link.close()
        for fd in made.fds.values():
            os.close(fd)

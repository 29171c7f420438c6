"""One connection on the streams' socket, as the keeper sees it."""

import contextlib
import selectors
import socket
from collections.abc import Callable, Sequence

import msgspec

from bidwire_node.keeper import passing
from bidwire_node.keeper.streams.calls import Accepted, Call, Finished
from bidwire_shared.wire import MALFORMED

# The agent writes a message at once, so only one that is paused halfway makes the keeper wait.
_MESSAGE_S = 1.0
_decode = msgspec.msgpack.Decoder(Call).decode


class Caller:
    """`on_call` gets each message, and `on_gone` is called if the agent closes the connection first."""

    def __init__(
        self, link: socket.socket, selector: selectors.BaseSelector, on_call: Callable[["Caller", Call], None]
    ) -> None:
        self.on_call = on_call
        self.on_gone: Callable[[], None] = lambda: None
        self._link, self._selector = link, selector
        link.settimeout(_MESSAGE_S)
        selector.register(link, selectors.EVENT_READ, self._receive)

    def accept(self, accepted: Accepted, fds: Sequence[int]) -> None:
        with contextlib.suppress(OSError):
            passing.send(self._link, accepted, fds)

    def finish(self, finished: Finished) -> None:
        with contextlib.suppress(OSError):
            passing.send(self._link, finished)
        self._close()

    def _receive(self) -> None:
        if self._link.fileno() < 0:  # An earlier event of the same round has closed it.
            return
        try:
            call = _decode(passing.receive(self._link)[0])
        except (EOFError, OSError, *MALFORMED):
            self._close()
            self.on_gone()
        else:
            self.on_call(self, call)

    def _close(self) -> None:
        if self._link.fileno() >= 0:
            self._selector.unregister(self._link)
            self._link.close()

"""Joins the pieces of requests that are too large for one message."""

import time

from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.api import MAX_PIECES, Piece
from bidwire_shared.wire import MAX_MESSAGE_BYTES

_MAX_HELD_BYTES = 3 * MAX_PIECES * MAX_MESSAGE_BYTES
_MAX_REQUESTS = 256
_PATIENCE_S = 30.0


class Pieces:
    """One client's. A request with a piece missing is dropped, and the client sends it again."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[float, list[bytes]]] = {}

    def add(self, reply: str, piece: Piece) -> bytes | None:
        """The whole request, once this was its last piece."""
        now = time.monotonic()
        self._held = {subject: its for subject, its in self._held.items() if its[0] > now - _PATIENCE_S}
        _, found = self._held.pop(reply, (now, []))
        if not piece.index:
            found = []
        if piece.index != len(found) or piece.index >= piece.count:
            return None
        found.append(piece.data)
        if len(found) == piece.count:
            return b"".join(found)
        held_bytes = sum(len(data) for _, pieces in self._held.values() for data in pieces)
        if held_bytes > _MAX_HELD_BYTES or len(self._held) >= _MAX_REQUESTS:
            raise ClusterError("the requester is taking in other large jobs of yours: try again", "busy")
        self._held[reply] = (now, found)
        return None

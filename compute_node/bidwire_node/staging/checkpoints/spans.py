"""From when until when a member's part of a checkpoint stood in each of its last whole states.

By these the requester matches the ranks' snapshots. The times are monotonic, and so hold for one boot, as
the snapshots do. The watcher writes them and the saver reads them, perhaps in another process.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

import msgspec

from bidwire_shared.wire import MALFORMED, encode

_REMEMBERED = 16


class Span(NamedTuple):
    """`before` is when the whole state before it began."""

    since: float
    until: float
    before: float


class Spans(msgspec.Struct, tag="spans-1"):
    """`whole` is by the digest of each state, the newest last. `state` is the one last seen, in `span`."""

    state: str = ""
    span: Span = Span(0, 0, 0)
    whole: dict[str, Span] = {}
    started: float = 0.0

    @classmethod
    def from_start(cls, state: str, now: float) -> "Spans":
        return cls(state, Span(now, now, now), {state: Span(now, now, now)}, now)

    def see(self, state: str, now: float) -> None:
        if state != self.state:
            self.state, self.span = state, self.beginning(now)
            return
        was_whole = self.whole.get(state) == self.span
        self.span = self.span._replace(until=now)
        if was_whole:
            self.whole[state] = self.span

    def beginning(self, now: float) -> Span:
        return Span(now, now, next((span.since for span in reversed(self.whole.values())), now))

    def note_whole(self) -> None:
        self.whole.pop(self.state, None)
        self.whole[self.state] = self.span
        if len(self.whole) > _REMEMBERED:
            del self.whole[next(iter(self.whole))]

    def write(self, saves: Path) -> None:
        """One that is not written is shorter than the truth, which is safe."""
        with contextlib.suppress(OSError):
            (draft := saves / "spans.new").write_bytes(encode(self))
            draft.rename(saves / "spans")


def read_spans(saves: Path) -> Spans:
    try:
        return msgspec.msgpack.decode((saves / "spans").read_bytes(), type=Spans)
    except (OSError, *MALFORMED):
        return Spans()

"""What one step of the state machine asks the shell to do."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from bidwire_requester.provider_calls import ProviderCall
from bidwire_requester.state.records import Record
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.messages import Ask, Down, NewMix


@dataclass(slots=True)
class Note:
    """A line for the daemon's log."""

    level: Literal["info", "warning"]
    event: str
    fields: dict[str, object]


@dataclass(slots=True)
class Output:
    """The commands of one step. Only asks may be carried out before `records` are committed.

    `downs` pair a node's subject id with its message, and `replies` a call's token with its answer.
    `waits`, `auction_times` (both in seconds) and the causes of `declines` are for metrics.
    """

    records: list[Record] = field(default_factory=list)
    downs: list[tuple[str, Down]] = field(default_factory=list)
    replies: list[tuple[object, object]] = field(default_factory=list)
    bids: list[BidEvent] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    changed_jobs: set[str] = field(default_factory=set)
    forgotten_jobs: list[str] = field(default_factory=list)
    provider_calls: list[ProviderCall] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    auction_times: list[float] = field(default_factory=list)
    declines: list[str] = field(default_factory=list)

    def take_asks(self) -> list[tuple[str, Down]]:
        """Remove the messages that only ask. A bid binds nobody, so they need not wait for the journal."""
        asks, others = [], []
        for node, down in self.downs:
            if all(isinstance(item, Ask | NewMix) for item in down.items):
                asks.append((node, replace(down, settled=0)))
            else:
                others.append((node, down))
        self.downs = others
        return asks

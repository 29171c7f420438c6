"""A node's side of the rendezvous, by which the members of a task across nodes find each other and start.

A member takes a port, and tells the requester where it is. Once it has everyone's place, it checks its way
to rank 0 and prepares. It starts on the word that all are ready. Until then it repeats where it stands, so
the requester needs no record of any of this.
"""

import math
from dataclasses import dataclass

from bidwire_node.events import Launch
from bidwire_node.keeper.protocol import Spawn
from bidwire_shared.protocol.messages import Contact, Peers, Present, Stage

_REPEAT_S = 1.0


@dataclass(slots=True)
class _Meeting:
    launch: Launch
    contact: Contact | None = None
    stage: Stage = "listening"
    order: Spawn | None = None


class Meetings:
    """The members on this node that have yet to start. `speak_at` is when to call `repeats`."""

    def __init__(self) -> None:
        self._meetings: dict[int, _Meeting] = {}
        self.speak_at = math.inf

    def begin(self, launch: Launch) -> None:
        self._meetings[launch.seq] = _Meeting(launch)

    def drop(self, seq: int) -> None:
        self._meetings.pop(seq, None)

    def listening(self, seq: int, contact: Contact, now: float) -> None:
        if meeting := self._meetings.get(seq):
            meeting.contact, self.speak_at = contact, now

    def gathered(self, seq: int, peers: Peers) -> Launch | None:
        """What to prepare, unless this is a repeat."""
        meeting = self._meetings.get(seq)
        if not (meeting and meeting.contact and meeting.stage == "listening"):
            return None
        if not len(peers.hosts) == len(peers.ports) == meeting.launch.spec.nodes:
            return None
        meeting.stage = "preparing"
        return meeting.launch._replace(peers=peers)

    def holds_back(self, order: Spawn, now: float) -> bool:
        """Whether this order has to wait for other members."""
        if meeting := self._meetings.get(order.seq):
            meeting.stage, meeting.order, self.speak_at = "ready", order, now
        return meeting is not None

    def release(self, seq: int) -> Spawn | None:
        meeting = self._meetings.get(seq)
        return self._meetings.pop(seq).order if meeting and meeting.order else None

    def repeats(self, now: float) -> list[Present]:
        said = [Present(seq, it.contact, it.stage) for seq, it in self._meetings.items() if it.contact]
        self.speak_at = now + _REPEAT_S if said else math.inf
        return said

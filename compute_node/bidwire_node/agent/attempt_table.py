"""The attempts that a node holds, and the room that they take."""

from dataclasses import dataclass
from typing import Literal

from bidwire_node.events import Launch
from bidwire_node.keeper.protocol import Exited, Identity, SetTimeout
from bidwire_shared.model.node_info import NodeInfo, offered_room
from bidwire_shared.model.resources import Resources, Room, Shares
from bidwire_shared.model.volumes import Picks
from bidwire_shared.protocol.messages import Ended, Returned, Started

Phase = Literal["waiting", "preparing", "running", "clearing", "publishing", "shipping", "reported"]

TRANSITIONS: dict[Phase, frozenset[Phase]] = {
    "waiting": frozenset({"preparing", "running", "reported"}),
    "preparing": frozenset({"running", "reported"}),
    "running": frozenset({"clearing", "shipping", "reported"}),
    "clearing": frozenset({"publishing"}),
    "publishing": frozenset({"shipping", "reported"}),
    "shipping": frozenset({"reported"}),
    "reported": frozenset(),
}
# A container may outlive the process that the keeper watched, so its room is free only once it is cleared.
TAKING_ROOM: frozenset[Phase] = frozenset({"preparing", "running", "clearing"})


@dataclass(slots=True)
class Held:
    """An attempt is held until its end is acknowledged.

    `report` is the latest word on it that the requester has yet to acknowledge. `since` is when it was
    awarded, and `stopped_at` when a stop first found it publishing. A `stalled` one waits for its store.
    `rerun` says that its failure is not the task's own. `new_timeout` stands in for its award's.
    """

    seq: int
    identity: Identity
    need: Resources
    shares: Shares
    phase: Phase
    launch: Launch | None = None
    since: float = 0.0
    report: Started | Ended | Returned | None = None
    exited: Exited | None = None
    stopped_at: float | None = None
    stalled: bool = False
    rerun: bool = False
    new_timeout: SetTimeout | None = None
    picks: Picks = ()


class AttemptTable:
    """`waiting` has the follow-on attempts, oldest first, and `running` how many take room, by need."""

    def __init__(self, info: NodeInfo) -> None:
        self.attempts: dict[int, Held] = {}
        self.waiting: dict[int, Held] = {}
        self.running: dict[Resources, int] = {}
        self.room = offered_room(info)

    def describe(self, info: NodeInfo) -> None:
        self.room = offered_room(info)
        for held in self.attempts.values():
            if held.phase in TAKING_ROOM:
                self.room = self.room.take(held.need, held.shares, held.picks)

    def room_without(self, seqs: list[int]) -> Room:
        room = self.room
        for held in filter(None, map(self.attempts.get, set(seqs))):
            room = room.give(held.need, held.shares, held.picks) if held.phase in TAKING_ROOM else room
        return room

    def add(self, held: Held) -> None:
        self.attempts[held.seq] = held
        self._count(held, 1)

    def move(self, held: Held, phase: Phase) -> None:
        if phase not in TRANSITIONS[held.phase]:
            raise AssertionError(f"attempt {held.seq} cannot go from {held.phase} to {phase}: {held}")
        self._count(held, -1)
        held.phase = phase
        self._count(held, 1)

    def _count(self, held: Held, change: int) -> None:
        if held.phase in TAKING_ROOM:
            self.room = self.room.take(held.need, held.shares, held.picks, change)
            self.running[held.need] = self.running.get(held.need, 0) + change
            if not self.running[held.need]:
                del self.running[held.need]
        elif held.phase == "waiting":
            if change > 0:
                self.waiting[held.seq] = held
            else:
                del self.waiting[held.seq]

    def running_identity(self, seq: int) -> Identity | None:
        held = self.attempts.get(seq)
        return held.identity if held and held.phase == "running" else None

    def devices_in_use(self) -> frozenset[int]:
        running = (held for held in self.attempts.values() if held.phase in TAKING_ROOM)
        return frozenset(device for held in running for device, _ in held.shares)

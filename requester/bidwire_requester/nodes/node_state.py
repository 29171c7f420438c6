"""What the leading requester knows of a node beyond the journal: its contact, and the room it has left."""

from dataclasses import dataclass, field

from bidwire_shared.model.node_info import NodeInfo, offered_room
from bidwire_shared.model.resources import Resources, Room, Shares
from bidwire_shared.model.usage import GpuUse
from bidwire_shared.model.volumes import Picks, VolumeIds
from bidwire_shared.protocol.messages import Measured, SelfCheck
from bidwire_shared.protocol.subjects import subject_id


@dataclass(slots=True)
class PrefetchQueue:
    """A node's attempts with equal needs. `slots` hold room, and pass it to `behind` as they end."""

    slots: int = 0
    behind: dict[int, None] = field(default_factory=dict)
    asked: int = 0


class NodeState:
    """`room` is the capacity less every claim: attempts by their seq, open auctions by a negative key.

    It is counted here and not reported by the node, so it is exact however late the node's messages are.
    """

    def __init__(self, info: NodeInfo) -> None:
        self.name = info.name
        self.subject = subject_id(info.name)
        # When it last spoke, by the registry's clock.
        self.heard = 0.0
        self.connected = False
        self.resting = False
        # How many jobs it has declined since its last bid.
        self.declined_jobs = 0
        # What it last said of itself, and how far its clock was ahead then.
        self.self_check: SelfCheck | None = None
        self.clock_offset_s = 0.0
        # What it last measured: of running attempts by seq, and of the GPUs that they hold by index.
        self.measured: dict[int, Measured] = {}
        self.gpu_use: dict[int, GpuUse] = {}
        self.applied = 0
        self.mix_version = 0
        # For the autoscaler: its awards but for daemons, and the last one that it had seen when empty.
        self.awards = 0
        self.empty_through = -1
        # Other agents that want this name, by node id: their incarnation, and when they first asked.
        self.rivals: dict[str, tuple[int, float]] = {}
        # What takes room here: attempts by seq, and what open auctions count on by negative keys.
        self.claims: dict[int, tuple[Resources, Shares, Picks]] = {}
        self.prefetch_queues: dict[Resources, PrefetchQueue] = {}
        self.describe(info)

    def describe(self, info: NodeInfo) -> None:
        """Take new info. The attempts must then be added again, since their devices may have moved."""
        self.info = info
        self.claims = {key: claim for key, claim in self.claims.items() if key < 0}
        self.prefetch_queues.clear()
        # Attempts that have given up their room, and are only publishing.
        self.publishing: set[int] = set()
        self.room = self.counted_room()

    def counted_room(self) -> Room:
        room = offered_room(self.info)
        for claim in self.claims.values():
            room = room.take(*claim)
        return room

    def unused_room(self) -> Room:
        """What an open auction holds is not in use yet."""
        room = self.room
        for key, claim in self.claims.items():
            if key < 0:
                room = room.give(*claim)
        return room

    def claim(self, key: int, need: Resources, shares: Shares, picks: Picks = ()) -> None:
        self.claims[key] = (need, shares, picks)
        self.room = self.room.take(need, shares, picks)

    def release(self, key: int) -> None:
        self.room = self.room.give(*self.claims.pop(key))

    def add_attempt(
        self, seq: int, need: Resources, shares: Shares, follow_on: bool, volume_ids: VolumeIds = ()
    ) -> None:
        prefetch_queue = self.prefetch_queues.setdefault(need, PrefetchQueue())
        if follow_on and prefetch_queue.slots and not self.room.covers(need):
            prefetch_queue.behind[seq] = None
        else:
            prefetch_queue.slots += 1
            self.claim(seq, need, shares, self.info.picks_of(volume_ids) if volume_ids else ())

    def note_running(self, seq: int, need: Resources) -> None:
        """A follow-on attempt that found room of its own no longer waits for another's."""
        if (prefetch_queue := self.prefetch_queues.get(need)) and seq in prefetch_queue.behind:
            del prefetch_queue.behind[seq]
            self.add_attempt(seq, need, (), follow_on=False)

    def free_early(self, seq: int, need: Resources) -> bool:
        """False if the attempt's room was free already."""
        if seq in self.publishing:
            return False
        self.remove_attempt(seq, need)
        self.publishing.add(seq)
        return True

    def remove_attempt(self, seq: int, need: Resources) -> None:
        if seq in self.publishing:
            self.publishing.remove(seq)
            return
        prefetch_queue = self.prefetch_queues[need]
        if seq in prefetch_queue.behind:
            del prefetch_queue.behind[seq]
        elif prefetch_queue.behind:
            heir = next(iter(prefetch_queue.behind))
            del prefetch_queue.behind[heir]
            self.claims[heir] = self.claims.pop(seq)
        else:
            prefetch_queue.slots -= 1
            self.release(seq)
            if not prefetch_queue.slots:
                del self.prefetch_queues[need]

"""Brings a replica of the requester's state up to the end of the journal, and never over a gap."""

from typing import Protocol

from bidwire_requester.store.envelopes import DamagedStore, Entry, unpack
from bidwire_requester.store.jetstream import WINDOW, Stream, StreamState, concurrently
from bidwire_requester.store.journal.snapshots import Snapshots
from bidwire_shared.protocol.messages import Leader
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.wire import MALFORMED

# Reading an entry takes about as long as reading this many bytes, however small it is.
ENTRY_COST_BYTES = 4096


class Replica(Protocol):
    """Either method may raise one of `MALFORMED`, or `ClusterError`, for a damaged store."""

    def load(self, snapshot: bytes) -> None:
        """Replace the state."""

    def apply(self, payload: bytes) -> None: ...


class Gap(DamagedStore):
    """Something is missing. It is damage only if it lasts: a trim or a lagging server looks the same."""


class Replay:
    """The replica has every entry up to `sequence`. `backlog` is their cost since its snapshot."""

    def __init__(self, journal: Stream, snapshots: Snapshots, replica: Replica) -> None:
        self.sequence = 0
        self.leader: Leader | None = None
        self.backlog = 0
        self.snapshot_bytes = 0
        self._journal = journal
        self._snapshots = snapshots
        self._replica = replica
        self._last_batch: bytes | None = None

    async def catch_up(self) -> None:
        """Read to the journal's present end. After a `Gap` or a `JetStreamError` it may be called again."""
        state = await self._journal.state()
        if not self.sequence or state.first_seq > self.sequence + 1:
            state = await self._restore()
        await self._check_last_entry(state)
        while self.sequence < state.last_seq:
            wanted = range(self.sequence + 1, min(self.sequence + WINDOW, state.last_seq) + 1)
            for seq, stored in zip(wanted, await concurrently(self._journal.get, wanted), strict=True):
                if stored is None:
                    raise Gap(self._journal.name, f"entry {seq} is missing")
                self._apply(seq, stored.data)

    async def _restore(self) -> StreamState:
        """Load the newest snapshot that is sound and that the journal reaches back to."""
        whole, _ = await self._snapshots.survey()
        # Asked after the survey, so that it covers every snapshot found.
        state = await self._journal.state()
        unloadable = None
        for name in whole:
            if name.sequence + 1 < state.first_seq:
                break
            snapshot = await self._snapshots.read(name)
            if snapshot is None:
                log.warning("passing over a snapshot that cannot be read", sequence=name.sequence)
                continue
            if snapshot.sequence > state.last_seq:
                raise Gap(self._journal.name, f"it ends before entry {name.sequence}, which a snapshot has")
            try:
                self._replica.load(snapshot.state)
            except MALFORMED as error:
                unloadable = f"the snapshot at entry {name.sequence} cannot be loaded ({error})"
                log.warning(unloadable)
                self._snapshots.distrust(name)
                continue
            self.sequence, self.leader, self._last_batch = snapshot.sequence, snapshot.leader, None
            self.backlog, self.snapshot_bytes = 0, len(snapshot.state)
            return state
        if unloadable:
            # The failed load may have left the replica half filled, so a replay cannot start from it.
            raise DamagedStore(self._snapshots.stream.name, unloadable)
        if state.first_seq > self.sequence + 1:
            raise Gap(
                self._journal.name,
                f"it starts at entry {state.first_seq}, and no sound snapshot covers the earlier ones",
            )
        return state

    async def _check_last_entry(self, state: StreamState) -> None:
        """A server that lost power may have lost entries that were read, and have others in their place."""
        lost = state.last_seq < self.sequence
        if not lost and self._last_batch and (stored := await self._journal.get(self.sequence)):
            lost = unpack(Entry, stored.data, self._journal.name, stored.seq).batch != self._last_batch
        if lost:
            raise Gap(
                self._journal.name,
                f"it has lost entry {self.sequence}, which this requester had read (once restarted, it "
                "goes on from what is left)",
            )

    def _apply(self, seq: int, data: bytes) -> None:
        entry = unpack(Entry, data, self._journal.name, seq)
        epoch = self.leader.epoch if self.leader else 0
        if entry.cluster and entry.epoch > epoch:
            self.leader = Leader(entry.cluster, entry.epoch)
        elif self.leader is None or entry.epoch > epoch:
            raise DamagedStore(self._journal.name, f"entry {seq} is of epoch {entry.epoch}, never claimed")
        elif entry.epoch < epoch:
            log.warning("ignoring an entry of a deposed leader", sequence=seq, epoch=entry.epoch)
        elif entry.payload is not None:
            try:
                self._replica.apply(entry.payload)
            except MALFORMED as error:
                raise DamagedStore(self._journal.name, f"entry {seq} cannot be read ({error})") from None
        self.sequence, self._last_batch = seq, entry.batch
        self.backlog += len(data) + ENTRY_COST_BYTES

"""One requester's time as the leader: fenced appends, heartbeats and snapshots."""

import asyncio
import secrets
import time
from typing import NoReturn

import anyio
import msgspec
from nats.aio.msg import Msg

from bidwire_requester.store.envelopes import FORMAT, Entry, Snapshot, unpack
from bidwire_requester.store.jetstream import JetStreamError, Stream
from bidwire_requester.store.journal.replay import ENTRY_COST_BYTES, Replay
from bidwire_requester.store.journal.snapshots import Snapshots
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.messages import Leader
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.wire import MAX_MESSAGE_BYTES, Wire, encode

_RETRY_S = 0.1


class Tuning(Wire):
    """The journal's timings, and the least backlog that is worth a snapshot.

    A standby looks every `poll_s`. It claims after `takeover_s` without an entry, or once nobody has
    listened for pings over `vacant_s`.
    """

    heartbeat_s: float = 3.0
    takeover_s: float = 15.0
    vacant_s: float = 1.0
    poll_s: float = 0.25
    snapshot_floor_bytes: int = 8 * 2**20


class Deposed(ClusterError):
    """The term is over. Drop the state, which may be ahead of the journal, and call `take_lead` again."""

    def __init__(self, why: str) -> None:
        super().__init__(f"this requester no longer leads: {why}", "deposed")


class Term:
    """Made by `take_lead`. Run `keep` for as long as it is in use.

    `refusal` is the last error for as long as the server answers reads and takes no write.
    """

    def __init__(
        self, journal: Stream, snapshots: Snapshots, ping: str, replay: Replay, tuning: Tuning
    ) -> None:
        before = replay.leader or Leader(secrets.token_hex(8), 0)
        self.leader = msgspec.structs.replace(before, epoch=before.epoch + 1)
        self.refusal: JetStreamError | None = None
        self._journal = journal
        self._snapshots = snapshots
        self._ping = ping
        self._tuning = tuning
        self._sequence = replay.sequence
        self._backlog = replay.backlog
        self._snapshot_bytes = replay.snapshot_bytes
        self._written_at = time.monotonic()
        # The fence holds only with one message in flight: after a refused one, the next would match.
        self._in_flight = asyncio.Lock()
        self._confirming = asyncio.Lock()
        self._snapshot: Snapshot | None = None
        self._snapshot_started = asyncio.Event()
        self._why_over = ""
        self._over = asyncio.Event()

    async def claim(self) -> None:
        """Open the epoch, or raise `Deposed` if anyone has written since the replay."""
        # Listen first, or a requester that starts now could read the claim and find nobody there.
        await self._journal.connection.subscribe(self._ping, self._answer_ping)
        try:
            await self._write(cluster=self.leader.cluster)
        except BaseException:
            await self._journal.connection.unsubscribe(self._ping)
            raise

    async def append(self, payload: bytes) -> None:
        """Return once the payload is in the journal, exactly once, however long that takes.

        After `Deposed` it may or may not be there. Cancelling an append ends the term, since a later
        one could build on records that were never stored.
        """
        if len(payload) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a payload of {len(payload)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        try:
            await self._write(payload)
        except asyncio.CancelledError:
            self._end("an append was cancelled")
            raise

    async def confirm(self) -> None:
        """Return once the journal shows that this term had not ended at the call, or raise `Deposed`."""
        # The write that is in flight now may have landed before the call, but not the one after it.
        proof = self._sequence + 2
        async with self._confirming:
            if self._sequence < proof:
                await self._write()

    async def keep(self) -> NoReturn:
        """Answer pings, and write heartbeats and snapshots, until cancelled or `Deposed`."""
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._beat)
                group.start_soon(self._write_snapshots)
                await self._over.wait()
                group.cancel_scope.cancel()
        finally:
            await self._journal.connection.unsubscribe(self._ping)
        raise Deposed(self._why_over)

    @property
    def wants_snapshot(self) -> bool:
        """Whether a replay would now cost more than a snapshot does."""
        due = self._backlog > max(self._tuning.snapshot_floor_bytes, self._snapshot_bytes)
        return due and self._snapshot is None

    def start_snapshot(self, state: bytes) -> None:
        """Have `keep` store `state`, which must hold all that was appended and nothing else.

        It does nothing while another snapshot is being written.
        """
        if self._snapshot is None:
            self._snapshot = Snapshot(self.leader, self._sequence, state)
            self._snapshot_started.set()

    async def _answer_ping(self, message: Msg) -> None:
        if message.reply:
            await self._journal.connection.publish(message.reply, encode(self.leader))

    async def _beat(self) -> None:
        while not self._why_over:
            due_s = self._written_at + self._tuning.heartbeat_s - time.monotonic()
            if due_s > 0 or self._in_flight.locked():
                await anyio.sleep(max(due_s, self._tuning.heartbeat_s / 10))
                continue
            try:
                await self._write()
            except Deposed:
                return

    async def _write_snapshots(self) -> None:
        while True:
            await self._snapshot_started.wait()
            self._snapshot_started.clear()
            if self._snapshot:
                await self._store(self._snapshot)
            self._snapshot = None

    async def _store(self, snapshot: Snapshot) -> None:
        covered = self._backlog
        try:
            # Tidying first frees the space of half-written ones, which may be what is lacking.
            await self._snapshots.tidy(self._journal, snapshot.sequence)
            await self._snapshots.write(snapshot)
            await self._snapshots.tidy(self._journal, snapshot.sequence)
        except ClusterError as error:
            log.warning("a snapshot failed, and will be taken again", cause=error.message)
            await anyio.sleep(self._tuning.takeover_s)
        else:
            self._backlog -= covered
            self._snapshot_bytes = len(snapshot.state)

    def _end(self, why: str) -> Deposed:
        self._why_over = self._why_over or why
        self._over.set()
        return Deposed(self._why_over)

    async def _write(self, payload: bytes | None = None, cluster: str | None = None) -> None:
        entry = Entry(FORMAT, self.leader.epoch, secrets.token_bytes(8), payload, cluster)
        data = encode(entry)
        async with self._in_flight:
            if self._why_over:
                raise Deposed(self._why_over)
            try:
                await self._send(data)
            except JetStreamError:
                await self._settle(entry, data)
                self.refusal = None
            self._sequence += 1
            self._backlog += len(data) + ENTRY_COST_BYTES
            self._written_at = time.monotonic()

    async def _send(self, data: bytes) -> None:
        fence = {"Nats-Expected-Last-Sequence": str(self._sequence)}
        if await self._journal.publish(self._journal.subject, data, fence) != self._sequence + 1:
            raise self._end("the server stored an entry out of its place")

    async def _settle(self, entry: Entry, data: bytes) -> None:
        """Find out what became of a write, and repeat it until its place is taken, by it or by another.

        Servers differ in how they refuse the repeat of a write that landed, so only the journal counts.
        """
        said = None
        short_since = None
        while True:
            last = None
            try:
                last = await self._last_sequence()
                if last > self._sequence:
                    if await self._has_landed(entry):
                        return
                elif last == self._sequence:
                    short_since = None
                    await self._send(data)
                    return
                else:
                    # A server that lags says this for a moment, and one that lost its disk for good.
                    short_since = short_since or time.monotonic()
                    if time.monotonic() - short_since > self._tuning.heartbeat_s:
                        raise self._end(f"the journal has lost its entries after {max(last, 0)}")
            except JetStreamError as error:
                self.refusal = error if last == self._sequence else None
                if error.number != said:
                    said = error.number
                    log.warning("cannot write to the journal, still trying", cause=error.cause)
            await anyio.sleep(_RETRY_S)

    async def _last_sequence(self) -> int:
        """-1 if the stream is gone."""
        info = await self._journal.info()
        if info and info.state.first_seq > self._sequence + 1:
            raise self._end("another requester has taken over")
        return info.state.last_seq if info else -1

    async def _has_landed(self, entry: Entry) -> bool:
        stored = await self._journal.get(self._sequence + 1)
        if stored is None:
            raise self._end(f"the journal has lost entry {self._sequence + 1}")
        try:
            found = unpack(Entry, stored.data, self._journal.name, stored.seq)
        except ClusterError as error:
            raise self._end(error.message) from None
        if found.batch == entry.batch:
            return True
        if found.epoch == entry.epoch and found.payload is None and found.cluster is None:
            # A heartbeat of this term, which was on its way when `keep` was cancelled.
            self._sequence += 1
            return False
        raise self._end("another requester has taken over")

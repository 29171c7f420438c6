"""Keeps the tasks' output within its bounds, by shortening the largest logs. The journal gets the reason."""

import contextlib
import math
import time
from typing import NamedTuple, NoReturn

import anyio

from bidwire_requester.retention.fairness import from_largest_owners
from bidwire_requester.state.entities import Job
from bidwire_requester.state.records import LogsRemoved
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.jetstream import concurrently
from bidwire_requester.store.logs.log_store import JobLogs, LogStore
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.units import format_duration, format_size
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.ticks import next_tick

# By default output may take one part in this many of the disk.
_DISK_SHARE = 8
# Heads may take this much of the size. The rest is for the ends of long logs, which somebody may be reading.
_HEADS_SHARE = 0.75
# Both how far output may still grow on a disk with nothing to spare, and how much is removed in advance.
_MOST_MARGIN_BYTES = 64 * 2**20
_FIRST_CHECK_BYTES = 2**20
_CHECK_S = 60.0
_RETRY_S = 1.0
# NATS rewrites its files this often, and only then frees purged messages that lay among others.
_COMPACTION_S = 120.0


class _Budget(NamedTuple):
    """`why` names the bound, for users."""

    all_bytes: int
    head_bytes: int
    margin_bytes: int
    why: str


class _Held(NamedTuple):
    job: Job
    logs: JobLogs


class LogRetention:
    def __init__(self, store: LogStore, context: StoreContext) -> None:
        self._store, self._context, self._config = store, context, context.config
        self._checking = anyio.Lock()
        self._measured = False
        self._unchecked_bytes = 0
        # Measuring the disk can be slow, and is of no use to a cluster whose tasks print little.
        self._check_bytes = min(_FIRST_CHECK_BYTES, (self._config.keep_logs_bytes or 2**62) // 8)
        # What the output took when the disk ran out of spare room, while that lasts.
        self._size_when_full: int | None = None
        self._margin_bytes = _MOST_MARGIN_BYTES
        self._paused_until = -math.inf

    @property
    def takes_more(self) -> bool:
        """Removing frees no room at once, so a disk with none to spare takes one margin a compaction."""
        return self._size_when_full is None or time.monotonic() >= self._paused_until

    async def run(self) -> NoReturn:
        while True:
            pause_s = _RETRY_S
            with contextlib.suppress(ClusterError):
                await self.check()
                pause_s = min(_CHECK_S, self._config.keep_logs_s / 4)
            deadline = time.monotonic() + pause_s
            await anyio.sleep(min(pause_s, _RETRY_S))
            while self.takes_more and time.monotonic() < deadline:
                await next_tick(_RETRY_S)

    async def check(self) -> None:
        await self._store.measure()
        self._measured = True
        async with self._checking:
            await self._remove_forgotten()
            await self._remove_old()
            await self._make_room()

    async def grew(self, size: int) -> None:
        """Nodes wait for this, so they cannot add output faster than it is removed."""
        self._unchecked_bytes += size
        if self._size_when_full is not None:
            since = max(self._paused_until, time.monotonic() - _COMPACTION_S)
            self._paused_until = since + _COMPACTION_S * size / self._margin_bytes
        if self._measured and self._unchecked_bytes >= self._check_bytes:
            async with self._checking:
                if self._unchecked_bytes >= self._check_bytes:
                    with contextlib.suppress(ClusterError):
                        await self._make_room()

    async def sizes(self) -> dict[str, int]:
        """How many bytes each job's output takes in the store, by the job's id."""
        await self._store.measure()
        return {job.id: size for job, logs in self._held() if (size := logs.size)}

    def _held(self) -> list[_Held]:
        jobs, stored = self._context.state.jobs, self._store.jobs
        if not stored.keys() <= jobs.keys():
            jobs = {subject_id(job.id): job for job in jobs.values()}
        return [_Held(jobs[key], logs) for key, logs in stored.items() if key in jobs]

    async def _remove_forgotten(self) -> None:
        """Their output goes with them, unless an outage or a crash came between."""
        if keys := list(self._store.jobs.keys() - {subject_id(job.id) for job, _ in self._held()}):
            # It changes nothing, but once it is stored so is the forgetting, and this requester leads.
            await self._context.journal(LogsRemoved(keys[0], "the job was forgotten"))
            await self._store.forget(keys)

    async def _remove_old(self) -> None:
        if (keep_s := self._config.keep_logs_s) == math.inf:
            return
        cutoff, why = time.time() - keep_s, f"it was older than keep_logs_for ({format_duration(keep_s)})"
        for job, logs in self._held():
            # Output of format 1 has no time, and counts as being as old as its job's end.
            old = [one for one in logs.subjects if (one.oldest_at or job.ended_at or math.inf) < cutoff]
            if old:
                await self._announce([job], f"output was removed: {why}")
            for subject in old:
                await subject.keep_since(cutoff)

    async def _make_room(self) -> None:
        self._unchecked_bytes = 0
        held = self._held()
        size = sum(logs.size for _, logs in held)
        if size < min(self._check_bytes, _FIRST_CHECK_BYTES) and self._size_when_full is None:
            return
        budget = await self._budget(held, size)
        self._margin_bytes, self._check_bytes = budget.margin_bytes, budget.margin_bytes // 2
        if (heads := sum(_head_bytes(logs) for _, logs in held)) > budget.head_bytes:
            await self._remove_whole(held, heads - budget.head_bytes + budget.margin_bytes // 4, budget.why)
        if (size := sum(logs.size for _, logs in held)) > budget.all_bytes:
            await self._shorten(held, size - budget.all_bytes + budget.margin_bytes // 4, budget.why)

    async def _budget(self, held: list[_Held], size: int) -> _Budget:
        room, setting = await self._context.space.measure(), self._config.keep_logs_bytes
        wanted = setting or room.total_bytes // _DISK_SHARE
        margin = min(wanted // 8, room.total_bytes // 64, _MOST_MARGIN_BYTES)
        # A disk that something else has filled stops the growth, and is no reason to remove what is there.
        self._size_when_full = None if room.spare_bytes else self._size_when_full or size
        most = (self._size_when_full or size + room.spare_bytes) + margin
        # Format 1 had another default size, so what it stored comes on top of this one.
        extra = 0 if setting else sum(_format_1_bytes(logs) for _, logs in held)
        heads = min(int(wanted * _HEADS_SHARE) + extra, most - margin // 2)
        if most < wanted + extra:
            return _Budget(most, heads, margin, "the store's disk was nearly full")
        bound = "keep_logs_size" if setting else "an eighth of the store's disk"
        why = f"the cluster's logs outgrew {bound} ({format_size(wanted)})"
        return _Budget(wanted + extra, heads, margin, why)

    async def _shorten(self, held: list[_Held], excess: int, why: str) -> None:
        """Cut the longest logs down to one length. Each keeps its head and its end."""
        rests = [(job, subject) for job, logs in held for subject in logs.rests.values()]
        length = _level([subject.size for _, subject in rests], excess)
        rests = [(job, subject) for job, subject in rests if subject.size > length]
        await self._announce([job for job, _ in rests], f"the largest logs were shortened: {why}")
        for _, subject in rests:
            await subject.keep_last(length)

    async def _remove_whole(self, held: list[_Held], excess: int, why: str) -> None:
        """Remove the largest job of whoever holds most, and so on. Of equal jobs the oldest goes."""
        largest_first = sorted(held, key=lambda one: (-_head_bytes(one.logs), one.job.order))
        sized = ((one.job.owner, _head_bytes(one.logs), one) for one in largest_first)
        chosen = list(from_largest_owners(sized, excess))
        await self._announce([job for job, _ in chosen], f"the job's output was removed: {why}")
        for _, logs in chosen:
            for subject in logs.subjects:
                await subject.clear()

    async def _announce(self, jobs: list[Job], reason: str) -> None:
        """Before the removal, so that no reader finds output gone without a reason."""
        untold = {job.id for job in jobs if job.logs_removed != reason}
        await concurrently(self._context.journal, [LogsRemoved(job, reason) for job in untold])


def _head_bytes(logs: JobLogs) -> int:
    return sum(subject.size for subject in logs.heads.values())


def _format_1_bytes(logs: JobLogs) -> int:
    return sum(subject.size for subject in logs.heads.values() if not subject.oldest_at)


def _level(sizes: list[int], excess: int) -> int:
    """The greatest size to which cutting all larger ones frees `excess`."""
    sizes, largest = sorted(sizes, reverse=True), 0
    for count, (size, below) in enumerate(zip(sizes, [*sizes[1:], 0], strict=False), 1):
        largest += size
        if (level := (largest - excess) // count) >= below:
            return level
    return 0

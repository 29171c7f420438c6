"""Lists the stored files, measures their room, and removes those that the rules let go."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from bidwire_requester.retention.files import FOR_ROOM, GRACE_S, FileRules, StoredFile, uploads_of
from bidwire_requester.state.entities import Job
from bidwire_requester.state.records import ResultsRemoved
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.files.file_store import Filed, FileStore, footprint, part_footprint, result_of
from bidwire_requester.store.files.part_store import Parts
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.units import format_size
from bidwire_shared.protocol.transfer import Result

# Choosing reads every file, so it is done seldom: it frees at least one part in this many,
# and a refusal stands for a moment.
_LEAST_FREED = 100
_REFUSAL_HOLDS_S = 1.0
_REMOVALS_PER_RECORD = 10_000
# Well within a client's patience.
_COLLECT_S = 2.0


class _Refusal(NamedTuple):
    lacking_bytes: int
    holders: str
    at: float


class _Listed(NamedTuple):
    """The size of `file` is without its `parts`."""

    file: StoredFile
    filed: Filed
    parts: tuple[str, ...]


class Retention:
    """`arriving` gives the keys of the transfers under way. Whoever renews a file holds `lock`."""

    def __init__(
        self, store: FileStore, context: StoreContext, arriving: Callable[[], Collection[str]]
    ) -> None:
        self.lock = anyio.Lock()
        self.parts = Parts(store, context, self._named_parts, arriving)
        self._store, self._context, self._arriving = store, context, arriving
        self._space, self._config = context.space, context.config
        # Read from the stream only when something has to go, and from then on only what is new.
        self._listed: dict[str, _Listed] = {}
        self._listed_through = 0
        self._listing = anyio.Lock()
        self._refusal: _Refusal | None = None
        # For an owner's upload that other jobs still use, when the last of its deleted jobs was submitted.
        self._last_submitted: dict[tuple[str, str], float] = {}

    async def files(self) -> list[StoredFile]:
        """Their sizes add up to what is stored: see `FileRules.with_parts`."""
        await self._list()
        return self._with_parts(self.rules(), set(), set())

    def _with_parts(self, rules: FileRules, left_out: Collection[str], spared: set[str]) -> list[StoredFile]:
        parts = {each.file: each.parts for key, each in self._listed.items() if key not in left_out}
        return rules.with_parts(parts, part_footprint, spared)

    async def _list(self) -> None:
        async with self._listing:
            async for seq, record in self._store.files(self._listed_through):
                size, result = footprint(record.size), result_of(record.key)
                file = StoredFile(record.key, size, record.at, result, record.sha256, record.owners)
                parts = await self._store.parts_of(record)
                self._listed[record.key] = _Listed(file, Filed(seq, replace(record, data=b"")), parts)
                self._listed_through = seq

    async def _named_parts(self) -> list[tuple[str, ...]]:
        await self._list()
        return [each.parts for each in self._listed.values()]

    def rules(self) -> FileRules:
        return FileRules(self._context.state, time.time(), (each.file for each in self._listed.values()))

    async def free_bytes(self) -> int:
        """Below zero if the files take more than a setting allows."""
        free = (await self._space.measure()).spare_bytes
        if limit := self._config.keep_files_bytes:
            return min(free, limit - await self._store.used())
        return free

    async def check_size(self, size: int) -> None:
        total, limit = (await self._space.measure()).total_bytes, self._config.keep_files_bytes
        if footprint(size) > min(total, limit or total):
            bound, fix = (
                (limit, "raise keep_files_size") if limit and limit < total else (total, "enlarge it")
            )
            raise ClusterError(
                f"{format_size(size)} is more than the {format_size(bound)} that the cluster's store has:"
                f" {fix}, or use S3 or a shared folder",
                "too_large",
            )

    async def make_room(self, lacking_bytes: int) -> None:
        """Remove nothing unless that frees enough."""
        victims = await self.choose(lacking_bytes)
        if await self._remove(dict.fromkeys(victims, FOR_ROOM)) < lacking_bytes:
            raise ClusterError("the store's files changed while it made room", "busy")

    async def choose(self, lacking_bytes: int) -> list[StoredFile]:
        """The files that would free so much. Raises `store_full` if there are too few."""
        known = self._refusal
        if not known or lacking_bytes < known.lacking_bytes or time.monotonic() > known.at + _REFUSAL_HOLDS_S:
            await self._list()
            arriving, rules = self._arriving(), self.rules()
            staying = [self._listed[key].parts for key in arriving if key in self._listed]
            files = self._with_parts(rules, arriving, set(self.parts.claimed).union(*staying))
            batch_bytes = sum(file.size_bytes for file in files) // _LEAST_FREED
            victims = rules.to_free(files, max(lacking_bytes, batch_bytes))
            if sum(file.size_bytes for file in victims) >= lacking_bytes:
                return victims
            known = self._refusal = _Refusal(lacking_bytes, rules.holders(files), time.monotonic())
        raise ClusterError(await self._explain_full(known.holders), "store_full")

    def reconsider(self) -> None:
        """Call when files may have become free to go."""
        self._refusal = None

    async def _explain_full(self, holders: str) -> str:
        limit, spare = self._config.keep_files_bytes, (await self._space.measure()).spare_bytes
        if limit and limit - await self._store.used() < spare:
            bound, fix = f"keep_files_size is {format_size(limit)}", "raise keep_files_size"
        else:
            bound, fix = f"its disk has {format_size(spare)} to spare", "free some of that disk"
        if not holders:
            return f"the cluster's store is full ({bound}): let other transfers end, or {fix}"
        return (
            f"the cluster's store is full ({bound}), and {holders}: fetch results with `bidwire get`,"
            f" delete jobs with `bidwire rm --force`, or {fix}; `bidwire storage` shows what is there"
        )

    async def record_owners(self) -> None:
        while True:
            async with self.lock:
                if not await self._store.record_owners():
                    return

    async def sweep(self) -> None:
        """Remove what is past a time that the cluster's owner has set."""
        await self._list()
        files = [each.file for each in self._listed.values()]
        await self._remove(self.rules().expired(files, self._config))

    async def drop_replaced_saves(self, spared: Collection[Result]) -> None:
        """Remove the checkpoints' saves that are not current and never will be."""
        await self._list()
        rules, files = self.rules(), (each.file for each in self._listed.values())
        saves = (file for file in files if file.result and file.result.save and file.result not in spared)
        await self._remove({file: "" for file in saves if rules.standing(file).kind == "garbage"})
        self.reconsider()

    async def drop_unfinished(self, idle_s: float = GRACE_S) -> None:
        """Remove what interrupted transfers and removals have left."""
        await self.parts.collect(idle_s)
        if self.parts.stored:
            # So that `rm` has little left to read.
            await self._list()
        async for filed in self._store.drafts():
            if filed.record.at >= time.time() - idle_s or filed.record.key in self._arriving():
                continue
            # A deposed leader does not know which transfers are under way.
            await self._context.confirm()
            async with self.lock:
                if filed.record.key not in self._arriving():
                    await self._store.close_draft(filed.record)

    async def forget(self, jobs: list[str]) -> None:
        """Remove these jobs' results."""
        if await self._store.used():
            await self.parts.load()
            if self.parts.stored:
                await self._list()
            for job in jobs:
                await self._store.forget(job)
        gone = set(jobs)
        async with self._listing:
            for key in [key for key, each in self._listed.items() if each.filed.record.job in gone]:
                self.parts.release(self._listed.pop(key).parts)
        await self._collect_briefly()
        self.reconsider()

    async def _collect_briefly(self) -> None:
        """Many gigabytes take a while to go, so `rm` leaves the rest to the next `drop_unfinished`."""
        with anyio.move_on_after(_COLLECT_S):
            await self.parts.collect(GRACE_S)

    async def remove(self, filed: Filed) -> None:
        """Call with `lock`. Its parts go at the next `collect`, unless another folder names them."""
        key = filed.record.key
        known = self._listed.get(key)
        parts = known.parts if known else await self._store.parts_of(filed.record)
        await self._store.remove(filed)
        # A listing that is under way may have read it already.
        async with self._listing:
            if (known := self._listed.get(key)) and known.filed.seq <= filed.seq:
                del self._listed[key]
        self.parts.release(parts)

    async def drop_uploads(self, jobs: list[Job]) -> None:
        """Remove these forgotten jobs' uploads, unless another job uses them or is about to."""
        for job in jobs:
            for upload in [(job.owner, sha256) for sha256 in uploads_of(job)]:
                self._last_submitted[upload] = max(job.submitted_at, self._last_submitted.get(upload, 0))
        async with self.lock:
            rules = self.rules()
            for owner, sha256 in [
                each for each in self._last_submitted if not rules.users(each[:1], each[1])
            ]:
                submitted_at = self._last_submitted.pop((owner, sha256), 0)
                # Format 1 may have left a second copy.
                while filed := await self._store.find_upload(owner, sha256):
                    # If it was sent again since, a job is on its way.
                    if filed.record.at > submitted_at or rules.users(filed.record.owners, sha256):
                        break
                    await self.remove(filed)
        await self._collect_briefly()

    async def _remove(self, reasons: dict[StoredFile, str]) -> int:
        """Returns the bytes freed. The journal hears first, so that no result vanishes without a reason."""
        if not reasons:
            return 0
        removals: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
        singly = []
        for file, reason in reasons.items():
            if (result := file.result) and reason and result.save:
                singly.append(ResultsRemoved(result.job, [], reason, [(result.index, result.save)]))
            elif result and reason and result.rank:
                member = result.index, result.number, result.rank
                singly.append(ResultsRemoved(result.job, [], reason, members=[member]))
            elif result and reason:
                removals[result.job, reason].append((result.index, result.number))
        # A deposed leader does not know the jobs that need a file now.
        await self._context.confirm()
        await asyncio.gather(
            *map(self._context.journal, singly),
            *(
                self._context.journal(ResultsRemoved(job, attempts[at : at + _REMOVALS_PER_RECORD], reason))
                for (job, reason), attempts in removals.items()
                for at in range(0, len(attempts), _REMOVALS_PER_RECORD)
            ),
        )
        freed = 0
        async with self.lock:
            # An upload may have been sent again meanwhile, or have got a new job.
            await self._list()
            rules, arriving = self.rules(), self._arriving()
            for file in reasons:
                now = self._listed.get(file.key)
                if (
                    now
                    and now.file.at == file.at
                    and file.key not in arriving
                    and rules.standing(file).may_go
                ):
                    await self.remove(now.filed)
                    freed += now.file.size_bytes
        return freed + await self.parts.collect(GRACE_S)

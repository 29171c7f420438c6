"""Knows which parts are stored, and removes those that no folder names.

Nothing counts references: they are read from the stored indexes, so a crash can only leave a part too many.
A removal is marked in the stream before the leader proves its lead, and reaches only what was stored before
that mark. A new leader that finds a mark first removes all unnamed parts itself. So it never builds on a
part that its predecessor, paused meanwhile, may yet remove.
"""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable

import anyio

from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.files.file_store import FileStore, part_footprint

# Gives the parts of every stored folder.
Named = Callable[[], Awaitable[Iterable[Collection[str]]]]


class Parts:
    """By their keys. One that a transfer has `claimed` stays, and so does one that it is still sending."""

    def __init__(
        self, store: FileStore, context: StoreContext, named: Named, arriving: Callable[[], Collection[str]]
    ) -> None:
        self.stored: set[str] = set()
        self.claimed: Counter[str] = Counter()
        self._store, self._confirm, self._named, self._arriving = store, context.confirm, named, arriving
        # Those that no folder is known to name, and when each was last of use.
        self._loose: dict[str, float] = {}
        # Those that are being looked for in the indexes, and those that were not found there.
        self._doubted: set[str] = set()
        self._doomed: set[str] = set()
        self._loaded_for: int | None = None
        self._loading, self._judging, self._removing = anyio.Lock(), anyio.Lock(), anyio.Lock()

    async def load(self) -> None:
        """Call before `claim` or a look at `stored`. It reads again if the stream may be a new one."""
        async with self._loading:
            if self._loaded_for == (provisions := self._store.provisions):
                return
            async with self._removing:
                self.stored = await self._store.part_keys() - self._doomed
            self._loose = dict.fromkeys(self.stored, time.monotonic())
            if await self._store.has_removal_mark():
                await self._doom(math.inf)
            self._loaded_for = provisions

    def claim(self, keys: Collection[str]) -> None:
        self.claimed.update(keys)
        self._doubted.difference_update(keys)

    def unclaim(self, keys: Collection[str], now_named: bool) -> None:
        now = time.monotonic()
        for key in keys:
            self.claimed[key] -= 1
            if not self.claimed[key]:
                del self.claimed[key]
            if now_named:
                self._loose.pop(key, None)
            elif key in self.stored:
                self._loose[key] = now

    async def missing(self, keys: Collection[str]) -> set[str]:
        """Claim them first. Those that it gives can then be stored."""
        await self.load()
        if not self._doomed.isdisjoint(keys):
            await self._remove_doomed()
        return set(keys) - self.stored

    def add(self, key: str) -> None:
        self.stored.add(key)
        self._loose[key] = time.monotonic()

    def release(self, keys: Iterable[str]) -> None:
        """A folder that named them is gone."""
        self._loose.update(dict.fromkeys(keys, -math.inf))

    async def collect(self, idle_s: float) -> int:
        """Remove the unnamed parts that were released, or idle for so long. Returns the bytes freed."""
        await self.load()
        await self._doom(time.monotonic() - idle_s)
        freed = sum(map(part_footprint, self._doomed))
        await self._remove_doomed()
        return freed

    async def _doom(self, idle_since: float) -> None:
        async with self._judging:
            arriving = self._arriving()
            self._doubted = {
                key
                for key, at in self._loose.items()
                if at <= idle_since and key not in self.claimed and key not in arriving
            }
            if not self._doubted:
                return
            # Taken first: a folder that is removed during the reading releases its parts again.
            judged = {key: self._loose.pop(key) for key in self._doubted}
            try:
                for keys in await self._named():
                    self._doubted.difference_update(keys)
            except BaseException:
                self._loose = judged | self._loose
                raise
            self._doomed |= self._doubted & self.stored
            self.stored -= self._doubted

    async def _remove_doomed(self) -> None:
        async with self._removing:
            if doomed := list(self._doomed):
                mark = await self._store.mark_removal()
                await self._confirm()
                await self._store.remove_parts(doomed, mark)
                self._doomed.difference_update(doomed)

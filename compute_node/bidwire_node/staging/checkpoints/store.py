"""Sends saves to where their job publishes, makes one the current save, and fetches it back."""

import contextlib
import operator
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.attempt_folder import result_of
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.checkpoints.saves_folder import Plan
from bidwire_node.staging.publishers import PUBLISHERS
from bidwire_node.staging.publishers.earlier import Earlier
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.checkpoint_manifest import read_manifest
from bidwire_shared.files.hash_cache import HashCache
from bidwire_shared.files.safe_paths import Entry, Listing
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.transfer import SUPERSEDED, NotSaved, OfferParts, Result, Round, Saved, location
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import clip

# A save's own name, and those of its draft and its mark.
_SAVE = re.compile(r"\.?(\d+)-(\d+)(?:-rank-(\d+))?(\.partial|\.complete)?")


def _is_save(compare: Callable[[tuple[int, int], tuple[int, int]], bool], result: Result, name: str) -> bool:
    found = _SAVE.fullmatch(name)
    if found is None or int(found[3] or 0) != result.rank:
        return False
    return compare((int(found[1]), int(found[2])), (result.number, result.save))


class Store:
    """For one attempt. `rules` have its task's rights. Failures are a `BidwireError` or an `OSError`."""

    def __init__(self, rules: AccessRules, plan: Plan) -> None:
        self._rules, self._publish, self._owner = rules, plan.staged.publish, plan.owner
        self._name = JobSpec(publish=self._publish).publisher
        self._publisher = PUBLISHERS[self._name]
        self._attempt = result_of(plan.identity)
        self._hashes = HashCache()
        # The address and the entries of the last save that was sent, and of the last that became current.
        self._sent = self._current = "", frozenset[Entry]()

    def result(self, save: int, number: int | None = None) -> Result:
        return replace(self._attempt, save=save, number=number or self._attempt.number)

    def _address(self, result: Result) -> str:
        if not self._rules.offers(self._name):
            raise InputError(f"the node does not offer the publisher {self._name}")
        self._publisher.check(self._rules, address := location(self._publish, result))
        return address

    async def send(self, save: int, listing: Listing) -> None:
        result, self._hashes = self.result(save), HashCache(self._hashes.hashes)
        # Only for one try: someone may have removed its files.
        (address, known), self._current = self._current, ("", frozenset())
        unchanged = frozenset(entry.name for entry in listing.entries if entry.stamp and entry in known)
        earlier = Earlier(self._hashes, address, unchanged)
        await self._publisher.publish(self._rules, listing, result, self._address(result), earlier)
        self._sent = self._address(result), frozenset(listing.entries)

    async def commit(self, save: int, at: float, size_bytes: int, advanced: bool) -> None:
        """Fails with the code `SUPERSEDED` once the task has a later attempt."""
        result = self.result(save)
        try:
            await self._rules.link.tell(Saved(result, at, size_bytes, advanced))
        except ClusterError as error:
            if error.code == SUPERSEDED:
                await self.discard(save)
            raise
        await self.note_current(save)

    async def offer(self, parts: OfferParts) -> Round:
        """Across nodes, this leads to the commit. Fails as that does."""
        return await self._rules.link.offer(parts)

    async def note_current(self, save: int) -> None:
        """Of the last one sent."""
        result, self._current = self.result(save), self._sent
        # Never a later one, however late this is: that may be current by now.
        await self._remove(result, partial(_is_save, operator.lt, result))

    async def discard(self, save: int) -> None:
        """Remove a save that was never reported, or was refused."""
        result = self.result(save)
        await self._remove(result, partial(_is_save, operator.eq, result))

    async def _remove(self, result: Result, is_unwanted: Callable[[str], bool]) -> None:
        try:
            await self._publisher.remove_saves(
                self._rules, self._address(result).rpartition("/")[0], is_unwanted
            )
        except (BidwireError, OSError) as error:
            log.warning("cannot remove a task's older saves", job=result.job, cause=str(error))

    async def tell_trouble(self, reason: str) -> None:
        with contextlib.suppress(BidwireError):
            await self._rules.link.tell(NotSaved(self._attempt, clip(reason)))

    def cached_as(self, result: Result) -> str:
        return f"checkpoint {self._owner} {location(self._publish, result)}"

    async def read(self, result: Result, take: Callable[[Listing], Awaitable[None]]) -> None:
        """Call `take` with the save's files, from the node's cache if that has them."""

        async def fetch(path: Path, _: IsCached) -> str:
            await self._publisher.fetch(self._rules, result, self._address(result), path)
            await in_thread(read_manifest, path.parent, path.name)
            return "whole"

        async with self._rules.cache.held(self._owner, self.cached_as(result), fetch, fixed=True) as path:
            await take(await in_thread(safe_paths.list_tree, path, {"": ""}))

    async def keep(self, result: Result, files: Path) -> None:
        """Move the files of a save into the cache, for a next attempt on this node."""

        async def move(path: Path, _: IsCached) -> str:
            files.rename(path)
            return "whole"

        async with self._rules.cache.held(self._owner, self.cached_as(result), move, fixed=True):
            pass

"""An input that the caller stored in the cluster. Its parts are cached by their content, for each owner."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.files.archive import Place
from bidwire_shared.files.folder_transfer import Cache, receive_folder
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.job import Input
from bidwire_shared.protocol.transfer import Upload


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    """A node that has had an upload from the same path is likely to have most of this one's parts."""
    surcharge = rules.surcharge(cached_as(rules, item.sha256))
    return surcharge / 2 if item.in_parts and rules.cache.has(cached_as(rules, item.source)) else surcharge


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    await receive_folder(rules.link, Upload(job, item.sha256), Place(*target), cache_of(rules))
    if item.in_parts:
        await note_cached(rules, item.source)


async def note_cached(rules: AccessRules, source: str) -> None:
    """For the bid, which knows an input's source and not its parts."""

    async def leave_empty(path: Path) -> None:
        path.touch()

    await cache_of(rules)(source, leave_empty, lambda _: None, 0)


def cache_of(rules: AccessRules) -> Cache:
    async def use(
        name: str, write: Callable[[Path], Awaitable[None]], read: Callable[[Listing], None], of_bytes: int
    ) -> None:
        async def fetch(path: Path, _: IsCached) -> str:
            await write(path)
            return name

        await rules.cache.use(rules.owner, cached_as(rules, name), fetch, read, True, of_bytes)

    return use


def cached_as(rules: AccessRules, name: str) -> str:
    return f"stored {rules.owner} {name}"

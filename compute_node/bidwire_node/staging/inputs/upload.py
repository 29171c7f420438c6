"""An input that the caller stored in the cluster. Its parts are cached by their content, for each owner."""

import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.errors import InputError
from bidwire_shared.files.archive import Place, Unpacker
from bidwire_shared.files.folder_transfer import Cache, receive_folder
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.job import Input
from bidwire_shared.protocol.transfer import CHUNK_BYTES, Get, Upload
from bidwire_shared.runtime.threads import briefly


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    """A node that has had an upload from the same path is likely to have most of this one's parts."""
    surcharge = rules.surcharge(cached_as(rules, item.sha256))
    return surcharge / 2 if item.in_parts and rules.cache.has(cached_as(rules, item.source)) else surcharge


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    upload = Upload(job, item.sha256)
    if item.in_parts:
        await receive_folder(rules.link, upload, Place(*target), cache_of(rules))
        await note_cached(rules, item.source)
        return

    async def download(path: Path, _: IsCached) -> str:
        with path.open("xb") as file:
            await rules.link.get(Get(upload), item.sha256, file.write)
        return item.sha256

    source = cached_as(rules, item.sha256)
    async with rules.cache.held(rules.owner, source, download, fixed=True, sha256=item.sha256) as archive:
        await briefly(_unpack, archive, Place(*target))


def _unpack(archive: Path, place: Place) -> None:
    with archive.open("rb") as file, contextlib.closing(Unpacker(place)) as unpacker:
        while block := file.read(CHUNK_BYTES):
            unpacker.feed(block)
        unpacker.finish()
    if unpacker.large:
        raise InputError("it is only a part of a folder")


async def note_cached(rules: AccessRules, source: str) -> None:
    """For the bid, which knows an input's source and not its parts."""

    async def leave_empty(path: Path, _: IsCached) -> str:
        path.touch()
        return source

    async with rules.cache.held(rules.owner, cached_as(rules, source), leave_empty, fixed=True):
        pass


def cache_of(rules: AccessRules) -> Cache:
    async def use(
        name: str, write: Callable[[Path], Awaitable[None]], read: Callable[[Listing], None], of_bytes: int
    ) -> None:
        async def fetch(path: Path, _: IsCached) -> str:
            await write(path)
            return name

        await rules.cache.use(rules.owner, cached_as(rules, name), fetch, read, True, of_bytes, name)

    return use


def cached_as(rules: AccessRules, name: str) -> str:
    return f"stored {rules.owner} {name}"

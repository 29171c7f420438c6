"""Brings tasks' outputs and checkpoints to this machine, for a page to list and download.

Unlike `get`, it does not tell the cluster that they are fetched, since it cannot know that a browser has
kept them. A large file in the cluster's own store comes only when it is asked for.
"""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from bidwire.client.channel import Channel
from bidwire.client.results import download_published
from bidwire.client.uploads import transfer_link
from bidwire_shared.files import safe_paths
from bidwire_shared.files.archive import LargeEntry, Place
from bidwire_shared.files.checkpoint_manifest import MANIFEST
from bidwire_shared.files.folder_transfer import receive_small_files
from bidwire_shared.files.s3 import S3
from bidwire_shared.protocol.transfer import GetPart, Result
from bidwire_shared.protocol.views import JobStatus
from bidwire_shared.runtime.threads import in_thread

_KEPT = 8
_CONTENT = "content"


class StoredFolder:
    """`sizes` has its plain files by name. Links are left out, so none is ever followed."""

    def __init__(self, channel: Channel, result: Result, root: Path) -> None:
        self._channel, self._result, self.root = channel, result, root
        self.sizes: dict[str, int] = {}
        self.programs: set[str] = set()
        self.readers = 0
        self._small: dict[str, safe_paths.Entry] = {}
        self._large: dict[str, LargeEntry] = {}
        self._loading = asyncio.Lock()
        self._is_loaded = False

    async def load(self, job: JobStatus, node: str) -> None:
        async with self._loading:
            if self._is_loaded:
                return
            content = self.root / _CONTENT
            await in_thread(safe_paths.remove_tree, content)
            content.mkdir()
            if job.spec.publisher == "cluster":
                async with contextlib.aclosing(transfer_link(self._channel)) as link:
                    large = await receive_small_files(link, self._result, Place.at(content))
                self._large = {_shown(each.name.removeprefix(f"{_CONTENT}/")): each for each in large}
            else:
                await download_published(S3(), job, self._result, node, content)
            listing = await in_thread(safe_paths.list_tree, content, {"": ""})
            self._small = {_shown(e.name): e for e in listing.entries if e.kind in ("file", "program")}
            sizes = {name: each.size for name, each in self._small.items()}
            sizes |= {name: each.part.size for name, each in self._large.items()}
            self.sizes = dict(sorted(sizes.items()))
            self.programs = {name for name, each in self._small.items() if each.kind == "program"}
            self.programs |= {name for name, each in self._large.items() if each.program}
            if self._result.save:
                self.sizes.pop(MANIFEST, None)
            self._is_loaded = True

    async def read(self, name: str) -> AsyncIterator[bytes]:
        if small := self._small.get(name):
            file = safe_paths.open_file(self.root / _CONTENT, small.source)
        else:
            file = tempfile.TemporaryFile(dir=self.root)  # noqa: SIM115
        with file:
            if large := self._large.get(name):
                part = large.part
                async with contextlib.aclosing(transfer_link(self._channel)) as link:
                    await link.get(
                        GetPart(self._result, sha256=part.sha256, size=part.size), part.sha256, file.write
                    )
                file.seek(0)
            while block := await in_thread(file.read, safe_paths.BLOCK_BYTES):
                yield block


class StoredFolders:
    """Keeps the last few."""

    def __init__(self, channel: Channel, folder: Path) -> None:
        self._channel, self._folder = channel, folder
        self._kept: dict[Result, StoredFolder] = {}

    @contextlib.asynccontextmanager
    async def open(self, job: JobStatus, result: Result, node: str) -> AsyncIterator[StoredFolder]:
        found = self._kept.pop(result, None)
        found = found or StoredFolder(self._channel, result, Path(tempfile.mkdtemp(dir=self._folder)))
        self._kept[result] = found
        found.readers += 1
        try:
            unused = [key for key, each in list(self._kept.items())[:-_KEPT] if not each.readers]
            for old in [self._kept.pop(key) for key in unused]:
                await in_thread(safe_paths.remove_tree, old.root)
            await found.load(job, node)
            yield found
        finally:
            found.readers -= 1


def _shown(name: str) -> str:
    """JSON cannot hold a name that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")

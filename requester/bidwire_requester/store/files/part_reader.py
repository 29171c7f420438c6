"""Finds a part for someone who may read a folder, if that folder has it."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

import anyio

from bidwire_requester.store.files.file_store import Filed, FileStore
from bidwire_shared.protocol.transfer import Result, Upload

# Of the folders that were read last, besides the very last.
_REMEMBERED_PARTS = 200_000
_REMEMBERED_RECORDS = 1000


class PartReader:
    def __init__(self, store: FileStore, find: Callable[[Upload | Result], Awaitable[Filed | None]]) -> None:
        self._store, self._find = store, find
        self._folders: OrderedDict[Upload | Result, frozenset[str]] = OrderedDict()
        self._remembered = 0
        self._records: dict[str, Filed] = {}
        self._reading = anyio.Lock()

    async def find(self, file: Upload | Result, key: str, chunk: int) -> Filed | None:
        """A part's record is looked up for its first chunk, and serves for the others."""
        if key not in self._folders.get(file, ()):
            async with self._reading:
                if key not in self._folders.get(file, ()):
                    await self._read_index(file)
        if key not in self._folders.get(file, ()):
            return None
        self._folders.move_to_end(file)
        if chunk and (filed := self._records.get(key)):
            return filed
        if (filed := await self._store.find(key, to_serve=True)) and filed.record.draft:
            if len(self._records) >= _REMEMBERED_RECORDS:
                self._records.clear()
            self._records[key] = filed
        return filed

    async def _read_index(self, file: Upload | Result) -> None:
        filed = await self._find(file)
        keys = frozenset(await self._store.parts_of(filed.record) if filed else ())
        self._remembered -= len(self._folders.pop(file, ()))
        while self._remembered > _REMEMBERED_PARTS:
            self._remembered -= len(self._folders.popitem(last=False)[1])
        if keys:
            self._folders[file] = keys
            self._remembered += len(keys)

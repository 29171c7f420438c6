"""Turns a listed folder into what the cluster stores: one small archive, or an index and its parts.

Each large file is a part. The other entries go into packs, so that many small files cost few messages.
Where a pack ends depends on the entries there and not on those before, so a change touches a pack or two.
The entries are in `pack_order`, so a reader finds one subfolder without reading every pack.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from bidwire_shared.files import safe_paths
from bidwire_shared.files.archive import PACK_MAGIC, Archive, entry_bytes, pack_order
from bidwire_shared.files.hash_cache import HashCache
from bidwire_shared.files.index import Index, Part
from bidwire_shared.files.safe_paths import Entry, Listing
from bidwire_shared.protocol.transfer import CHUNK_BYTES

# Other values would give other parts, and so store everything once more.
LARGE_BYTES = 256 * 1024
_USUAL_PACK_BYTES = 393_209
# An archive up to this size is read once, and held until it is sent.
_HELD_BYTES = 32 * 1024


class Content(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, start: int, size: int) -> bytes: ...


class Packed(NamedTuple):
    """`top` is the index of the `parts`, which are in its order. Without any, it is the folder's archive."""

    top: Content
    sha256: str
    parts: list[tuple[Part, Content]]

    @property
    def size(self) -> int:
        return self.top.size + sum(part.size for part, _ in self.parts)


class _LargeFile(NamedTuple):
    root: Path
    entry: Entry

    @property
    def size(self) -> int:
        return self.entry.size

    def read(self, start: int, size: int) -> bytes:
        return b"".join(safe_paths.blocks(self.root, self.entry, start, start + size))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in safe_paths.blocks(self.root, self.entry):
            digest.update(block)
        return digest.hexdigest()


class InMemory(NamedTuple):
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, start: int, size: int) -> bytes:
        return self.data[start : start + size]


def pack_folder(listing: Listing, cache: HashCache | None = None) -> Packed:
    """Hashes what `cache` does not know, and keeps next to no content in memory. Blocks."""
    may_fit = sum(entry.size for entry in listing.entries) <= CHUNK_BYTES
    if may_fit and (whole := Archive(listing)).size <= CHUNK_BYTES:
        if whole.size > _HELD_BYTES:
            return Packed(whole, whole.sha256(), [])
        data = whole.read(0, whole.size)
        return Packed(InMemory(data), hashlib.sha256(data).hexdigest(), [])
    packs: dict[Part, Content] = {}
    files: dict[Part, Content] = {}
    for entries in _groups(sorted(listing.entries, key=lambda entry: pack_order(entry.name))):
        large = {}
        for entry in entries:
            if entry.size >= LARGE_BYTES:
                file = _LargeFile(listing.root, entry)
                sha256 = cache.of_file(listing.root, entry, file.sha256) if cache else file.sha256()
                large[entry.name] = sha256
                files[Part(sha256, entry.size)] = file
        pack = Archive(listing._replace(entries=entries), large)
        # By the large files' hashes, which may change while their status seems the same.
        form = PACK_MAGIC + "".join(large.values()).encode()
        sha256 = cache.of_entries(entries, pack.sha256, form) if cache else pack.sha256()
        packs[Part(sha256, pack.size)] = pack
    index = Index(list(packs), list(files)).encode()
    return Packed(InMemory(index), hashlib.sha256(index).hexdigest(), [*packs.items(), *files.items()])


def _groups(entries: list[Entry]) -> Iterator[list[Entry]]:
    """The entries of each pack, which fits one chunk."""
    start, size = 0, len(PACK_MAGIC)
    for at, entry in enumerate(entries):
        adds = entry_bytes(entry, entry.size >= LARGE_BYTES)
        starts_pack = zlib.crc32(os.fsencode(entry.name)) % _USUAL_PACK_BYTES < adds
        if at > start and (starts_pack or size + adds > CHUNK_BYTES):
            yield entries[start:at]
            start, size = at, len(PACK_MAGIC)
        size += adds
    yield entries[start:]

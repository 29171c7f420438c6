"""The archive in which files travel. The same names, contents and executable bits give the same bytes.

After `MAGIC`, each entry is its kind (1 byte), the lengths of its name (2) and content (8), the name, and
the content or a link's target. Unlike tar, it cannot express an owner, a time, a device or a hard link.
"""

import bisect
import hashlib
import itertools
import os
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Entry, Kind, Listing
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

MAGIC = b"bidwire archive 1\n"
_HEAD = struct.Struct(">cHQ")
_CODES: dict[Kind, bytes] = {"folder": b"d", "file": b"f", "program": b"x", "link": b"l"}
_MAX_PATH_BYTES = 4095


class Archive:
    """Reads as an archive of the listed files, from any offset, without a copy of them on disk."""

    def __init__(self, listing: Listing) -> None:
        self._root, self._entries = listing.root, listing.entries
        sizes = (len(_head(entry)) + entry.size for entry in self._entries)
        self._starts = array("q", itertools.accumulate(sizes, initial=len(MAGIC)))
        self.size = self._starts[-1]

    def read(self, start: int, size: int) -> bytes:
        return b"".join(self._pieces(start, min(start + size, self.size)))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for piece in self._pieces(0, self.size):
            digest.update(piece)
        return digest.hexdigest()

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        yield MAGIC[start:stop]
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        for position in range(first, bisect.bisect_left(self._starts, stop)):
            entry, at = self._entries[position], self._starts[position]
            head = _head(entry)
            yield head[max(start - at, 0) : stop - at]
            at += len(head)
            if entry.size and stop > at:
                yield from safe_paths.blocks(self._root, entry, max(start - at, 0), stop - at)


def _head(entry: Entry) -> bytes:
    name, target = os.fsencode(entry.name), os.fsencode(entry.source) if entry.kind == "link" else b""
    if len(name) > _MAX_PATH_BYTES:
        raise InputError(f"the path {quoted(entry.name)} is longer than {_MAX_PATH_BYTES} bytes")
    return _HEAD.pack(_CODES[entry.kind], len(name), entry.size + len(target)) + name + target


def content_digest(listing: Listing) -> str:
    """A hash of the names and contents alone."""
    entries = [entry._replace(kind="file") if entry.kind == "program" else entry for entry in listing.entries]
    return Archive(listing._replace(entries=entries)).sha256()


class Unpacker:
    """Writes an archive, fed in pieces of any size, at `target`. Raises `InputError` for a bad one."""

    def __init__(self, target: Path) -> None:
        self._root, self._target = target.parent, target.name
        self._unread = b""
        self._begun = False
        self._entries = 0
        self._file: BinaryIO | None = None
        self._left = 0

    def feed(self, data: bytes) -> None:
        rest = memoryview(self._unread + data)
        while rest and (taken := self._write(rest) if self._file else self._start(rest)):
            checkpoint()
            rest = rest[taken:]
        self._unread = bytes(rest)

    def finish(self) -> None:
        if self._file or self._unread or not self._entries:
            raise InputError("the archive is cut short")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, data: memoryview) -> int:
        assert self._file
        taken = self._file.write(data[: self._left])
        self._left -= taken
        if not self._left:
            self.close()
        return taken

    def _start(self, data: memoryview) -> int:
        """Begin the next entry. Returns how much that took, which is nothing until its head is all there."""
        if not self._begun:
            if not MAGIC.startswith(data[: len(MAGIC)]):
                raise InputError("it is not an archive that this version of Bidwire reads")
            self._begun = len(data) >= len(MAGIC)
            return len(MAGIC) if self._begun else 0
        if len(data) < _HEAD.size:
            return 0
        code, name_bytes, size = _HEAD.unpack_from(data)
        link_bytes: int = size if code == b"l" else 0
        if code not in _CODES.values() or max(name_bytes, link_bytes) > _MAX_PATH_BYTES:
            raise InputError("the archive is damaged")
        name_end: int = _HEAD.size + name_bytes
        if len(data) < name_end + link_bytes:
            return 0
        self._entries += 1
        if self._entries > safe_paths.MAX_ENTRIES:
            raise InputError(f"the archive has more than {safe_paths.MAX_ENTRIES:,} files")
        name = os.fsdecode(bytes(data[_HEAD.size : name_end]))
        if name != safe_paths.plain_name(name) or (code == b"l" and not name):
            raise InputError(f"the archive's entry {quoted(name, 200)} leads out of its folder")
        if code == b"l":
            target = os.fsdecode(bytes(data[name_end : name_end + link_bytes]))
            safe_paths.create_link(self._root / self._target, name, target)
        elif code == b"d":
            safe_paths.make_folder(self._root, safe_paths.joined(self._target, name))
        else:
            self._file = safe_paths.create_file(
                self._root, safe_paths.joined(self._target, name), code == b"x"
            )
            self._left = size
            if not size:
                self.close()
        return name_end + link_bytes

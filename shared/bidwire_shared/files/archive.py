"""The archive in which files travel. The same names, contents and executable bits give the same bytes.

After `MAGIC`, each entry is its kind (1 byte), the lengths of its name (2) and content (8), the name, and
the content or a link's target. Unlike tar, it cannot express an owner, a time, a device or a hard link.

A pack starts with `PACK_MAGIC`, and has two more kinds: a large file's entry holds its hash (32) as content.
"""

import bisect
import hashlib
import itertools
import os
import posixpath
import struct
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.index import Part
from bidwire_shared.files.safe_paths import Entry, Kind, Listing
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

MAGIC = b"bidwire archive 1\n"
PACK_MAGIC = b"bidwire packing 1\n"
_HEAD = struct.Struct(">cHQ")
_CODES: dict[Kind, bytes] = {"folder": b"d", "file": b"f", "program": b"x", "link": b"l"}
_LARGE_CODES = (b"F", b"X")
_HASH_BYTES = 32
_MAX_PATH_BYTES = 4095


class Archive:
    """Reads as an archive of the listed files, from any offset, without a copy of them on disk.

    With `large`, which has the hashes of the files to leave out by their names, it is a pack.
    """

    def __init__(self, listing: Listing, large: Mapping[str, str] | None = None) -> None:
        self._root, self._entries = listing.root, listing.entries
        self._magic, self._large = MAGIC if large is None else PACK_MAGIC, large or {}
        sizes = (entry_bytes(entry, entry.name in self._large) for entry in self._entries)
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
        yield self._magic[start:stop]
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        for position in range(first, bisect.bisect_left(self._starts, stop)):
            entry, at = self._entries[position], self._starts[position]
            head = _head(entry, sha256 := self._large.get(entry.name))
            yield head[max(start - at, 0) : stop - at]
            at += len(head)
            if entry.size and stop > at and not sha256:
                yield from safe_paths.blocks(self._root, entry, max(start - at, 0), stop - at)


def entry_bytes(entry: Entry, is_large: bool) -> int:
    """How much of an archive it takes."""
    if len(name := os.fsencode(entry.name)) > _MAX_PATH_BYTES:
        raise InputError(f"the path {quoted(entry.name)} is longer than {_MAX_PATH_BYTES} bytes")
    content = len(os.fsencode(entry.source)) if entry.kind == "link" else entry.size
    return _HEAD.size + len(name) + (_HASH_BYTES if is_large else content)


def _head(entry: Entry, sha256: str | None) -> bytes:
    name, code = os.fsencode(entry.name), _CODES[entry.kind]
    if sha256:
        return _HEAD.pack(code.upper(), len(name), entry.size) + name + bytes.fromhex(sha256)
    target = os.fsencode(entry.source) if entry.kind == "link" else b""
    return _HEAD.pack(code, len(name), entry.size + len(target)) + name + target


def pack_order(name: str) -> bytes:
    """A key that puts each folder right before all that is in it."""
    return os.fsencode(name).replace(b"/", b"\0")


def first_name(pack: bytes) -> str:
    start = len(PACK_MAGIC) + _HEAD.size
    if len(pack) < start:
        raise InputError("the archive is cut short")
    return os.fsdecode(pack[start : start + _HEAD.unpack_from(pack, len(PACK_MAGIC))[1]])


def no_such_part(path: str) -> InputError:
    return InputError(f"the result has no {quoted(path, 200)}", "not_found")


def content_digest(listing: Listing) -> str:
    """A hash of the names and contents alone."""
    entries = [entry._replace(kind="file") if entry.kind == "program" else entry for entry in listing.entries]
    return Archive(listing._replace(entries=entries)).sha256()


class Place(NamedTuple):
    """Below `root`, a folder's content goes at `name`, and a single file at `file_name`."""

    root: Path
    name: str
    file_name: str

    @classmethod
    def at(cls, path: Path) -> "Place":
        return cls(path.parent, path.name, path.name)


class LargeEntry(NamedTuple):
    """`name` is below the place's root."""

    name: str
    program: bool
    part: Part


class Unpacker:
    """Writes an archive or a pack, fed in pieces of any size. Raises `InputError` for a bad one.

    The `large` files are left for the caller to write. With `only`, it writes that file or folder as if it
    were the whole. For each link that leads out of it, `outside` has what the caller should bring, and where.
    """

    def __init__(self, place: Place, only: str = "") -> None:
        self.large: list[LargeEntry] = []
        self.outside: list[tuple[str, Place]] = []
        self.begun = False
        # Those that it has read, and those of them that were wanted.
        self.entries = self.taken = 0
        self._place, self._only = place, only
        self._unread = b""
        self._file: BinaryIO | None = None
        self._left = 0

    def feed(self, data: bytes) -> None:
        rest = memoryview(self._unread + data)
        while rest and (taken := self._write(rest) if self._left else self._start(rest)):
            checkpoint()
            rest = rest[taken:]
        self._unread = bytes(rest)

    def finish(self) -> None:
        if self._left or self._unread or not self.entries:
            raise InputError("the archive is cut short")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, data: memoryview) -> int:
        taken = self._file.write(data[: self._left]) if self._file else min(len(data), self._left)
        self._left -= taken
        if not self._left:
            self.close()
        return taken

    def _start(self, data: memoryview) -> int:
        """Begin the next entry. Returns how much that took, which is nothing until its head is all there."""
        if not self.begun:
            if not any(magic.startswith(data[: len(magic)]) for magic in (MAGIC, PACK_MAGIC)):
                raise InputError("it is not an archive that this version of Bidwire reads")
            self.begun = len(data) >= len(MAGIC)
            return len(MAGIC) if self.begun else 0
        if len(data) < _HEAD.size:
            return 0
        code, name_bytes, size = _HEAD.unpack_from(data)
        tail_bytes: int = size if code == b"l" else _HASH_BYTES * (code in _LARGE_CODES)
        if code not in (*_CODES.values(), *_LARGE_CODES) or max(name_bytes, tail_bytes) > _MAX_PATH_BYTES:
            raise InputError("the archive is damaged")
        name_end: int = _HEAD.size + name_bytes
        if len(data) < name_end + tail_bytes:
            return 0
        self.entries += 1
        if self.entries > safe_paths.MAX_ENTRIES:
            raise InputError(f"the archive has more than {safe_paths.MAX_ENTRIES:,} files")
        name = os.fsdecode(bytes(data[_HEAD.size : name_end]))
        if name != safe_paths.plain_name(name) or (code == b"l" and not name):
            raise InputError(f"the archive's entry {quoted(name, 200)} leads out of its folder")
        tail = bytes(data[name_end : name_end + tail_bytes])
        if code == b"l" and self._only and (elsewhere := self._leads_out(name, os.fsdecode(tail))):
            self.outside.append(elsewhere)
            self.taken += 1
        elif (own := _below(self._only, name)) is not None:
            self._create(code, own, size, tail)
            self.taken += 1
        elif code in (b"f", b"x"):
            self._left = size
        return name_end + tail_bytes

    def _leads_out(self, name: str, target: str) -> tuple[str, Place] | None:
        there = posixpath.normpath(posixpath.join("/", posixpath.dirname(name), target)).lstrip("/")
        if (rest := _below(name, self._only)) is not None:
            return safe_paths.joined(there, rest), self._place
        if (own := _below(self._only, name)) is None or _below(self._only, there) is not None:
            return None
        path = safe_paths.joined(self._place.name, own)
        return there, Place(self._place.root, path, path)

    def _create(self, code: bytes, name: str, size: int, tail: bytes) -> None:
        root, folder, file_name = self._place
        path = safe_paths.joined(folder, name) if name or code == b"d" else file_name
        if code == b"l":
            safe_paths.create_link(root, name, os.fsdecode(tail), folder)
        elif code == b"d":
            safe_paths.make_folder(root, path)
        elif code in _LARGE_CODES:
            self.large.append(LargeEntry(path, code == b"X", Part(tail.hex(), size)))
        else:
            self._file, self._left = safe_paths.create_file(root, path, code == b"x"), size
            if not size:
                self.close()


def _below(folder: str, name: str) -> str | None:
    """The rest of the name, if it is the folder's or of something in it."""
    if not folder:
        return name
    return name[len(folder) + 1 :] if f"{name}/".startswith(f"{folder}/") else None

"""The index of a folder that is stored in parts, each of which is named by its content.

After `MAGIC` come the number of packs (4 bytes), and each part's hash (32) and size (8), the packs first.
"""

import struct
from typing import NamedTuple

from bidwire_shared.errors import InputError
from bidwire_shared.files.safe_paths import MAX_ENTRIES
from bidwire_shared.wire import MAX_AMOUNT

MAGIC = b"bidwire index 1\n"
_COUNT, _PART = struct.Struct(">I"), struct.Struct(">32sQ")
_START = len(MAGIC) + _COUNT.size
MAX_INDEX_BYTES = _START + 2 * MAX_ENTRIES * _PART.size


class Part(NamedTuple):
    sha256: str
    size: int


class Index(NamedTuple):
    """A pack is an archive of some of the folder's entries. `files` are the large files that packs name."""

    packs: list[Part]
    files: list[Part]

    @property
    def parts(self) -> list[Part]:
        return self.packs + self.files

    def encode(self) -> bytes:
        parts = b"".join(_PART.pack(bytes.fromhex(part.sha256), part.size) for part in self.parts)
        return MAGIC + _COUNT.pack(len(self.packs)) + parts


def decode_index(data: bytes) -> Index:
    if not data.startswith(MAGIC):
        raise InputError("it is not an index that this version of Bidwire reads")
    if len(data) > _START and not (len(data) - _START) % _PART.size:
        (packs,) = _COUNT.unpack_from(data, len(MAGIC))
        parts = [Part(digest.hex(), size) for digest, size in _PART.iter_unpack(data[_START:])]
        if 0 < packs <= len(parts) and all(0 < part.size <= MAX_AMOUNT for part in parts):
            return Index(parts[:packs], parts[packs:])
    raise InputError("the folder's index is damaged")

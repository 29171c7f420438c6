"""Keeps the hashes of each large upload's parts in BIDWIRE_HOME, from one command to the next.

They only save time, so a file that cannot be read or written is passed over.
"""

import contextlib
import hashlib
import os
import time
from pathlib import Path

import msgspec

from bidwire.home.folder import home, private_folder
from bidwire_shared.errors import ClusterError
from bidwire_shared.files.hash_cache import HashCache
from bidwire_shared.files.packing import Packed, pack_folder
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.wire import MALFORMED, encode

_FOLDER = "hashes-1"
_UNUSED_S = 30 * 86400


def pack_with_known_hashes(source: str, listing: Listing) -> Packed:
    """Blocks."""
    path, known = _path_for(source), {}
    with contextlib.suppress(OSError, *MALFORMED):
        known = msgspec.msgpack.decode(path.read_bytes(), type=dict[bytes, bytes])
    packed = pack_folder(listing, cache := HashCache(known))
    if cache.hashes:
        with contextlib.suppress(OSError, ClusterError):
            partial = private_folder(path.parent) / f"partial-{os.urandom(8).hex()}"
            partial.write_bytes(encode(cache.hashes))
            partial.replace(path)
            for other in path.parent.iterdir():
                if other.stat().st_mtime < time.time() - _UNUSED_S:
                    other.unlink()
    return packed


def forget_hashes(source: str) -> None:
    with contextlib.suppress(OSError):
        _path_for(source).unlink()


def _path_for(source: str) -> Path:
    return home() / _FOLDER / hashlib.sha256(os.fsencode(source)).hexdigest()[:32]

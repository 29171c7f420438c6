"""A file that holds a little of the head's disk, and is removed when the cluster needs that space.

With it the cluster can start, and can record a `cancel` or an `rm`, on a disk that something has filled.
"""

import contextlib
import os
import shutil
from pathlib import Path

from bidwire_shared.runtime.disk import is_disk_full, reserve_bytes

_BLOCK_BYTES = 2**16
_LEAST_BYTES, _MOST_BYTES = 2 * 2**20, 8 * 2**20
# The largest message, and a little more.
_NEEDED_BYTES = 2**20 + _BLOCK_BYTES


def hold_spare_space(folder: Path) -> None:
    """Make it, unless it is there or the disk can hardly spare it."""
    path = folder / "ballast"
    with contextlib.suppress(OSError):
        if not path.exists():
            disk = shutil.disk_usage(folder)
            size = min(max(reserve_bytes(disk.total) // 2, _LEAST_BYTES), _MOST_BYTES)
            if disk.free > 4 * size:
                _write(path, size)


def make_room(folder: Path) -> bool:
    """Whether the disk takes writes, if need be without the spare file."""
    if _has_room(folder):
        return True
    with contextlib.suppress(OSError):
        (folder / "ballast").unlink()
    return _has_room(folder)


def _has_room(folder: Path) -> bool:
    """By trial, since a quota or a lack of inodes does not show in the free space."""
    path = folder / "ballast.trial"
    try:
        _write(path, _NEEDED_BYTES)
        path.unlink()
    except OSError as error:
        return not is_disk_full(error)
    return True


def _write(path: Path, size: int) -> None:
    try:
        with path.open("wb") as file:
            for _ in range(size // _BLOCK_BYTES):
                file.write(os.urandom(_BLOCK_BYTES))  # A file system may compress zeros to nothing.
    except OSError:
        path.unlink(missing_ok=True)
        raise

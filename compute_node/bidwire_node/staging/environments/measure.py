"""Measures a folder, and tells whether its files have changed. It follows no link."""

import contextlib
import os
import stat
import zlib
from pathlib import Path
from typing import NamedTuple

from bidwire_shared.runtime.threads import checkpoint


class Measure(NamedTuple):
    size: int
    fingerprint: int


def measure(folder: Path, with_bytecode: bool = True) -> Measure:
    """Blocks."""
    size = fingerprint = 0
    ahead = [(str(folder), False)]
    while ahead:
        checkpoint()
        path, is_bytecode = ahead.pop()
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                found = entry.stat(follow_symlinks=False)
                size += found.st_blocks * 512
                if stat.S_ISDIR(found.st_mode):
                    # Python and Numba write there as they go.
                    if with_bytecode or entry.name != "__pycache__":
                        ahead.append((entry.path, is_bytecode or entry.name == "__pycache__"))
                elif not is_bytecode:
                    fingerprint += _stamp(entry.path, found)
    # The Python that an environment links to may be upgraded or removed.
    with contextlib.suppress(OSError):
        fingerprint += _stamp("", os.stat(folder / "bin/python"))
    return Measure(size, fingerprint)


def _stamp(path: str, found: os.stat_result) -> int:
    return zlib.crc32(os.fsencode(f"{path} {found.st_mode} {found.st_size} {found.st_mtime_ns}"))

"""Remembers the hashes of files by their status, so that those which have not changed are not read again.

Every write moves a file's change time, which no program can set. But a write in the same tick of the file
system's clock as the last one does not. So a hash counts only if the reading began a tick after the status
was taken. That needs no agreement between a file server's clock and ours, short of an hour.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bidwire_shared.files.safe_paths import Entry, changed_ns, open_file

_FINE_TICK_S = 0.05
# FAT counts in two seconds, and exFAT in hundredths.
_COARSE_TICK_S = 2.1
_COARSE_UNIT_NS = 10**7
# A file this old by our clock is taken to be past its tick.
_OLD_NS = 3600 * 10**9
# Reading this much again would take longer than waiting out a fine tick.
_WORTH_A_WAIT_BYTES = 16 * 2**20


class HashCache:
    """Make one after the files were listed, from the `hashes` of the last one. Those are all that it used."""

    def __init__(self, earlier: dict[bytes, bytes] | None = None) -> None:
        self.hashes: dict[bytes, bytes] = {}
        self._earlier, self._listed_at = earlier or {}, time.monotonic()

    def of_file(self, root: Path, entry: Entry, compute: Callable[[], str]) -> str:
        def flush_and_compute() -> str:
            # A write through a memory map moves the times only if its page has been flushed since the last.
            if _tick_s(entry):
                with contextlib.suppress(OSError), open_file(root, entry.source) as file:
                    os.fsync(file)
            return compute()

        return self.of_entries([entry], flush_and_compute, b"file")

    def of_entries(self, entries: Sequence[Entry], compute: Callable[[], str], form: bytes) -> str:
        """What `compute` gives for these entries. `form` tells apart the ways to compute it. Blocks."""
        key = hashlib.sha256(form + b"".join(map(_describe, entries))).digest()[:16]
        if known := self._earlier.get(key):
            self.hashes[key] = known
            return known.hex()
        ready_at = self._listed_at + max(_tick_s(entry) for entry in entries)
        if sum(entry.size for entry in entries) >= _WORTH_A_WAIT_BYTES:
            time.sleep(min(max(ready_at - time.monotonic(), 0), _FINE_TICK_S))
        counts = time.monotonic() >= ready_at
        sha256 = compute()
        if counts:
            self.hashes[key] = bytes.fromhex(sha256)
        return sha256


def _describe(entry: Entry) -> bytes:
    return os.fsencode(f"{entry.name}\0{entry.kind}\0{entry.size}\0{entry.source}\0") + entry.stamp


def _tick_s(entry: Entry) -> float:
    if not entry.stamp or (changed := changed_ns(entry)) < time.time_ns() - _OLD_NS:
        return 0
    return _FINE_TICK_S if changed % _COARSE_UNIT_NS else _COARSE_TICK_S

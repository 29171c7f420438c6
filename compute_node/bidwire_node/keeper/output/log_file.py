"""Copies one output stream of a task from its pipe to a file, and holds the task back when it cannot.

The agent frees the part of the file that the cluster has stored, and notes how much in its first bytes.
"""

import errno
import os
import re
from collections.abc import Sequence

from bidwire_node.keeper.output.masking import Masker
from bidwire_node.keeper.streams.consoles import Screen
from bidwire_shared.model.units import format_size
from bidwire_shared.runtime.disk import is_disk_full, reserve_bytes

# The agent frees a file in steps of this size, so a smaller one has no note.
FREEING_STEP_BYTES = 1 << 20

_READ_BYTES = 1 << 16
_MAX_TAIL_BYTES = 1 << 20
# More than a pipe holds. The bound is for a process outside the task that was handed the pipe.
_LAST_READS = 64
_LEAST_BACKLOG_BYTES, _MOST_BACKLOG_BYTES = 2 * FREEING_STEP_BYTES, 1 << 30
_SHIPPED_NOTE = re.compile(rb"\0bidwire 1 shipped (\d{20})\n")


def shipped_note(size: int) -> bytes:
    return b"\0bidwire 1 shipped %020d\n" % size


def read_shipped(file: int) -> int:
    """How many of a log's first bytes the cluster has stored. The file may no longer have those."""
    note = _SHIPPED_NOTE.match(os.pread(file, len(shipped_note(0)), 0))
    return int(note[1]) if note else 0


class Log:
    """`size` is what was written to the file, and `lost` counts the task's bytes that were left out of it.

    `failure` is why the file could not be written, after which none is. While it is `blocked`, by a full
    disk or by too much that waits to be shipped, the pipe is not read: call `pump` again after a while.
    If the pipe is a terminal, its `screen` is shown all that is read, and may block it too.
    """

    def __init__(
        self, pipe: int, path: str, limit_bytes: int, hashed: bool = False, secrets: Sequence[str] = ()
    ) -> None:
        self.pipe = pipe
        self.size = self.lost = 0
        self.blocked = False
        self.screen: Screen | None = None
        self.failure: OSError | None = None
        self._path = path
        self._limit = limit_bytes
        self._file = -1
        self._unwritten = b""
        self._check_at = _LEAST_BACKLOG_BYTES
        self._last_reads = _LAST_READS
        self._past_limit = 0
        self._tail = bytearray()
        self._masker = Masker(secrets) if secrets else None
        self._hash = None
        if hashed:
            # It loads OpenSSL, which most keepers never need.
            import hashlib

            self._hash = hashlib.sha256()

    @property
    def sha256(self) -> str | None:
        return self._hash.hexdigest() if self._hash else None

    def pump(self) -> bool | None:
        """Copy one chunk, so that no task starves the others. False at the end, None if there is none yet."""
        self.blocked = not self._flush() or self._is_far_ahead() or bool(self.screen and self.screen.is_full)
        if self.blocked:
            return None
        copied = self._read()
        self.blocked = not self._flush()
        return copied

    def add(self, chunk: bytes) -> None:
        """As if the task had printed it. The next `pump` writes it."""
        if self.screen:
            self.screen.show(chunk)
        self._take(self._masker.mask(chunk) if self._masker else chunk)

    def drain(self) -> bool:
        """Take what an ended task left in the pipe. False if the disk is full: call it again later."""
        while self._flush():
            if not self._last_reads:
                return True
            self._read_last()
        return False

    def close(self) -> None:
        """Complete the file. What the disk has no room for now is lost."""
        if not self.drain():
            self.failure = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.drain()
        os.close(self.pipe)
        if self._file >= 0:
            try:
                os.close(self._file)
            except OSError as error:
                self.failure = error

    def _read(self) -> bool | None:
        try:
            chunk = os.read(self.pipe, _READ_BYTES)
        except BlockingIOError:
            return None
        if not chunk:
            return False
        self.add(chunk)
        return True

    def _take(self, chunk: bytes) -> None:
        if self._hash:
            self._hash.update(chunk)
        if not self._past_limit:
            room = self._limit - self.size - len(self._unwritten)
            self._unwritten += chunk[:room]
            if not (chunk := chunk[room:]):
                return
            self._unwritten += (
                f"\n[bidwire: output truncated at the limit of {format_size(self._limit)}; "
                "its last part follows when the task ends]\n".encode()
            )
        self._past_limit += len(chunk)
        self._tail += chunk
        del self._tail[: max(0, len(self._tail) - min(_MAX_TAIL_BYTES, self._limit // 4))]

    def _read_last(self) -> None:
        self._last_reads = self._last_reads - 1 if self._read() else 0
        if self._masker and not self._last_reads:
            self._take(self._masker.mask(b""))
        if self._past_limit and not self._last_reads:
            left_out = self._past_limit - len(self._tail)
            self._unwritten += b"[bidwire: %d bytes left out]\n" % left_out + self._tail
            # Even with nothing left out, the notes make it other than what the task printed.
            self.lost += max(left_out, 1)

    def _flush(self) -> bool:
        """False if the disk has no room for it just now."""
        try:
            while self._unwritten and not self.failure:
                if self._file < 0:
                    self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
                written = os.write(self._file, self._unwritten)
                self.size += written
                self._unwritten = self._unwritten[written:]
        except OSError as error:
            if is_disk_full(error):
                return False
            self.failure = error
        self.lost += len(self._unwritten)
        self._unwritten = b""
        return True

    def _is_far_ahead(self) -> bool:
        """A task can print faster than its output is shipped, and must not fill the disk that way."""
        if self.size < self._check_at or self.failure:
            return False
        try:
            backlog, disk = self.size - read_shipped(self._file), os.fstatvfs(self._file)
        except OSError as error:
            self.failure = error
            return False
        spare = disk.f_bavail * disk.f_frsize - 2 * reserve_bytes(disk.f_blocks * disk.f_frsize)
        if backlog >= max(min(spare // 4, _MOST_BACKLOG_BYTES), _LEAST_BACKLOG_BYTES):
            return True
        self._check_at = self.size + FREEING_STEP_BYTES
        return False

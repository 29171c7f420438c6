"""The keeper's record on disk of every attempt that it holds.

A header line with the version, then one record a line: a CRC-32 in hex, a space and JSON. The file
ends in zero bytes that reserve room, so that a task that fills the disk can still have its exit
recorded. Whatever follows the last newline before those zeros is a torn write, and is ignored. So is
all that follows them: a power cut can keep a later page of the file and lose an earlier one.
"""

import contextlib
import os
import zlib
from dataclasses import dataclass

import msgspec

from bidwire_node.keeper.protocol import Exited, Forget, Identity
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.durable import sync_folder
from bidwire_shared.wire import MALFORMED, Wire

VERSION = 1
_TITLE = b"bidwire keeper ledger "
_COMPACT_ABOVE_BYTES = 1 << 20
_GROWTH_BYTES = 1 << 16
# An attempt's later records, with the longest error text.
_ROOM_PER_ATTEMPT_BYTES = 8192


class Intent(Wire, tag="intent"):
    """Written before anything is made for the attempt. It names all that would need cleaning up."""

    seq: int
    identity: Identity
    at: float
    mark: int
    cgroup: str | None = None
    outside_folder: str | None = None
    temp_folder: str | None = None
    # For a task that could not reach the usual one.
    metrics_file: str | None = None


class Started(Wire, tag="started"):
    """`birth` tells this process from a later one with the same pid."""

    seq: int
    pid: int
    birth: str


Record = Intent | Started | Exited | Forget

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


@dataclass(slots=True)
class Entry:
    intent: Intent
    started: Started | None = None
    exited: Exited | None = None


def read_ledger(path: str) -> dict[int, Entry]:
    """The attempts that are not forgotten. Changes nothing on disk."""
    try:
        with open(path, "rb") as file:
            header, *lines = file.read().partition(b"\0")[0].split(b"\n")
    except FileNotFoundError:
        return {}
    version = header.removeprefix(_TITLE)
    if not (lines and header.startswith(_TITLE) and version.isdigit() and len(version) < 10):
        raise _damaged(path, 1)
    if int(version) != VERSION:
        raise ClusterError(
            f"The task ledger {path} has format {int(version)}, and this Bidwire reads format {VERSION}. "
            "It was left untouched: upgrade Bidwire, or use another --state-dir.",
            "newer_store",
        )
    entries: dict[int, Entry] = {}
    for number, line in enumerate(lines[:-1], start=2):
        if line[:9] != b"%08x " % zlib.crc32(line[9:]):
            raise _damaged(path, number)
        try:
            _apply(entries, _decode(line[9:]))
        except MALFORMED:
            raise _damaged(path, number) from None
    return entries


def _damaged(path: str, line: int) -> ClusterError:
    return ClusterError(
        f"The task ledger {path} is damaged at line {line}. It was left untouched: "
        "end any tasks still running on this node, then start it with a new --state-dir.",
        "damaged_store",
    )


def _apply(entries: dict[int, Entry], record: Record) -> None:
    if isinstance(record, Intent):
        entries[record.seq] = Entry(record)
    elif isinstance(record, Forget):
        for seq in record.seqs:
            entries.pop(seq, None)
    elif entry := entries.get(record.seq):
        if isinstance(record, Exited):
            entry.exited = record
        else:
            entry.started = record


def _line(record: Record) -> bytes:
    body = _encode(record)
    return b"%08x %b\n" % (zlib.crc32(body), body)


def _write_at(fd: int, data: bytes, offset: int) -> None:
    while (written := os.pwrite(fd, data, offset)) < len(data):
        data, offset = data[written:], offset + written


class Ledger:
    """`entries` is the truth while the keeper lives. The file is only `behind` it on a failing disk."""

    def __init__(self, path: str) -> None:
        self.entries = read_ledger(path)
        self.behind = False
        self._path = path
        self._fd = -1
        self._end = self._size = self._compact_at = 0
        self._unsynced = False
        # Where a full disk forbids the rewrite, the keeper still starts, so that space can be freed.
        self._try_rewrite()

    def intend(self, intent: Intent, running: int) -> None:
        """Raises OSError unless the intent is written, with room for every running attempt's exit."""
        self.entries[intent.seq] = Entry(intent)
        if self.behind:
            self._rewrite()
        else:
            self._append(_line(intent), (running + 1) * _ROOM_PER_ATTEMPT_BYTES)

    def note(self, record: Started | Exited | Forget) -> None:
        """Never fails: what has happened must be told even if the disk will not take it."""
        _apply(self.entries, record)
        if self.behind:
            return
        try:
            self._append(_line(record), 0)
        except OSError:
            self.behind = True

    def maintain(self) -> None:
        """Compact and sync. An empty ledger is not worth a sync, which keeps short tasks free of one."""
        if self.behind or self._end > self._compact_at:
            self._try_rewrite()
        if self._unsynced and self.entries:
            self._unsynced = False
            try:
                os.fsync(self._fd)
            except OSError:
                self.behind = True

    def _append(self, line: bytes, room: int) -> None:
        if (missing := self._end + len(line) + room - self._size) > 0:
            _write_at(self._fd, bytes(missing + _GROWTH_BYTES), self._size)
            self._size += missing + _GROWTH_BYTES
        # A failed write leaves no newline, so the next record may simply overwrite it.
        _write_at(self._fd, line, self._end)
        self._end += len(line)
        self._unsynced = True

    def _try_rewrite(self) -> None:
        try:
            self._rewrite()
        except OSError:
            self.behind |= self._fd < 0

    def _rewrite(self) -> None:
        entries = self.entries.values()
        records = (record for e in entries for record in (e.intent, e.started, e.exited) if record)
        data = b"%b%d\n%b" % (_TITLE, VERSION, b"".join(map(_line, records)))
        room = sum(not entry.exited for entry in entries) * _ROOM_PER_ATTEMPT_BYTES
        draft = self._path + ".new"
        with contextlib.ExitStack() as undo:
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            undo.callback(os.close, fd)
            undo.callback(os.unlink, draft)
            _write_at(fd, data + bytes(room), 0)
            os.fsync(fd)
            os.replace(draft, self._path)
            undo.pop_all()
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._end, self._size = fd, len(data), len(data) + room
        self._compact_at = _COMPACT_ABOVE_BYTES + 2 * len(data)
        self.behind = self._unsynced = False
        sync_folder(os.path.dirname(self._path))

"""A node's locked state folder, and the record in it of who the node is and how far it got."""

import contextlib
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.runtime.locks import try_lock

VERSION = 1
# One line of fixed length within one sector, so that it is rewritten in place, whole or not at all:
# the version, the id, the incarnation, the last award applied, and a checksum of those.
_RECORD = re.compile(rb"(bidwire-node 1 ([0-9a-f]{32}) ([0-9]{20}) ([0-9]{20})) ([0-9a-f]{8})\n")
_ANY_VERSION = re.compile(rb"bidwire-node ([0-9]{1,9})\s")
_SECTOR = 512


@dataclass
class StateFolder:
    _file: int
    node_id: str
    incarnation: int
    applied: int

    def save_applied(self, applied: int) -> None:
        """Survives a crash of the agent, but perhaps not one of the machine."""
        os.pwrite(self._file, _record(self.node_id, self.incarnation, applied), 0)
        self.applied = applied


@contextlib.contextmanager
def open_state_folder(path: Path) -> Iterator[StateFolder]:
    """Locks the folder and counts a start."""
    with contextlib.ExitStack() as opened:
        try:
            _make_folder(path)
            if not try_lock(_open(opened, path / "lock", os.O_CREAT)):
                raise ClusterError(
                    f"another node is already running with the state folder {path}:"
                    " stop it, or give this one its own --name and folder",
                    "state_locked",
                )
            if not (record := path / "node").exists():
                write_whole(record, _record(secrets.token_hex(16), 0, 0))
            file = _open(opened, record)
            node_id, incarnation, applied = _parse(record, os.pread(file, _SECTOR, 0))
            folder = StateFolder(file, node_id, incarnation + 1, applied)
            folder.save_applied(applied)
            os.fsync(file)
        except OSError as error:
            raise ClusterError(
                f"cannot use the state folder {path}: {error.strerror}."
                " Fix that, or choose another folder with --state-dir",
                "state_unusable",
            ) from None
        yield folder


def _make_folder(path: Path) -> None:
    # Others may pass through, for a task under --run-as to reach its work folder, but not list.
    # A folder that exists keeps its mode: it may be someone's home, or /tmp.
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(0o711, exist_ok=True)
            folder.chmod(0o711)


def _open(opened: contextlib.ExitStack, path: Path, flags: int = 0) -> int:
    # Closed on exec, so neither the keeper nor a task holds the lock once the agent is dead.
    descriptor = os.open(path, os.O_RDWR | os.O_CLOEXEC | os.O_NOFOLLOW | flags, 0o600)
    opened.callback(os.close, descriptor)
    return descriptor


def _parse(path: Path, data: bytes) -> tuple[str, int, int]:
    if (version := _ANY_VERSION.match(data)) and int(version[1]) > VERSION:
        raise ClusterError(
            f"{path} was written by a newer Bidwire (format {int(version[1])}, and this one"
            f" reads {VERSION}): upgrade Bidwire, or choose another --state-dir",
            "state_newer",
        )
    match = _RECORD.fullmatch(data)
    if not match or zlib.crc32(match[1]) != int(match[5], 16):
        raise ClusterError(
            f"{path} is damaged: choose another --state-dir, or move this folder away."
            " The node then joins as a new one, and the attempts that it held are lost",
            "state_damaged",
        )
    return match[2].decode(), int(match[3]), int(match[4])


def _record(node_id: str, incarnation: int, applied: int) -> bytes:
    fields = b"bidwire-node %d %b %020d %020d" % (VERSION, node_id.encode(), incarnation, applied)
    return b"%b %08x\n" % (fields, zlib.crc32(fields))

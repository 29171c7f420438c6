"""A backup's file: a line with its version, then frames, each a length and a MessagePack part.

The parts are a `Header`, then the store's messages and `PrivateFile`s. An empty frame and the SHA-256 of all
before it end the file.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from bidwire.up.last_flags import LastFlags
from bidwire_requester.store.envelopes import FORMAT
from bidwire_requester.store.export import STREAMS, Message
from bidwire_shared.errors import InputError
from bidwire_shared.runtime.durable import sync_folder
from bidwire_shared.wire import MALFORMED, Id

VERSION = 1
_FIRST_LINE = re.compile(rb"bidwire-backup ([0-9]{1,6})\n")
_LENGTH_BYTES = 4
_MAX_FRAME_BYTES = 32 * 2**20

CONFIG_NAME, KEY_NAME = "config.toml", "secrets.key"
PRIVATE_NAME = r"\A(config\.toml|secrets\.key|access/[\w-][\w.-]{0,200})\Z"


class Header(msgspec.Struct, frozen=True, tag="header"):
    """`machine` and `home` say where it was taken, and `store_format` who can read its messages."""

    store_format: int
    release: str
    taken_at: Annotated[float, msgspec.Meta(ge=0, le=2**37)]
    machine: str
    home: str
    prefix: Id
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    flags: LastFlags


class PrivateFile(msgspec.Struct, frozen=True, tag="file"):
    """`name` is its place in the cluster's folder. The pattern is what keeps a restore within that."""

    name: Annotated[str, msgspec.Meta(pattern=PRIVATE_NAME)]
    data: bytes


Part = Header | Message | PrivateFile
_decode_part = msgspec.msgpack.Decoder(Part).decode


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash = file, hashlib.sha256()
        self._write(b"bidwire-backup %d\n" % VERSION)

    def add(self, part: Part) -> None:
        data = msgspec.msgpack.encode(part)
        if len(data) > _MAX_FRAME_BYTES:
            raise InputError(f"a backup holds no settings file of over {_MAX_FRAME_BYTES >> 20}MiB")
        self._write(len(data).to_bytes(_LENGTH_BYTES))
        self._write(data)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        size, digest = self._file.tell(), self._hash.copy()
        try:
            yield
        except Exception:
            self._file.seek(size)
            self._file.truncate()
            self._hash = digest
            raise

    def end(self) -> None:
        self._write(bytes(_LENGTH_BYTES))
        self._file.write(self._hash.digest())

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """`path` gets the whole file, which only this user may read, or stays as it was."""
    descriptor, draft = tempfile.mkstemp(".partial", f".{path.name[:50]}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            writer = Writer(file)
            yield writer
            writer.end()
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def is_backup(path: Path) -> bool:
    with open(path, "rb") as file:
        return _FIRST_LINE.fullmatch(file.readline(32)) is not None


def read_parts(file: BinaryIO, path: Path) -> Iterator[Part]:
    """From the start. The parts are known to be sound only once the last has been asked for."""
    file.seek(0)
    digest = hashlib.sha256(line := file.readline(32))
    if not (match := _FIRST_LINE.fullmatch(line)):
        raise InputError(f"{path} is not a backup: give a file that `bidwire backup` wrote", "not_a_backup")
    if int(match[1]) > VERSION:
        raise newer(path)

    def take(size: int) -> bytes:
        if size > _MAX_FRAME_BYTES:
            raise damaged(path, "a part has an impossible length")
        if len(data := file.read(size)) < size:
            raise damaged(path, "it is cut short")
        digest.update(data)
        return data

    is_first = True
    while size := int.from_bytes(take(_LENGTH_BYTES)):
        try:
            part = _decode_part(take(size))
        except MALFORMED:
            raise damaged(path, "a part cannot be read") from None
        if isinstance(part, Header) != is_first or (isinstance(part, Message) and part.stream not in STREAMS):
            raise damaged(path, "a part is out of its place")
        if isinstance(part, Header) and part.store_format > FORMAT:
            raise newer(path)
        is_first = False
        yield part
    if digest.digest() != take(digest.digest_size) or file.read(1) or is_first:
        raise damaged(path, "its checksum is wrong")


def newer(path: Path) -> InputError:
    return InputError(f"{path} was written by a newer Bidwire: upgrade this one", "newer_backup")


def damaged(path: Path, what: str) -> InputError:
    return InputError(f"{path} is damaged ({what}): copy it again, or use another backup", "damaged_backup")

"""Writes a small file so that it survives a crash or a power cut."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file that only this user may read. A crash or a reader meets the old contents or the new.

    Once this returns, a power cut cannot bring the old ones back, which may admit someone who was revoked.
    """
    with _draft(path, data) as draft:
        draft.replace(path)


def write_once(path: Path, data: bytes) -> None:
    """As `write_whole`, unless the file is there. Of several who write at once, the first one's stays."""
    if not path.exists():
        with _draft(path, data) as draft, contextlib.suppress(FileExistsError):
            os.link(draft, path)


@contextlib.contextmanager
def _draft(path: Path, data: bytes) -> Iterator[Path]:
    """Each writer has its own, so that none puts another's in place half written."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.new")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: str | Path) -> None:
    """Wait until the names in it are on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

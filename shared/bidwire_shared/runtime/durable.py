"""Writes a small file so that it survives a crash or a power cut."""

import os
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file that only this user may read. A crash or a reader meets the old contents or the new.

    Once this returns, a power cut cannot bring the old ones back, which may admit someone who was revoked.
    """
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: str | Path) -> None:
    """Wait until the names in it are on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

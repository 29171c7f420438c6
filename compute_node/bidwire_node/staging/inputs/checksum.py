"""Compares a download with the checksum that its job gave."""

import hashlib
from pathlib import Path

from bidwire_shared.errors import InputError
from bidwire_shared.files.safe_paths import BLOCK_BYTES
from bidwire_shared.runtime.threads import checkpoint


def check_file(path: Path, sha256: str) -> None:
    if not sha256:
        return
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(BLOCK_BYTES):
            checkpoint()
            digest.update(block)
    if digest.hexdigest() != sha256:
        raise InputError(f"wrong checksum: its sha256 is {digest.hexdigest()}, and the job expects {sha256}")

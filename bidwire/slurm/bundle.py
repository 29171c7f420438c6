"""Packs what a script's job takes along: the script, and the runtime that starts it."""

import contextlib
import hashlib
import io
import json
import os
import re
import sys
import zipfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from bidwire.home.folder import home, private_folder
from bidwire.slurm import runtime
from bidwire.slurm.runtime import layout
from bidwire_shared.model.job import Input
from bidwire_shared.runtime.durable import write_once

_PACKAGE = "slurm_runtime"


def bundle(script: bytes) -> bytes:
    caller = {"python": sys.executable, "uid": os.getuid(), "umask": _umask()}
    # The cluster takes an equal job under a taken id for a repeat, so no two may be equal.
    return _zipped(
        {layout.SCRIPT: script, layout.CLIENT: json.dumps(caller).encode(), "nonce": os.urandom(8)}
    )


def runtime_input() -> Input:
    """As an upload it is stored once, however many jobs have it."""
    sources = sorted((file.name, file) for file in resources.files(runtime).iterdir())
    members = {f"{_PACKAGE}/{name}": file.read_bytes() for name, file in sources if name.endswith(".py")}
    members["__main__.py"] = f"from {_PACKAGE}.programs import main\nmain()\n".encode()
    packed = layout.PREAMBLE + _zipped(members)
    path = _kept(f"runtime-{hashlib.sha256(packed).hexdigest()[:16]}", packed)
    return Input(f"upload:{path}", layout.RUNTIME)


def _umask() -> int:
    """Only Linux tells it without a change, which the caller's other threads would feel."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def _zipped(members: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _kept(name: str, data: bytes) -> Path:
    """A private file in the home. Of those who submit at once, the first writes it."""
    path = private_folder(home() / "slurm") / name
    write_once(path, data)
    return path

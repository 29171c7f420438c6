"""Packs what a script's job takes along: the runtime, the script, and the caller's environment, encrypted."""

import contextlib
import hashlib
import io
import json
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

from bidwire.home.folder import home, private_folder
from bidwire.slurm import runtime
from bidwire.slurm.runtime import layout
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.sealing import seal
from bidwire.slurm.runtime.values import exported

if TYPE_CHECKING:
    from bidwire.client.async_client import AsyncClient

_PACKAGE = "slurm_runtime"
# What describes the caller's machine or job, and Bidwire's own, among which are the caller's credentials.
_STAYS_HERE = re.compile(
    r"BIDWIRE_(?!(HOME|PREFIX|URL|CREDENTIALS)\Z).*|SLURMD?_.*|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|HOSTNAME|(OLD)?PWD|_",
    re.DOTALL,
)


class Key(NamedTuple):
    """The `secret` under which the cluster has the `value`."""

    secret: str
    value: str


def callers_environment(export: Option | None) -> dict[str, str]:
    everything, named = exported(export, os.environ)
    env = {
        name: value for name, value in os.environ.items() if everything and not _STAYS_HERE.fullmatch(name)
    }
    if "@" in env.get("BIDWIRE_URL", ""):  # It has a password.
        del env["BIDWIRE_URL"]
    if layout.SETTING + "THREADS" in os.environ:
        # This is itself a script's job, and what its node set for it is not for the next one.
        for name in ("BASH_ENV", *os.environ[layout.SETTING + "THREADS"].split()):
            env.pop(name, None)
    return env | named


async def stored_key(client: "AsyncClient") -> Key:
    """One for each BIDWIRE_HOME. As a secret, it reaches only the nodes that run its owner's tasks."""
    path = private_folder(home() / "slurm") / "environment.key"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            draft.write(os.urandom(32).hex())
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    value = path.read_text()
    key = Key(layout.KEY + hashlib.sha256(value.encode()).hexdigest()[:8].upper(), value)
    if not any(secret.name == key.secret and secret.usable for secret in await client.secret_list()):
        await client.secret_set(*key)
    return key


def bundle(script: bytes, env: Mapping[str, str], key: Key | None) -> bytes:
    sources = (file for file in resources.files(runtime).iterdir() if file.name.endswith(".py"))
    members = {f"{_PACKAGE}/{file.name}": file.read_bytes() for file in sources}
    members["__main__.py"] = f"from {_PACKAGE}.programs import main\nmain()\n".encode()
    members[layout.SCRIPT] = script
    members[layout.CLIENT] = json.dumps(sys.executable).encode()
    # The cluster takes an equal job under a taken id for a repeat, so no two may be equal.
    members["nonce"] = os.urandom(8)
    if key:
        members[layout.ENVIRONMENT] = seal(key.value, json.dumps(env).encode())
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()

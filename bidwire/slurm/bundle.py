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
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bidwire.home.folder import home, private_folder
from bidwire.slurm import runtime
from bidwire.slurm.runtime import layout
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.sealing import seal
from bidwire.slurm.runtime.values import exported
from bidwire_shared.model.job import Input, JobSpec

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
    value = _kept("environment.key", os.urandom(32).hex().encode()).read_text()
    key = Key(layout.KEY + hashlib.sha256(value.encode()).hexdigest()[:8].upper(), value)
    if not any(secret.name == key.secret and secret.usable for secret in await client.secret_list()):
        await client.secret_set(*key)
    return key


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def bundle(script: bytes, env: Mapping[str, str], key: Key | None) -> bytes:
    caller = {"python": sys.executable, "uid": os.getuid(), "umask": _umask()}
    # The cluster takes an equal job under a taken id for a repeat, so no two may be equal.
    members = {layout.SCRIPT: script, layout.CLIENT: json.dumps(caller).encode(), "nonce": os.urandom(8)}
    if key:
        members[layout.ENVIRONMENT] = seal(key.value, json.dumps(env).encode())
    return _zipped(members)


async def uploaded_runtime(client: "AsyncClient") -> Input:
    """As an upload it is stored once, however many jobs have it."""
    sources = sorted((file.name, file) for file in resources.files(runtime).iterdir())
    members = {f"{_PACKAGE}/{name}": file.read_bytes() for name, file in sources if name.endswith(".py")}
    members["__main__.py"] = f"from {_PACKAGE}.programs import main\nmain()\n".encode()
    packed = layout.PREAMBLE + _zipped(members)
    path = _kept(f"runtime-{hashlib.sha256(packed).hexdigest()[:16]}", packed)
    carrier = JobSpec(("true",), inputs=(Input(f"upload:{path}", layout.RUNTIME),))
    return (await client.upload(carrier)).inputs[0]


def _zipped(members: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _kept(name: str, data: bytes) -> Path:
    """A private file in the home. Of those who submit at once, the first writes it."""
    path = private_folder(home() / "slurm") / name
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            draft.write(data)
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    return path

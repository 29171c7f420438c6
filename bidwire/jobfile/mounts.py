"""Reads the folders of the node that a container sees in place."""

import os

from bidwire.jobfile.values import absolute, texts
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Mount
from bidwire_shared.model.units import quoted


def mounts(value: object, folder: str) -> tuple[Mount, ...]:
    return tuple(_mount(typed, folder) for typed in texts(value))


def write_mounts(found: tuple[Mount, ...]) -> list[str]:
    return [f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}" for mount in found]


def _mount(typed: str, folder: str) -> Mount:
    parts = typed.split(":")
    mode = parts.pop().lower() if len(parts) > 1 and parts[-1].lower() in ("ro", "rw") else ""
    if len(parts) > 2 or not all(parts) or "source=" in typed or "src=" in typed:
        raise InputError(f"cannot read {quoted(typed)}: write PATH, PATH:TARGET or PATH:TARGET:ro")
    source = os.path.normpath(absolute(parts[0], folder))
    return Mount(source, parts[1] if parts[1:] else source, mode == "ro")

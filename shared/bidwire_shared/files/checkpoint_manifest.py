"""The list of a saved checkpoint's files, which is stored among them.

It shows that a fetched save is complete, and has what not every store keeps: links, executable bits and
modification times. Many scripts resume from the newest file.
"""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Kind
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

MANIFEST = ".bidwire-checkpoint.json"


class Item(NamedTuple):
    """`target` is a link's."""

    name: str
    kind: Kind
    size: int
    modified_ns: int
    target: str


class Manifest(msgspec.Struct, frozen=True):
    version: Literal[1]
    items: list[Item]

    def encode(self) -> bytes:
        """Not by msgspec, since a name may not be UTF-8."""
        return json.dumps({"version": self.version, "items": self.items}, separators=(",", ":")).encode()


def read_manifest(root: Path, folder: str) -> Manifest:
    """Of the save in `folder`. Raises `InputError` unless all of its files are there. Blocks."""
    name = MANIFEST
    try:
        with safe_paths.open_file(root, safe_paths.joined(folder, name)) as file:
            manifest = msgspec.convert(json.load(file), Manifest)
        for name, kind, size, _, _ in manifest.items:
            checkpoint()
            path = safe_paths.joined(folder, safe_paths.plain_name(name))
            # A log may have grown while it was sent.
            if kind in ("file", "program") and safe_paths.status_of(root, path).st_size < size:
                raise InputError(f"the save is incomplete: its {quoted(name, 200)} is cut short")
    except FileNotFoundError:
        raise InputError(f"the save is incomplete: it lacks {quoted(name, 200)}", "expired") from None
    except (ValueError, msgspec.ValidationError, RecursionError):
        raise InputError(f"this version of Bidwire cannot read the save's {MANIFEST}") from None
    return manifest


def apply_manifest(root: Path, folder: str) -> None:
    """Make a fetched save the folder that was saved, without the manifest. Blocks."""
    for name, kind, _, modified_ns, target in read_manifest(root, folder).items:
        checkpoint()
        path = safe_paths.joined(folder, name := safe_paths.plain_name(name))
        if kind == "folder":
            safe_paths.make_folder(root, path)
        elif kind == "link":
            safe_paths.create_link(root, name, target, folder)
        else:
            with safe_paths.open_file(root, path) as file:
                if kind == "program":
                    mode = os.fstat(file.fileno()).st_mode
                    os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)
                os.utime(file.fileno(), ns=(modified_ns, modified_ns))
    with safe_paths.open_folder(root, folder) as opened:
        os.unlink(MANIFEST, dir_fd=opened)

"""The folder on the node in which one attempt's saves are made: `checkpoints-1/SEQ` in the state folder.

    plan          what is to be saved and where to, and what has been
    partial/      a snapshot that is being taken
    taken-N/      the newest whole snapshot, with its `files/` and its `record`
    sent-N/       one that the saver has taken over, which the watcher then leaves alone
    trouble       why the watcher takes none
    spans         across nodes: for how long each whole state stood

The keeper's end marks lie here too. It is apart from the task's folder, whose size counts against the task.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from bidwire_node.engines.rights import Rights
from bidwire_node.keeper.protocol import Identity, Staged
from bidwire_shared.files import safe_paths
from bidwire_shared.files.checkpoint_manifest import MANIFEST
from bidwire_shared.files.safe_paths import Entry, Kind, Listing
from bidwire_shared.wire import MALFORMED, Wire, encode

FILES = "files"


class Contents(NamedTuple):
    """Digests of a checkpoint folder's entries: `state` is without its logs."""

    state: str = ""
    everything: str = ""


class Plan(Wire, tag="checkpoint-plan-1"):
    """`name` is the checkpoint's path in the task's folder.

    `saved` is what the current save has, which is `save`. The interval counts from `saved_at`.
    """

    identity: Identity
    owner: str
    name: str
    every_s: float
    # From before the task's first process, on the clock of `open_files`.
    since_ticks: int = 0
    saved: Contents = Contents()
    save: int = 0
    saved_at: float = 0.0
    nodes: int = 1
    # Across nodes: the `write_stamp` of each entry that came from another rank, and is no part of this one's.
    borrowed: frozenset[bytes] = frozenset()

    @property
    def staged(self) -> Staged:
        assert self.identity.staged
        return self.identity.staged

    def reading(self, rights: Rights) -> Rights:
        """A fresh folder is the task's own, though it lies in the hidden state folder."""
        return Rights(rights.user) if self.identity.fresh_folder else rights


class Snapshot(NamedTuple):
    """`entries` are as they were listed in the task's folder, `at` that time.

    Where the disk had no room for a copy, they are still to be read from there, below `live_root`.
    """

    at: float
    contents: Contents
    entries: list[Entry]
    live_root: str = ""

    def write(self, path: Path) -> None:
        entries = [(*entry[:-1], entry.stamp.hex()) for entry in self.entries]
        (path / "record").write_text(json.dumps([self.at, self.contents, entries, self.live_root]))

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        form = tuple[float, Contents, list[tuple[str, Kind, int, str, str]], str]
        at, contents, entries, live_root = msgspec.convert(json.loads((path / "record").read_text()), form)
        found = [
            Entry(name, kind, size, source, bytes.fromhex(it)) for name, kind, size, source, it in entries
        ]
        return cls(at, contents, found, live_root)

    def listing(self, path: Path) -> Listing:
        """What is to be stored. It has the originals' stamps, by which an unchanged file's hash is known."""
        files = path / FILES
        manifest = safe_paths.list_tree(files, {MANIFEST: MANIFEST}).entries
        if not self.live_root:
            copies = [e if e.kind == "link" else e._replace(source=e.name) for e in self.entries]
            return Listing(files, copies + manifest, [])

        def below(root: Path | str, entries: list[Entry]) -> list[Entry]:
            return [e if e.kind == "link" else e._replace(source=f"{root}/{e.source}"[1:]) for e in entries]

        return Listing(Path("/"), below(self.live_root, self.entries) + below(files, manifest), [])


class SavesFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.partial = path / "partial"
        self._plan, self._trouble = path / "plan", path / "trouble"

    def plan(self) -> Plan | None:
        try:
            return msgspec.msgpack.decode(self._plan.read_bytes(), type=Plan)
        except (OSError, *MALFORMED):
            return None

    def write_plan(self, plan: Plan) -> None:
        _replace(self._plan, encode(plan))

    def trouble(self) -> str:
        try:
            return self._trouble.read_text(errors="replace")
        except OSError:
            return ""

    def write_trouble(self, trouble: str) -> None:
        with contextlib.suppress(OSError):
            _replace(self._trouble, trouble.encode(errors="replace"))

    def snapshots(self, prefix: str = "") -> list[Path]:
        """Those that are `taken`, or `sent`, or both. The oldest first."""
        names = (name for name in os.listdir(self.path) if name.startswith(prefix or ("taken-", "sent-")))
        return [self.path / name for name in sorted(names, key=number_of)]

    def add_partial(self, spared: int = 0) -> None:
        """Make it the newest snapshot, in place of all but `spared` that the saver has not taken over."""
        number = max((number_of(path.name) for path in self.snapshots()), default=0) + 1
        older = self.snapshots("taken")[: -spared or None]
        self.partial.rename(self.path / f"taken-{number}")
        for path in older:
            with contextlib.suppress(FileNotFoundError):
                safe_paths.remove_tree(path.rename(self.partial))

    def take_over(self) -> Path | None:
        """The newest snapshot, which from now on only the saver removes."""
        while found := self.snapshots():
            with contextlib.suppress(FileNotFoundError):
                return found[-1].rename(self.path / f"sent-{number_of(found[-1].name)}")
        return None

    def take_over_all(self) -> list[Path]:
        for path in self.snapshots("taken"):
            with contextlib.suppress(FileNotFoundError):
                path.rename(self.path / f"sent-{number_of(path.name)}")
        return self.snapshots("sent")


def number_of(name: str) -> int:
    return int(name.partition("-")[2])


def _replace(path: Path, data: bytes) -> None:
    (draft := path.with_suffix(".new")).write_bytes(data)
    draft.rename(path)

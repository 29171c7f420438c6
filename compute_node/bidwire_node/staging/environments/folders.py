"""The environments and uv's caches on the node's disk, and which of them go when they take too much.

`environments-1/` has `env.RANDOM/venv` for each environment, and `cache.BUILDER` and `pythons.BUILDER` for
each owner. An environment cannot be moved, so it is built in place, and counts only once it has a `record`.
A build can write only inside those folders, and the agent only beside them.
"""

import contextlib
import os
import pwd
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from bidwire_node.keeper.disk.folders import closed_folder, outside_name
from bidwire_shared.wire import MALFORMED, Wire

_ROOT = "environments-1"


class Record(Wire, tag="environment-1"):
    """`key` is as in `holds`. `builder` stands for the owner, their rights and the platform."""

    key: str
    builder: str
    size: int
    fingerprint: int


@dataclass(slots=True, eq=False)
class Entry:
    """An environment, or a cache. `users` counts the builds and the attempts being prepared that need it.

    One that is not `sound` is of no use to any later task. `checked_at` is monotonic.
    """

    path: Path
    size: int | None = None
    used_at: float = 0.0
    record: Record | None = None
    sound: bool = True
    users: int = 0
    checked_at: float = 0.0

    @property
    def venv(self) -> Path:
        return self.path / "venv"

    def touch(self) -> None:
        self.used_at = time.time()
        with contextlib.suppress(OSError):
            os.utime(self.path)


class Folders:
    """Touches the disk only to read, until there is something to build."""

    def __init__(self, state_dir: Path, run_as: str | None) -> None:
        self._link, self._run_as = state_dir.resolve() / _ROOT, run_as
        self.entries: dict[str, Entry] = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self._link.resolve().iterdir() if self._is_ours() else ():
                self.entries[path.name] = _found(path)
        if any(name.startswith("env.") and not entry.sound for name, entry in self.entries.items()):
            self.drop_caches()

    def drop_caches(self) -> None:
        """For when the power may have failed. uv does not sync its cache, and would install empty files."""
        for name, entry in list(self.entries.items()):
            if name.startswith("cache.") and not entry.users:
                path = self._take(entry)
                self.entries[path.name] = Entry(path, sound=False)

    def new_environment(self) -> Entry:
        path = self._root() / f"env.{os.urandom(6).hex()}"
        path.mkdir()
        path.chmod(0o711)
        entry = self.entries[path.name] = Entry(path, sound=False)
        return entry

    def of_builder(self, kind: str, builder: str, user: pwd.struct_passwd | None) -> Entry:
        path = self._root() / f"{kind}.{builder}"
        make_for(path, user)
        return self.entries.setdefault(path.name, Entry(path))

    def pythons_of(self, entry: Entry) -> Path:
        return entry.path.with_name(f"pythons.{entry.record and entry.record.builder}")

    @property
    def size(self) -> int:
        return sum(entry.size or 0 for entry in self.entries.values())

    def take_unwanted(self, excess: int, in_use: Collection[str]) -> list[Path]:
        """Takes out what is unsound, then `excess` bytes of the least recently used. Remove them next."""
        taken = []
        for entry in sorted(self.entries.values(), key=lambda entry: (entry.sound, entry.used_at)):
            if entry.users or entry.path.name in in_use or (entry.sound and excess <= 0):
                continue
            if entry.path.name.startswith("pythons.") and any(
                self.pythons_of(other) == entry.path for other in self.entries.values()
            ):
                continue
            excess -= entry.size or 0
            taken.append(self._take(entry))
        return taken

    def _take(self, entry: Entry) -> Path:
        """In one step, so that no build and no later agent finds half of it."""
        del self.entries[entry.path.name]
        with contextlib.suppress(OSError):
            return entry.path.rename(entry.path.with_name(f"gone.{os.urandom(6).hex()}"))
        return entry.path

    def _is_ours(self) -> bool:
        return self._link.exists() and self._link.stat().st_uid == os.geteuid()

    def _root(self) -> Path:
        """Elsewhere, if the tasks' user could not reach it."""
        if not self._is_ours():
            self._link.unlink(missing_ok=True)
            user = pwd.getpwnam(self._run_as) if self._run_as else None
            place = self._link
            if user and user.pw_uid != os.geteuid() and closed_folder(place.parent, user):
                self._link.symlink_to(place := Path(outside_name().replace("task", "environments")))
            place.mkdir()
            place.chmod(0o711)
        return self._link.resolve()


def make_for(path: Path, user: pwd.struct_passwd | None) -> None:
    path.mkdir(0o700, exist_ok=True)
    if user:
        os.chown(path, user.pw_uid, user.pw_gid)


def _found(path: Path) -> Entry:
    entry = Entry(path, used_at=path.lstat().st_mtime, sound=path.name.startswith(("cache.", "pythons.")))
    if path.name.startswith("env."):
        with contextlib.suppress(OSError, *MALFORMED):
            entry.record = msgspec.msgpack.decode((path / "record").read_bytes(), type=Record)
            entry.size, entry.sound = entry.record.size, True
    return entry

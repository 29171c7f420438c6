"""Makes and removes fresh work folders, without ever making the keeper wait for a large one."""

import contextlib
import os
import pwd
import stat
from pathlib import Path

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Entry, Intent
from bidwire_node.keeper.protocol import Spawn

_MODE = 0o700
_OUTSIDE = "/var/tmp"
# -xdev spares a file system that a task left mounted. The second try is for tools such as Go, which
# leave folders that even their owner must open up. Root need not, and could be misled by a link.
REMOVE_SCRIPT = r"""
find "$@" -xdev -delete 2>/dev/null && exit
[ "$(id -u)" = 0 ] || find "$@" -xdev -type d ! -perm -700 -exec chmod u+rwx {} \;
find "$@" -xdev -delete
"""
_BATCH = 1000


def closed_folder(path: Path, user: pwd.struct_passwd) -> Path | None:
    """The first folder on the way into `path` that `user` cannot pass through."""
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    real = path.resolve()
    for folder in filter(Path.exists, (*reversed(real.parents), real)):
        info = folder.stat()
        search = 0o100 if info.st_uid == user.pw_uid else 0o010 if info.st_gid in groups else 0o001
        if not info.st_mode & search:
            return folder
    return None


def outside_name() -> str:
    return f"{_OUTSIDE}/bidwire-task-{os.urandom(8).hex()}"


def host_temp(order: Spawn) -> str | None:
    """The task's TMPDIR, if it is a plain process. Another engine's variables are not the task's."""
    staged = order.identity.staged
    return None if staged and staged.engine != "process" else order.env.get("TMPDIR")


def temp_name(order: Spawn) -> str | None:
    """A process with a disk limit gets a TMPDIR to itself, to be measured, unless its job names one."""
    if not (order.identity.disk_bytes and (given := host_temp(order))):
        return None
    usual = ("/tmp",) if order.confinement else ("/tmp", os.environ.get("TMPDIR"))
    if given not in usual or not os.path.isdir(given):
        return None
    # Short, because programs make sockets there.
    return f"{given}/bidwire-{os.urandom(6).hex()}"


class Folders:
    """`cleaner` is the pid of the one child that removes folders with something in them."""

    def __init__(self, layout: Layout) -> None:
        self.cleaner: int | None = None
        self._layout = layout
        self._doomed: list[str] = []
        # Empty folders of forgotten attempts. Renaming one is far cheaper than rmdir and mkdir.
        self._spare: dict[str, None] = {}

    @property
    def untidy(self) -> bool:
        return bool(self._spare or self._doomed)

    def make(self, intent: Intent, user: pwd.struct_passwd | None) -> str:
        path = intent.outside_folder or self._layout.folder(intent.seq)
        if self._spare and not (user or intent.outside_folder):
            # Fails only if someone has removed the spare.
            with contextlib.suppress(FileNotFoundError):
                spare = path if path in self._spare else next(iter(self._spare))
                del self._spare[spare]
                os.rename(spare, path)
                return path
        if path in self._spare:
            del self._spare[path]
            self.remove(path)
        self.create(path, user)
        return path

    def create(self, path: str, user: pwd.struct_passwd | None) -> None:
        os.mkdir(path, _MODE)
        if user:
            os.chown(path, user.pw_uid, user.pw_gid)

    def release_temp(self, intent: Intent) -> None:
        if intent.temp_folder:
            self._remove_in_place(intent.temp_folder)

    def release_scratch(self, intent: Intent) -> None:
        """Ahead of `release`, remove what an ended attempt left, unless some of it may be an output."""
        if not (staged := intent.identity.staged):
            self.release(intent)
        elif intent.identity.fresh_folder and not staged.outputs and os.path.lexists(staged.folder):
            self._doomed.append(staged.folder)

    def release(self, intent: Intent) -> None:
        self.release_temp(intent)
        if intent.outside_folder:
            self._remove_in_place(intent.outside_folder)
            return
        path = self._layout.folder(intent.seq)
        try:
            info = os.lstat(path)
            if info.st_mode == stat.S_IFDIR | _MODE and info.st_uid == os.geteuid() and not os.listdir(path):
                self._spare[path] = None
            else:
                self.remove(path)
        except OSError:
            return  # It had none, or removed it itself.

    def sweep(self, entries: dict[int, Entry]) -> None:
        """Remove what earlier keepers left, except the folders of the attempts still held."""
        self._doomed += (entry.path for entry in os.scandir(self._layout.trash))
        self._doomed += (entry.path for entry in os.scandir(self._layout.sandboxes))
        for name in set(os.listdir(self._layout.work)).difference(map(str, entries)):
            self.remove(f"{self._layout.work}/{name}")

    def tidy(self) -> None:
        while self._spare:
            self.remove(self._spare.popitem()[0])
        if self._doomed and self.cleaner is None:
            argv = ["sh", "-c", REMOVE_SCRIPT, "sh", *self._doomed[-_BATCH:]]
            del self._doomed[-_BATCH:]
            # What cannot be removed now is swept by the next keeper.
            with contextlib.suppress(OSError):
                self.cleaner = os.posix_spawn("/bin/sh", argv, {"PATH": os.environ.get("PATH", os.defpath)})

    def _remove_in_place(self, path: str) -> None:
        try:
            os.rmdir(path)
        except FileNotFoundError:
            return
        except OSError:
            self._doomed.append(path)

    def remove(self, path: str) -> None:
        try:
            os.rmdir(path)
        except FileNotFoundError:
            return
        except OSError:
            # Moving it frees the name at once. On a full disk even that fails, and it goes in place.
            with contextlib.suppress(OSError):
                os.rename(path, moved := f"{self._layout.trash}/{os.urandom(8).hex()}")
                path = moved
            self._doomed.append(path)

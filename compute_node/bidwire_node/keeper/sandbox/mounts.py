"""Builds the file system that a sandbox's tasks see, in an empty root. Runs in its new namespaces."""

import errno
import os
import re
from collections.abc import Iterable

from bidwire_node.keeper.sandbox import syscalls
from bidwire_node.keeper.sandbox.syscalls import (
    BIND,
    NO_DEVICES,
    NO_EXEC,
    NO_SUID,
    PRIVATE,
    READ_ONLY,
    RECURSIVE,
    REMOUNT,
    SLAVE,
    UNBINDABLE,
    mount,
)
from bidwire_node.keeper.view import Access, View, nearest_above

# Those of a sandbox's own folders that are on disk, each with its name in the scratch folder.
TEMP_FOLDERS = {"/tmp": "tmp", "/var/tmp": "var-tmp"}
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/var/run": "/run",
}
# Each with its kind, flags and options.
_FRESH = {
    "/proc": ("proc", NO_SUID | NO_DEVICES | NO_EXEC, ""),
    "/dev/pts": ("devpts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=0666,mode=620"),
    "/dev/shm": ("tmpfs", NO_SUID | NO_DEVICES, "mode=1777"),
    "/run": ("tmpfs", NO_SUID | NO_DEVICES, "mode=1777"),
}
_PLAIN = NO_SUID | NO_DEVICES
# A mount that lies under another, or behind a folder that is closed to us, is out of a task's reach too.
_UNREACHABLE = (errno.ENOENT, errno.EINVAL, errno.EACCES)


def build_root(view: View, devices: Iterable[str], scratch: str) -> None:
    """Makes it this namespace's root. Raises OSError."""
    # What the machine mounts later in an open folder, as an automounter does, appears. Nothing goes back.
    mount("", "/", SLAVE | RECURSIVE)
    root = _Root(f"{scratch}/root")
    rules = _with_ways_pinned(view.rules())
    temp = {path: name for path, name in TEMP_FOLDERS.items() if rules.get(path) != "open"}
    # A folder sorts before what is in it.
    for path in sorted({*rules, *temp, *_FRESH}):
        above = rules.get(nearest_above(path, rules), "hidden")
        if path in temp:
            root.bind(f"{scratch}/{temp[path]}", path, "open")
        elif path in _FRESH and rules.get(path) != "open":
            root.mount_fresh(path, *_FRESH[path])
        elif rules[path] == "hidden":
            if above != "hidden" or any(other.startswith(f"{path}/") for other in rules):
                root.hide(path)
        elif os.path.exists(path) and not rules[path] == above == "read_only":
            root.bind(path, path, rules[path])
    for device in filter(os.path.exists, (*_DEVICES, *devices)):
        root.add_device(device)
    for link, target in (*_LINKS.items(), *view.links):
        if view.access(link) == "hidden":
            root.add_link(link, target)
    root.protect_inner_mounts(rules)
    root.enter()


def _with_ways_pinned(rules: dict[str, Access]) -> dict[str, Access]:
    """A mount point cannot be renamed. Or a task could move a hidden folder from under the next sandbox."""
    pinned = dict(rules)
    for path in filter(os.path.exists, rules):
        if rules.get(above := nearest_above(path, rules)) == "open":
            while (path := os.path.dirname(path)) != above:
                pinned[path] = "open"
    return pinned


class _Root:
    """Paths are as the tasks will see them."""

    def __init__(self, folder: str) -> None:
        # As the list of mounts names it.
        self._folder = folder = os.path.realpath(folder)
        self._no_exec = _mount_points()
        # The empty folders that stand in for others. They are writable until all in them is mounted.
        self._empty = [folder]
        mount("tmpfs", folder, _PLAIN, "tmpfs", "mode=755")
        # It may lie below a folder that is bound into it.
        mount("", folder, UNBINDABLE)

    def mount_fresh(self, path: str, kind: str, flags: int, options: str) -> None:
        mount(kind, self._place(path, True), flags, kind, options)

    def bind(self, source: str, path: str, access: Access) -> None:
        if os.path.realpath(source) != source:
            raise OSError(errno.ELOOP, "a link has taken its place", source)
        target = self._place(path, os.path.isdir(source))
        mount(source, target, BIND | RECURSIVE)
        if access == "read_only":
            # A later mount would arrive writable, and could cover what is hidden here.
            mount("", target, PRIVATE | RECURSIVE)
            self._make_read_only(target, source)

    def protect_inner_mounts(self, rules: dict[str, Access]) -> None:
        """Those within read-only folders. They are listed only now, when no more can arrive."""
        for point, no_exec in _mount_points().items():
            path = point.removeprefix(self._folder)
            if path != point and (rules.get(path) or rules.get(nearest_above(path, rules))) == "read_only":
                try:
                    mount("", point, REMOUNT | BIND | READ_ONLY | _PLAIN | (NO_EXEC if no_exec else 0))
                except OSError as error:
                    if error.errno not in _UNREACHABLE:
                        raise

    def hide(self, path: str) -> None:
        if os.path.isdir(path):
            self.mount_fresh(path, "tmpfs", _PLAIN, "mode=755")
            self._empty.append(self._folder + path)
        elif os.path.exists(path):
            # Where devices are forbidden, opening it is refused.
            mount(os.devnull, self._folder + path, BIND)
            self._make_read_only(self._folder + path, os.devnull)

    def add_device(self, path: str) -> None:
        mount(path, self._place(path, os.path.isdir(path)), BIND)

    def add_link(self, path: str, target: str) -> None:
        if not os.path.lexists(place := self._folder + path):
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.symlink(target, place)

    def enter(self) -> None:
        for folder in self._empty:
            mount("", folder, REMOUNT | BIND | READ_ONLY | _PLAIN)
        syscalls.enter_root(self._folder)

    def _place(self, path: str, is_folder: bool) -> str:
        """Something to mount on."""
        if not os.path.exists(place := self._folder + path):
            os.makedirs(place if is_folder else os.path.dirname(place), exist_ok=True)
            if not is_folder:
                os.close(os.open(place, os.O_CREAT, 0o644))
        return place

    def _make_read_only(self, target: str, source: str) -> None:
        """A user namespace may not lift a flag that the machine's mount has."""
        while source and source not in self._no_exec:
            source = source.rpartition("/")[0]
        no_exec = NO_EXEC if self._no_exec.get(source or "/") else 0
        mount("", target, REMOUNT | BIND | READ_ONLY | _PLAIN | no_exec)


def _mount_points() -> dict[str, bool]:
    """This namespace's, each with whether it forbids running programs."""
    points = {}
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            point, options = line.split(b" ")[4:6]
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point)
            points[os.fsdecode(point)] = b"noexec" in options.split(b",")
    return points

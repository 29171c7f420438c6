"""Lists, reads and writes files below a root folder, without ever passing through a link.

A name is a relative path with `/` between its parts, and "" is the root. Each part is opened from its
parent with O_NOFOLLOW, so a link that appears meanwhile gives an error rather than a way out.
"""

import contextlib
import errno
import fcntl
import os
import posixpath
import shutil
import stat
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

MAX_ENTRIES = 500_000
BLOCK_BYTES = 2**20
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# A folder that is only passed through need not be readable.
_PASSAGE = _FOLDER | getattr(os, "O_PATH", 0)
_STAMP = struct.Struct(">4Q")
_FICLONE = 0x40049409
_COPY_BYTES = 16 * BLOCK_BYTES

Kind = Literal["folder", "file", "program", "link"]


class Entry(NamedTuple):
    """`source` is a file's or a folder's own name below the root that was listed, and a link's target.

    A file's `stamp` is another once it has been written or replaced.
    """

    name: str
    kind: Kind
    size: int = 0
    source: str = ""
    stamp: bytes = b""


class Listing(NamedTuple):
    """`strays` are the links that were left out, since they lead out of what was listed."""

    root: Path
    entries: list[Entry]
    strays: list[str]


def plain_name(path: str) -> str:
    """The name for a path in a job, where a leading `/` also means the root."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in path:
        raise InputError(f"{quoted(path, 200)} leads out of its folder")
    return "/".join(parts)


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def resolved_name(root: Path, path: str | Path) -> str | None:
    """The name of what a path leads to, or None if that is outside `root`, which has no links itself."""
    real = Path(os.path.realpath(root / path))
    return "/".join(real.relative_to(root).parts) if real.is_relative_to(root) else None


def describe(error: OSError) -> str:
    cause = error.strerror or str(error) or type(error).__name__
    return f"{quoted(error.filename, 200)}: {cause}" if isinstance(error.filename, str) else cause


def list_tree(
    root: Path,
    picks: Mapping[str, str],
    ignored: Callable[[str, bool], bool] = lambda *_: False,
    resolve: Callable[[Path, str], str | None] = resolved_name,
) -> Listing:
    """What lies at each source in `picks` (name to source), under that name, with each folder first.

    A link stays a link if it leads to something picked, and counts as the file that it leads to if that
    is elsewhere below the root. Devices, sockets and FIFOs are passed over.
    """
    listing = Listing(root, [], [])
    names = {source: name for name, source in picks.items()}
    waiting = [
        (name, source, status_of(root, source)) for name, source in sorted(picks.items(), reverse=True)
    ]
    while waiting:
        checkpoint()
        name, source, status = waiting.pop()
        if stat.S_ISLNK(status.st_mode):
            if entry := _follow(root, names, name, resolve(root, source)):
                listing.entries.append(entry)
            else:
                listing.strays.append(name)
        elif stat.S_ISREG(status.st_mode):
            listing.entries.append(_file_entry(name, source, status))
        elif stat.S_ISDIR(status.st_mode):
            listing.entries.append(Entry(name, "folder", 0, source))
            with open_folder(root, source) as folder:
                for child in sorted(os.listdir(folder), key=os.fsencode, reverse=True):
                    with contextlib.suppress(FileNotFoundError):
                        status = os.lstat(child, dir_fd=folder)
                        if not ignored(path := joined(source, child), stat.S_ISDIR(status.st_mode)):
                            waiting.append((path if name == source else joined(name, child), path, status))
        if len(listing.entries) + len(waiting) > MAX_ENTRIES:
            raise InputError(f"it has more than {MAX_ENTRIES:,} files: pack them into fewer")
    return listing


def _file_entry(name: str, source: str, status: os.stat_result) -> Entry:
    facts = status.st_dev, status.st_ino, status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64
    kind: Kind = "program" if status.st_mode & stat.S_IXUSR else "file"
    return Entry(name, kind, status.st_size, source, _STAMP.pack(*facts))


def changed_ns(entry: Entry) -> int:
    return int(max(_STAMP.unpack(entry.stamp)[2:]))


def modified_ns(entry: Entry) -> int:
    return int(_STAMP.unpack(entry.stamp)[-2] + 2**63) % 2**64 - 2**63


def inode_of(entry: Entry) -> tuple[int, int]:
    """With its device first."""
    device, inode, _, _ = _STAMP.unpack(entry.stamp)
    return device, inode


def write_stamp(entry: Entry) -> bytes:
    """Is another once a file has been written or replaced, but not after a change of its owner or mode."""
    if entry.stamp:
        return _STAMP.pack(*inode_of(entry), modified_ns(entry) % 2**64, entry.size)
    return os.fsencode(f"{entry.kind}\0{entry.name}\0{entry.source}")


def _follow(root: Path, names: Mapping[str, str], name: str, target: str | None) -> Entry | None:
    if target is None:
        return None
    parts = target.split("/")
    for depth in range(len(parts) + 1):
        if (picked := names.get("/".join(parts[:depth]))) is not None:
            there = joined(picked, "/".join(parts[depth:]))
            return Entry(name, "link", 0, posixpath.relpath(f"/{there}", f"/{posixpath.dirname(name)}"))
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := status_of(root, target)).st_mode):
            return _file_entry(name, target, status)
    return None


def files_of(listing: Listing) -> Iterator[tuple[str, str]]:
    """The name and the source of each file, and of each link to one."""
    files = {entry.name: entry.source for entry in listing.entries if entry.kind in ("file", "program")}
    yield from files.items()
    for entry in listing.entries:
        if entry.kind == "link":
            there = posixpath.normpath(posixpath.join(posixpath.dirname(entry.name), entry.source))
            if there in files:
                yield entry.name, files[there]


@contextlib.contextmanager
def open_folder(root: Path, name: str, create: bool = False) -> Iterator[int]:
    with _reach(root, name, create) as reached:
        folder = os.open(".", _FOLDER, dir_fd=reached)
    try:
        yield folder
    finally:
        os.close(folder)


@contextlib.contextmanager
def _reach(root: Path, name: str, create: bool = False) -> Iterator[int]:
    """A descriptor of the folder that serves only as a `dir_fd`."""
    folder = os.open(root, _PASSAGE)
    try:
        for part in name.split("/") if name else ():
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(part, dir_fd=folder)
            parent, folder = folder, os.open(part, _PASSAGE, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


@contextlib.contextmanager
def _beside(root: Path, name: str, create: bool = False) -> Iterator[tuple[int, str]]:
    """The open folder that holds `name`, and its last part. An error gets the whole name."""
    parent, _, last = name.rpartition("/")
    try:
        with _reach(root, parent, create) as folder:
            yield folder, last or "."
    except OSError as error:
        raise OSError(error.errno, error.strerror, name or None) from None


def status_of(root: Path, name: str) -> os.stat_result:
    with _beside(root, name) as (folder, last):
        return os.lstat(last, dir_fd=folder)


def open_file(root: Path, name: str) -> BinaryIO:
    with _beside(root, name) as (folder, last):
        # Without O_NONBLOCK, a FIFO that has taken the file's place would hang this.
        descriptor = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file")
        return open(descriptor, "rb")


def blocks(root: Path, entry: Entry, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """A file's content, up to the size that it had when it was listed."""
    left = (entry.size if stop is None else min(stop, entry.size)) - start
    with open_file(root, entry.source) as file:
        file.seek(start)
        while left > 0:
            checkpoint()
            if not (block := file.read(min(left, BLOCK_BYTES))):
                raise _shrank(entry)
            left -= len(block)
            yield block


def _shrank(entry: Entry) -> OSError:
    return OSError(errno.EIO, "It shrank while it was being read", entry.source)


def make_folder(root: Path, name: str) -> None:
    with _beside(root, joined(name, "."), create=True):
        pass


def create_file(root: Path, name: str, program: bool = False) -> BinaryIO:
    """A new file, in place of any file or link of that name."""
    with _beside(root, name, create=True) as (folder, last):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(last, dir_fd=folder)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return open(os.open(last, flags, 0o777 if program else 0o666, dir_fd=folder), "wb")


def create_link(root: Path, name: str, target: str, below: str = "") -> None:
    """A link may climb only at its start, and no higher than `below`, which holds `name`.

    No chain of such links gets out.
    """
    parts = target.split("/")
    climbs = next((at for at, part in enumerate(parts) if part != ".."), len(parts))
    if not parts[0] or ".." in parts[climbs:] or climbs > name.count("/") or "\0" in target:
        raise InputError(f"the link {quoted(name, 200)} leads out of its folder")
    name = joined(below, name)
    with _beside(root, name, create=True) as (folder, last):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(last, dir_fd=folder)
        os.symlink(target, last, dir_fd=folder)


def write_file(root: Path, name: str, content: Iterable[bytes], program: bool = False) -> None:
    with create_file(root, name, program) as file:
        for block in content:
            checkpoint()
            file.write(block)


def copy_file(source_root: Path, entry: Entry, root: Path, name: str, program: bool) -> None:
    """A clone where the file system can make one, which shares the blocks until either is written."""
    if sys.platform != "linux" or entry.size < BLOCK_BYTES // 16:
        write_file(root, name, blocks(source_root, entry), program)
        return
    with open_file(source_root, entry.source) as source, create_file(root, name, program) as copy:
        with contextlib.suppress(OSError):
            fcntl.ioctl(copy, _FICLONE, source.fileno())
        done = copy.seek(0, os.SEEK_END)
        if done > entry.size:
            copy.truncate(entry.size)
        while done < entry.size:
            checkpoint()
            if not (
                sent := os.sendfile(copy.fileno(), source.fileno(), done, min(entry.size - done, _COPY_BYTES))
            ):
                raise _shrank(entry)
            done += sent


def copy_tree(listing: Listing, root: Path, target: str) -> None:
    """Write what was listed below `target`, or at it if that is one file without a name."""
    for entry in listing.entries:
        checkpoint()
        name = joined(target, entry.name)
        if entry.kind == "folder":
            make_folder(root, name)
        elif entry.kind == "link":
            create_link(root, name, entry.source)
        else:
            copy_file(listing.root, entry, root, name, entry.kind == "program")


def sync_tree(listing: Listing) -> None:
    """Wait until what was listed is on the disk."""
    for entry in listing.entries:
        checkpoint()
        if entry.kind == "folder":
            with open_folder(listing.root, entry.source) as folder:
                os.fsync(folder)
        elif entry.kind != "link":
            with open_file(listing.root, entry.source) as file:
                os.fsync(file)


def move_tree(root: Path, source: str, target: str) -> None:
    """Move a folder, merging it with any at `target`. Files and links that are in the way are replaced."""
    waiting = [(source, target)]
    while waiting:
        checkpoint()
        source, target = waiting.pop()
        is_folder = stat.S_ISDIR(status_of(root, source).st_mode)
        parent, _, old = source.rpartition("/")
        with open_folder(root, parent) as here, _beside(root, target) as (there, new):
            with contextlib.suppress(FileNotFoundError):
                if is_folder and stat.S_ISDIR(os.lstat(new, dir_fd=there).st_mode):
                    with open_folder(root, source) as folder:
                        waiting += ((f"{source}/{name}", f"{target}/{name}") for name in os.listdir(folder))
                    continue
                if is_folder:
                    os.unlink(new, dir_fd=there)
            os.rename(old, new, src_dir_fd=here, dst_dir_fd=there)


def remove_tree(path: Path | str, below: int | None = None) -> None:
    shutil.rmtree(path, ignore_errors=True, dir_fd=below)

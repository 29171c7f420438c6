"""Copies between the node's own folders and a task's. All but `locate` are for `as_task`."""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_node.staging.find_outputs import find_outputs, stamp_outputs
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

# A copy that filled the disk would fail the node's other tasks.
_MOST_OF_FREE_SPACE = 0.9

_Acting = Callable[[], AbstractContextManager[None]]


def locate(rights: Rights, roots: Sequence[Path], address: str, write: bool = False) -> tuple[Path, str]:
    """The first of `roots` that a `file://` address leads into, and the name below it."""
    path = address.removeprefix("file://")
    real = rights.resolve(path)
    for root in roots if path.startswith("/") else ():
        if real.is_relative_to(root):
            rights.require(real, write)
            start = max(root, rights.top(real))
            return start, "/".join(real.relative_to(start).parts)
    raise InputError(f"the node's --allow-path does not cover {quoted(path, 200)}")


def copy_input(
    rights: Rights, roots: Sequence[Path], address: str, folder: Path, name: str, file_name: str
) -> None:
    """Into the task's `folder`: a folder's content at `name`, or a single file at `file_name`."""
    root, source = locate(rights, roots, address)
    try:
        os.lstat(rights.enter(root) / source)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError("the node has no such file or folder", "not_found") from None
    listing = rights.list_tree(root, {"": source})
    if listing.strays:
        raise InputError(
            f"its link {quoted(listing.strays[0], 200)} leads neither into the input nor to a file within"
            " --allow-path: remove the link, or name its target as an input"
        )
    if not listing.entries:
        raise InputError("it is neither a file nor a folder")
    copy_between(
        listing, nullcontext, folder, name if listing.entries[0].kind == "folder" else file_name, as_agent
    )


def check_result_place(rights: Rights, roots: Sequence[Path], address: str) -> None:
    root, name = locate(rights, roots, address, write=True)
    with as_agent():
        folders = list(filter(os.path.isdir, (root / name, *(root / name).parents)))
    if not rights.may(folder := next(filter(rights.reaches, folders)), os.W_OK | os.X_OK):
        raise InputError(
            f"the task's user, {rights.user}, may not write in {quoted(str(folder), 200)}:"
            " open it to that user, or publish elsewhere"
        )


def copy_result(
    rights: Rights,
    roots: Sequence[Path],
    address: str,
    listing: Listing,
    beside: str = "",
    unchanged: Collection[str] = (),
) -> None:
    """The folder gets its name once it is whole and on the disk.

    The `unchanged` files become hard links to those in the folder `beside` it, where that can be done.
    """
    root, name = locate(rights, roots, address, write=True)
    root = rights.enter(root)
    parent, _, last = name.rpartition("/")
    partial = f".{last}.partial"
    with safe_paths.open_folder(root, parent, create=True) as folder:
        if last in os.listdir(folder):
            return
        safe_paths.remove_tree(partial, folder)
        try:
            os.mkdir(partial, dir_fd=folder)
            old, new = safe_paths.joined(parent, beside), safe_paths.joined(parent, partial)
            left = [e for e in listing.entries if not (e.name in unchanged and _link(root, old, new, e.name))]
            copy_between(listing._replace(entries=left), as_agent, root, new, nullcontext)
            safe_paths.sync_tree(safe_paths.list_tree(root, {"": safe_paths.joined(parent, partial)}))
            os.rename(partial, last, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)
        finally:
            safe_paths.remove_tree(partial, folder)


def _link(root: Path, old: str, new: str, name: str) -> bool:
    parent, _, last = name.rpartition("/")
    try:
        with (
            safe_paths.open_folder(root, safe_paths.joined(old, parent)) as there,
            safe_paths.open_folder(root, safe_paths.joined(new, parent), create=True) as here,
        ):
            os.link(last, last, src_dir_fd=there, dst_dir_fd=here, follow_symlinks=False)
    except OSError:
        return False
    return True


def remove_folders(
    rights: Rights, roots: Sequence[Path], address: str, is_unwanted: Callable[[str], bool]
) -> None:
    """Some of those in the folder at `address`."""
    root, name = locate(rights, roots, address, write=True)
    with safe_paths.open_folder(rights.enter(root), name) as folder:
        for each in filter(is_unwanted, os.listdir(folder)):
            safe_paths.remove_tree(each, folder)


def stamp(
    rights: Rights,
    folder: str,
    outputs: Sequence[str],
    restored: str = "",
    borrowed: frozenset[bytes] = frozenset(),
) -> bytes:
    return stamp_outputs(_start_folder(rights, folder), outputs, rights, restored, borrowed)


def copy_outputs(
    rights: Rights, folder: str, outputs: Sequence[str], before: bytes, copy: Path
) -> tuple[str | None, str | None]:
    """Returns the outputs' fault and note. What has its stamp in `before` is left out."""
    listing, fault, note = find_outputs(_start_folder(rights, folder), outputs, before, rights)
    with as_agent():
        if sum(entry.size for entry in listing.entries) > shutil.disk_usage(copy).free * _MOST_OF_FREE_SPACE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    copy_between(listing, nullcontext, copy, "", as_agent)
    return fault, note


def _start_folder(rights: Rights, folder: str) -> Path:
    rights.require(real := rights.resolve(folder))
    return real


def copy_between(listing: Listing, reader: _Acting, root: Path, target: str, writer: _Acting) -> None:
    """As `safe_paths.copy_tree`, with each side opened by its own user."""
    for entry in listing.entries:
        checkpoint()
        if entry.kind in ("folder", "link"):
            with writer():
                safe_paths.copy_tree(listing._replace(entries=[entry]), root, target)
            continue
        with reader():
            file = safe_paths.open_file(listing.root, entry.source)
        name = safe_paths.joined(target, entry.name)
        with file, writer(), safe_paths.create_file(root, name, entry.kind == "program") as written:
            # No further than it was listed, since a file may grow for ever.
            left = entry.size
            while left:
                checkpoint()
                if not (block := file.read(min(left, safe_paths.BLOCK_BYTES))):
                    raise OSError(errno.EIO, "It shrank while it was being read", entry.source)
                left -= written.write(block)

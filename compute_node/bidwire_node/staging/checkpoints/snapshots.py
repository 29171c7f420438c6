"""Copies a checkpoint folder on the node, so that a slow upload reads files that no longer change."""

import contextlib
import errno
import os
import shutil
import time
from contextlib import nullcontext
from pathlib import Path

from bidwire_node.engines.rights import as_agent
from bidwire_node.keeper.disk.free_space import TIGHT_RESERVES
from bidwire_node.staging.checkpoints.rest import Rest, digest, state_digest
from bidwire_node.staging.checkpoints.saves_folder import FILES, Contents, Plan, SavesFolder, Snapshot
from bidwire_node.staging.checkpoints.source import Source
from bidwire_node.staging.local_files import copy_between
from bidwire_shared.files import safe_paths
from bidwire_shared.files.checkpoint_manifest import MANIFEST, Item, Manifest
from bidwire_shared.files.safe_paths import Entry, Listing
from bidwire_shared.model.units import format_size
from bidwire_shared.runtime.disk import reserve_bytes


def contents_of(listing: Listing, rest: Rest) -> Contents:
    return Contents(state_digest(rest.without_logs(listing.entries)), digest(listing.entries))


def items_of(listing: Listing) -> list[Item]:
    return [
        Item(
            e.name, e.kind, e.size, safe_paths.modified_ns(e) if e.stamp else 0, e.source * (e.kind == "link")
        )
        for e in listing.entries
    ]


def take_snapshot(
    source: Source, listing: Listing, rest: Rest, plan: Plan, saves: SavesFolder, has_ended: bool = False
) -> bool:
    """Copy what was listed to `saves.partial`. False if the folder changed meanwhile. Blocks."""
    at, files, state = time.time(), saves.partial / FILES, rest.without_logs(listing.entries)
    with as_agent():
        safe_paths.remove_tree(saves.partial)
        files.mkdir(parents=True)
        (files / MANIFEST).write_bytes(Manifest(1, items_of(listing)).encode())
        changed = _link_unchanged(listing.entries, saves, files)
        disk = shutil.disk_usage(files)
    size = sum(entry.size for entry in changed)
    # Less than the keeper leaves before it would end a task for the disk's sake.
    has_room = size <= max(disk.free - TIGHT_RESERVES * reserve_bytes(disk.total), disk.free // 100)
    # The agent reads a task's own folder only if no task with fewer rights can still change it.
    is_deserted = has_ended and plan.staged.confined and plan.identity.fresh_folder
    if not (has_room or is_deserted) and (plan.staged.user or plan.staged.confined):
        raise OSError(errno.ENOSPC, f"the node's disk has no room for a copy of {format_size(size)}")
    failure = None
    try:
        if has_room and source.rights.user:
            copy_between(listing._replace(entries=changed), nullcontext, files, "", as_agent)
        elif has_room:
            safe_paths.copy_tree(listing._replace(entries=changed), files, "")
    except OSError as error:
        failure = error
    is_whole = rest.without_logs(source.list().entries) == state
    with as_agent():
        if is_whole and not failure:
            live_root = "" if has_room else str(source.real)
            Snapshot(at, contents_of(listing, rest), listing.entries, live_root).write(saves.partial)
            return True
        safe_paths.remove_tree(saves.partial)
    if is_whole and failure:
        raise failure
    return False


def _link_unchanged(entries: list[Entry], saves: SavesFolder, files: Path) -> list[Entry]:
    """Take over what the last snapshot has, and give the entries that are left to copy."""
    known: set[Entry] = set()
    last = files
    # The saver may rename it at any moment.
    with contextlib.suppress(FileNotFoundError, IndexError):
        snapshot = Snapshot.read(last := saves.snapshots()[-1])
        known = set() if snapshot.live_root else set(snapshot.entries)
    changed = []
    for entry in entries:
        if entry.kind == "folder":
            safe_paths.make_folder(files, entry.name)
            continue
        if entry.stamp and entry in known:
            with contextlib.suppress(OSError):
                os.link(last / FILES / entry.name, files / entry.name)
                continue
        changed.append(entry)
    return changed

"""Puts a save in place before its task starts. All of it blocks, and is for `as_task`."""

import contextlib
import os
import stat
from contextlib import nullcontext
from pathlib import Path

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_node.staging.checkpoints.saves_folder import Plan
from bidwire_node.staging.checkpoints.snapshots import items_of
from bidwire_node.staging.checkpoints.source import Source
from bidwire_node.staging.local_files import copy_between
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.checkpoint_manifest import apply_manifest, read_manifest
from bidwire_shared.files.rank_merge import merge_rank
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted


def make_folder(rights: Rights, plan: Plan) -> None:
    root = _root(rights, plan)
    try:
        safe_paths.make_folder(root, plan.name)
    except NotADirectoryError:
        name = quoted(plan.name, 200)
        raise InputError(f"{name} is a file or leads through a link, and must be a real folder") from None


def put_in_place(rights: Rights, plan: Plan, save: Listing | None) -> None:
    """Make the checkpoint's folder hold `save`, or nothing.

    In a caller's folder or a workdir, what was there may be someone's work, so it is moved aside.
    """
    source = Source(rights, plan.staged.folder, plan.name, plan.identity.fresh_folder)
    there = source.list()
    with as_agent():
        wanted = read_manifest(save.root, "").items if save else items_of(there)[:1]
    if items_of(there) == wanted:
        return
    root, identity = _root(rights, plan), plan.identity
    parent, _, last = plan.name.rpartition("/")
    task = f"{identity.job}-{identity.index}"
    # Their names must fit however long the checkpoint's is.
    draft, aside = f".bidwire-restoring-{task}", f"{last[:32]}.replaced-{task}-{identity.number}"
    with safe_paths.open_folder(root, parent) as folder:
        safe_paths.remove_tree(draft, folder)
        try:
            os.mkdir(draft, dir_fd=folder)
            if save:
                _copy(rights, save, root, safe_paths.joined(parent, draft))
            os.chmod(draft, stat.S_IMODE(os.lstat(last, dir_fd=folder).st_mode), dir_fd=folder)
            if len(there.entries) > 1:
                aside += f"-{os.urandom(2).hex()}" * (aside in os.listdir(folder))
                os.rename(last, aside, src_dir_fd=folder, dst_dir_fd=folder)
            with contextlib.suppress(FileNotFoundError):
                safe_paths.remove_tree(last, folder)
            os.rename(draft, last, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            safe_paths.remove_tree(draft, folder)
        if identity.fresh_folder:
            safe_paths.remove_tree(aside, folder)


def add_part(rights: Rights, plan: Plan, save: Listing) -> None:
    """Add another rank's files to the checkpoint in a fresh folder, except those whose names it has."""
    root, draft = _root(rights, plan), f".bidwire-restoring-{os.urandom(8).hex()}"
    try:
        _copy(rights, save, root, draft)
        merge_rank(root, draft, plan.name, None)
    finally:
        safe_paths.remove_tree(root / draft)


def _root(rights: Rights, plan: Plan) -> Path:
    real = rights.resolve(plan.staged.folder)
    rights.require(real / plan.name, write=True)
    return rights.enter(real)


def _copy(rights: Rights, save: Listing, root: Path, name: str) -> None:
    # The manifest has the links, which may lead nowhere but within the checkpoint.
    save = save._replace(entries=[entry for entry in save.entries if entry.kind != "link"])
    if rights.user:
        copy_between(save, as_agent, root, name, nullcontext)
    else:
        safe_paths.copy_tree(save, root, name)
    apply_manifest(root, name)

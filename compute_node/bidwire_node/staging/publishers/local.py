"""Copies a result to a folder which the node's owner has opened with `--allow-path`."""

import os

from bidwire_node.staging.access_rules import AccessRules
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.runtime.threads import in_thread


def check(rules: AccessRules, address: str) -> None:
    rules.locate(address)


async def publish(rules: AccessRules, listing: Listing, result: Result, address: str) -> None:
    await in_thread(_copy, rules, listing, address)


def _copy(rules: AccessRules, listing: Listing, address: str) -> None:
    """The folder gets its name once it is whole and on the disk."""
    root, name = rules.locate(address)
    parent, _, last = name.rpartition("/")
    partial = f".{last}.partial"
    with safe_paths.open_folder(root, parent, create=True) as folder:
        if last in os.listdir(folder):
            return
        safe_paths.remove_tree(partial, folder)
        try:
            os.mkdir(partial, dir_fd=folder)
            safe_paths.copy_tree(listing, root, safe_paths.joined(parent, partial))
            safe_paths.sync_tree(safe_paths.list_tree(root, {"": safe_paths.joined(parent, partial)}))
            os.rename(partial, last, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)
        finally:
            safe_paths.remove_tree(partial, folder)

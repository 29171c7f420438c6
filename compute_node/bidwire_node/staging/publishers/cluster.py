"""Stores a result in the cluster, through the requester."""

from collections.abc import Callable
from pathlib import Path

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.publishers.earlier import NOTHING, Earlier
from bidwire_shared.files.archive import Place
from bidwire_shared.files.folder_transfer import receive_folder, send_folder
from bidwire_shared.files.packing import pack_folder
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.runtime.threads import in_thread


def check(rules: AccessRules, address: str) -> None:
    pass


async def publish(
    rules: AccessRules, listing: Listing, result: Result, address: str, earlier: Earlier = NOTHING
) -> None:
    await send_folder(rules.link, await in_thread(pack_folder, listing, earlier.hashes), result)


async def fetch(rules: AccessRules, result: Result, address: str, path: Path) -> None:
    await receive_folder(rules.link, result, Place.at(path))


async def remove_saves(rules: AccessRules, address: str, is_unwanted: Callable[[str], bool]) -> None:
    """The requester does that."""

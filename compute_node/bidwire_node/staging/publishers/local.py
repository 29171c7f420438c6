"""Copies a result to a folder which the node's owner has opened with `--allow-path`."""

from collections.abc import Callable
from pathlib import Path

from bidwire_node.engines.as_task import as_task
from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.local_files import copy_input, copy_result, locate, remove_folders
from bidwire_node.staging.publishers.earlier import NOTHING, Earlier
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import Result


def check(rules: AccessRules, address: str) -> None:
    locate(rules.rights, rules.paths, address, write=True)


async def publish(
    rules: AccessRules, listing: Listing, result: Result, address: str, earlier: Earlier = NOTHING
) -> None:
    beside = earlier.address.rpartition("/")[2]
    await as_task(copy_result, rules.rights, rules.paths, address, listing, beside, earlier.unchanged)


async def fetch(rules: AccessRules, result: Result, address: str, path: Path) -> None:
    await as_task(copy_input, rules.rights, rules.paths, address, path.parent, path.name, path.name)


async def remove_saves(rules: AccessRules, address: str, is_unwanted: Callable[[str], bool]) -> None:
    await as_task(remove_folders, rules.rights, rules.paths, address, is_unwanted)

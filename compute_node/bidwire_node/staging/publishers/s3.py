"""Stores a result in S3, an object for each file, with the node's credentials."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.publishers.earlier import NOTHING, Earlier
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import COMPLETION, Completion, Result
from bidwire_shared.runtime.threads import in_thread


def check(rules: AccessRules, address: str) -> None:
    rules.urls.check(address)


async def publish(
    rules: AccessRules, listing: Listing, result: Result, address: str, earlier: Earlier = NOTHING
) -> None:
    objects = await in_thread(rules.s3.upload, listing, address, earlier.address, earlier.unchanged)
    await in_thread(rules.s3.write, address + COMPLETION, msgspec.json.encode(Completion(1, objects)))


async def fetch(rules: AccessRules, result: Result, address: str, path: Path) -> None:
    await in_thread(rules.s3.download, f"{address}/", await in_thread(rules.s3.find, f"{address}/"), path)


async def remove_saves(rules: AccessRules, address: str, is_unwanted: Callable[[str], bool]) -> None:
    await in_thread(rules.s3.remove, address, lambda rest: is_unwanted(rest.partition("/")[0]))

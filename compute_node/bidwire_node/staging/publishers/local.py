"""Copies a result to a folder which the node's owner has opened with `--allow-path`."""

from bidwire_node.engines.as_task import as_task
from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.local_files import copy_result, locate
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import Result


def check(rules: AccessRules, address: str) -> None:
    locate(rules.rights, rules.paths, address, write=True)


async def publish(rules: AccessRules, listing: Listing, result: Result, address: str) -> None:
    await as_task(copy_result, rules.rights, rules.paths, address, listing)

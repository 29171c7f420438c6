"""Stores a result in the cluster, through the requester."""

from bidwire_node.staging.access_rules import AccessRules
from bidwire_shared.files.folder_transfer import send_folder
from bidwire_shared.files.packing import pack_folder
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.runtime.threads import in_thread


def check(rules: AccessRules, address: str) -> None:
    pass


async def publish(rules: AccessRules, listing: Listing, result: Result, address: str) -> None:
    await send_folder(rules.link, await in_thread(pack_folder, listing), result)

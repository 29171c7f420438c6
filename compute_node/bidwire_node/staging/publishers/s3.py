"""Stores a result in S3, an object for each file, with the node's credentials."""

import msgspec

from bidwire_node.staging.access_rules import AccessRules
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import COMPLETION, Completion, Result
from bidwire_shared.runtime.threads import in_thread


def check(rules: AccessRules, address: str) -> None:
    rules.urls.check(address)


async def publish(rules: AccessRules, listing: Listing, result: Result, address: str) -> None:
    objects = await in_thread(rules.s3.upload, listing, address)
    await in_thread(rules.s3.write, address + COMPLETION, msgspec.json.encode(Completion(1, objects)))

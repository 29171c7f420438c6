"""The places to which a task's outputs and checkpoints go."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.publishers import cluster, local, s3
from bidwire_node.staging.publishers.earlier import NOTHING, Earlier
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.protocol.transfer import Result


class Publisher(Protocol):
    """A module. Its failures are a `BidwireError` or an `OSError`."""

    def check(self, rules: AccessRules, address: str) -> None:
        """Raise an `InputError` if the node may not publish there."""

    async def publish(
        self,
        rules: AccessRules,
        listing: Listing,
        result: Result,
        address: str,
        earlier: Earlier = NOTHING,
    ) -> None:
        """Put the files at `address`, which is the attempt's own. A restarted agent may do so again."""

    async def fetch(self, rules: AccessRules, result: Result, address: str, path: Path) -> None:
        """Write a checkpoint's save as the folder `path`."""

    async def remove_saves(
        self, rules: AccessRules, address: str, is_unwanted: Callable[[str], bool]
    ) -> None:
        """Remove some of the saves that lie below `address`, chosen by their names there."""


PUBLISHERS: dict[str, Publisher] = {
    "cluster": cluster,
    "local": local,
    "s3": s3,
}

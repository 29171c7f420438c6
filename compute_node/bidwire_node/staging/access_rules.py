"""What a node's storages and publishers may reach, and their means of doing so."""

import copy
from collections.abc import Sequence
from pathlib import Path

from bidwire_node.engines.rights import AGENTS, Rights
from bidwire_node.staging.cache import InputCache
from bidwire_node.staging.url_rules import UrlRules
from bidwire_shared.files.s3 import S3, is_installed
from bidwire_shared.files.transfer_link import TransferLink

# The price of fetching, against 1,000 for a whole GPU left unusable.
FETCH_SURCHARGE = 10.0
# A node that lacks a local input still bids, so that the task fails with that cause if no node has it.
MISSING_SURCHARGE = 1e6


class AccessRules:
    def __init__(self, paths: Sequence[Path], urls: UrlRules, cache: InputCache, link: TransferLink) -> None:
        # The outermost first, since a link may lead anywhere within the folder that is chosen.
        self.paths = sorted((path.resolve() for path in paths), key=lambda path: len(path.parts))
        self.urls, self.cache, self.link = urls, cache, link
        self.s3 = S3()
        self.owner, self.rights = "", AGENTS

    def for_task(self, owner: str, rights: Rights) -> "AccessRules":
        """The same for one client's job. What a hash names in the cache is only for that client."""
        rules = copy.copy(self)
        rules.owner, rules.rights = owner, rights
        return rules

    def offers(self, name: str) -> bool:
        """Whether the storage or publisher is on offer. One that reaches outside the cluster is opt-in."""
        opened = {"local": self.paths, "http": self.urls.any_http, "s3": self.urls.any_s3 and is_installed()}
        return bool(opened.get(name, True))

    def surcharge(self, source: str) -> float:
        return 0.0 if self.cache.has(source) else FETCH_SURCHARGE

"""An input that is copied from a folder which the node's owner has opened with `--allow-path`."""

import os

from bidwire_node.staging.access_rules import MISSING_SURCHARGE, AccessRules
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.errors import InputError
from bidwire_shared.files.safe_paths import list_tree
from bidwire_shared.model.job import Input
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import in_thread


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    if unfinished:
        rules.check_unfinished(item.source)
        return 0.0
    root, name = rules.locate(item.source)
    return 0.0 if os.path.exists(root / name) else MISSING_SURCHARGE


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    def copy() -> None:
        root, name = rules.locate(item.source)
        if not os.path.lexists(root / name):
            raise InputError("the node has no such file or folder")
        listing = list_tree(root, {"": name})
        if listing.strays:
            raise InputError(
                f"its link {quoted(listing.strays[0], 200)} leads neither into the input nor to a file within"
                " --allow-path: remove the link, or name its target as an input"
            )
        if not listing.entries:
            raise InputError("it is neither a file nor a folder")
        target.copy(listing)

    await in_thread(copy)

"""An input that is copied from a folder which the node's owner has opened with `--allow-path`."""

import os

from bidwire_node.engines.as_task import as_task
from bidwire_node.staging.access_rules import MISSING_SURCHARGE, AccessRules
from bidwire_node.staging.inputs.target import Target
from bidwire_node.staging.local_files import copy_input, locate
from bidwire_shared.model.job import Input


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    rights = rules.rights
    if unfinished:
        # What precedes a sweep's placeholder passes if some ending would.
        folder = os.path.dirname(item.source.removeprefix("file://")) or "/"
        if not any(root.is_relative_to(rights.resolve(folder)) for root in rules.paths):
            locate(rights, rules.paths, folder)
        return 0.0
    root, name = locate(rights, rules.paths, item.source)
    return 0.0 if rights.reaches(root / name) and os.path.exists(root / name) else MISSING_SURCHARGE


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    await as_task(copy_input, rules.rights, rules.paths, item.source, *target)

"""An input whose content is in the job itself. With none, and a target that ends in /, an empty folder."""

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.files import safe_paths
from bidwire_shared.model.job import Input
from bidwire_shared.runtime.threads import briefly


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    return 0.0


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    if not item.data and item.target.endswith("/"):
        await briefly(safe_paths.make_folder, target.folder, target.name)
    else:
        await briefly(safe_paths.write_file, target.folder, target.name, [item.data])

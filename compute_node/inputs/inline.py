"""An input whose content is in the job itself. With none, and a target that ends in /, an empty folder."""

from compute_node.inputs.target import Target
from compute_node.reach import Reach
from shared import tree
from shared.job import Input
from shared.threads import in_thread


def is_offered(reach: Reach) -> bool:
    return True


def appraise(reach: Reach, item: Input, unfinished: bool) -> float:
    return 0.0


async def fetch(reach: Reach, job: str, item: Input, target: Target) -> None:
    if not item.data and item.target.endswith("/"):
        await in_thread(tree.make_folder, target.folder, target.name)
    else:
        await in_thread(target.write, item.data)

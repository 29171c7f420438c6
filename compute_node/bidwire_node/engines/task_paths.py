"""Where the paths that a container or a module sees lie in its task's folder."""

import os
from pathlib import Path, PurePosixPath

from bidwire_node.keeper.protocol import NODE_FAILED, StartError
from bidwire_shared.model.units import quoted


def within(folder: Path, path: str) -> Path:
    """`path`, absolute or not, below `folder` and with its links resolved. Inputs may hold any link."""
    real = Path(os.path.realpath(folder / path.lstrip("/")))
    if not real.is_relative_to(folder):
        raise StartError(
            NODE_FAILED, f"{quoted(path, 200)} leads out of the task's folder: remove the link on its way"
        )
    return real


def names_a_file(output: str) -> bool:
    """An absolute output must exist before the task makes it, so only its name can tell."""
    return not output.endswith("/") and bool(PurePosixPath(output).suffix)

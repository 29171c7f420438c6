"""Tells a task that died of a missing Python module, and has no requirements, of the flag."""

import contextlib
import os
import re
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.keeper.link import log_path
from bidwire_node.keeper.protocol import Exited

_TAIL_BYTES = 4096
# The last line of a traceback, what `python -m` says, or the report with which torchrun ends after those.
_MISSING = re.compile(
    rb"(?:ModuleNotFoundError|python[\d.]*): No module named '?([\w.]{1,100})'?[^\n]*"
    rb"(?:\s*\Z|.*ChildFailedError)",
    re.DOTALL,
)


def with_hint(exited: Exited, state_dir: Path) -> Exited:
    """A task whose streams are merged has only stdout."""
    if exited.how != "exited" or exited.error:
        return exited
    path = log_path(state_dir, exited.seq, "stderr" if exited.stderr_bytes else "stdout")
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        if found := _MISSING.search(file.read()):
            hint = (
                f"exit code {exited.exit_code}: the node's Python has no module {found[1].decode()!r}."
                " `--requirements FILE` installs the packages of a requirements.txt or a pyproject.toml"
            )
            return replace(exited, error=hint)
    return exited

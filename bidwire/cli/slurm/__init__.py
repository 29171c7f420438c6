"""sbatch, squeue and the rest, over the client. Each module has its `GRAMMAR`, its `USAGE` and a `main`."""

import os
import shlex
import sys
from pathlib import Path

from bidwire.slurm.runtime.layout import COMMANDS
from bidwire_shared.errors import InputError

_MARK = "# Written by `bidwire slurm-commands`."
_ENTRY = "from bidwire.cli.commands.slurm_commands import main; main()"


def write_commands(folder: str | os.PathLike[str]) -> list[Path]:
    """They use this Python, and find the cluster as `bidwire` does. Any other file of such a name is kept."""
    paths = [Path(folder).absolute() / name for name in COMMANDS]
    for path in paths:
        if os.path.lexists(path) and not (path.is_file() and _MARK.encode() in path.read_bytes()[:100]):
            raise InputError(
                f"{path} exists, and is not Bidwire's: choose a folder of its own, such as ~/slurm-bin"
            )
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path in paths:
        start = shlex.join([sys.executable, "-P", "-c", _ENTRY, path.name])
        path.write_bytes(os.fsencode(f'#!/bin/sh\n{_MARK}\nexec {start} "$@"\n'))
        path.chmod(0o755)
    return paths

"""Asks git which files it tracks, since those belong in an upload even if a `.gitignore` names them."""

import os
import subprocess
from pathlib import Path


def tracked_names(folder: Path) -> set[str]:
    """The tracked files below the folder, submodules' too, and the folders on the way to them."""
    if not any(os.path.lexists(above / ".git") for above in (folder, *folder.parents)):
        return set()
    # A repository's configuration can name a program for git to run, and listing needs none.
    command = [
        "git",
        "-c",
        "core.fsmonitor=",
        "-c",
        "safe.directory=*",
        "ls-files",
        "-z",
        "--recurse-submodules",
    ]
    # In a git hook these name another repository.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        listed = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=False).stdout
    except FileNotFoundError:
        return set()
    names = set()
    for name in filter(None, os.fsdecode(listed).split("\0")):
        while name and name not in names:
            names.add(name)
            name = name.rpartition("/")[0]  # noqa: PLW2901
    return names

"""Finds the folders of this process's cgroup, in either version of cgroups."""

import contextlib
import os
import re
from pathlib import Path

PROC = Path("/proc/self")


def own_cgroups(controller: str, proc: Path = PROC) -> list[Path]:
    """Its own folder first, then those above it, whose limits apply too. Empty if it has none."""
    paths: dict[str, str] = {}
    for line in read_lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    v1 = controller in paths
    own, folders = Path(paths.get(controller if v1 else "", "")), []
    for line in read_lines(proc / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        wanted = (kind == "cgroup" and controller in options.split(",")) if v1 else kind == "cgroup2"
        # A container mounts only its own part of the tree.
        root, point = map(_unescaped, mount.split(" ")[3:5])
        if wanted and own.is_relative_to(root) and ".." not in own.parts:
            below = own.relative_to(root)
            folders += [point / path for path in (below, *below.parents)]
    return folders


def read_lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    return []


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)

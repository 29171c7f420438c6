"""Detects the CPU, memory and disk that this process may use."""

import contextlib
import os
import re
from pathlib import Path

from bidwire_shared.wire import MAX_AMOUNT

_PROC = Path("/proc/self")


def detect_cpu_milli(proc: Path = _PROC) -> int:
    # The affinity mask already reflects a cgroup's cpuset.
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cpus * 1000]
    for folder in _cgroups("cpu", proc):
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(quota * 1000 // period)
    return min(limits)


def detect_memory_bytes(proc: Path = _PROC) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", proc):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder, name)
    return min(limits)


def detect_disk_bytes(folder: Path) -> int:
    """The size of the folder's file system.

    Its free space would count running tasks' files twice after a restart: as taken, and as missing.
    What is really left is checked at each bid.
    """
    disk = file_system_of(folder)
    return min(disk.f_blocks * disk.f_frsize, MAX_AMOUNT)


def file_system_of(folder: Path) -> os.statvfs_result:
    """The folder need not exist yet."""
    return os.statvfs(next(path for path in (folder, *folder.parents) if os.path.exists(path)))


def _cgroups(controller: str, proc: Path) -> list[Path]:
    """The folders of this process's cgroup and of those above it, since the limits of all apply."""
    groups: dict[str, Path] = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    folders = []
    for line in _lines(proc / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container mounts only its own part of the tree.
        root, point = (Path(_unescaped(field)) for field in mount.split(" ")[3:5])
        if groups[kind].is_relative_to(root):
            below = groups[kind].relative_to(root)
            folders += [point / path for path in (below, *below.parents)]
    return folders


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    return []


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. No limit is written as "max" or -1, and gives none."""
    words = [word for name in names for line in _lines(folder / name) for word in line.split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []

"""Detects the CPU, memory and disk that this process may use."""

import os
from pathlib import Path

from bidwire_node.keeper.processes.own_cgroups import PROC, own_cgroups, read_lines
from bidwire_shared.wire import MAX_AMOUNT


def detect_cpu_milli(proc: Path = PROC) -> int:
    # The affinity mask already reflects a cgroup's cpuset.
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cpus * 1000]
    for folder in own_cgroups("cpu", proc):
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(quota * 1000 // period)
    return min(limits)


def detect_memory_bytes(proc: Path = PROC) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in own_cgroups("memory", proc):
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


def rounded(size: int) -> int:
    """Down by under 1%. Equal machines differ by a few pages, and should share their cached prices."""
    dropped_bits = max(size.bit_length() - 8, 0)
    return size >> dropped_bits << dropped_bits


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. No limit is written as "max" or -1, and gives none."""
    words = [word for name in names for line in read_lines(folder / name) for word in line.split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []

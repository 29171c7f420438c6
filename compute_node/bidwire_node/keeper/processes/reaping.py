"""Reaps a child, and takes the kernel's count of what it and the children that it waited for have used."""

import os
import resource
from collections.abc import Container
from typing import NamedTuple

from bidwire_node.keeper.processes.tree import LINUX, mark_of
from bidwire_shared.model.usage import Usage

# The kernel counts resident pages only roughly, and a sandbox's spawner grows a little after its fork.
_SLACK_BYTES = 4 * 2**20
# It only grows, so it is read again only for a peak above it.
_inherited_bytes = [0]


class Used(NamedTuple):
    """`peak_bytes` is the most that any one of the processes had resident."""

    cpu_s: float
    peak_bytes: int

    def plus(self, other: "Used") -> "Used":
        return Used(self.cpu_s + other.cpu_s, max(self.peak_bytes, other.peak_bytes))


NOTHING = Used(0.0, 0)


def used_by(counts: resource.struct_rusage) -> Used:
    return Used(counts.ru_utime + counts.ru_stime, counts.ru_maxrss * (1024 if LINUX else 1))


def reap_one(known: Container[int] | None) -> tuple[int, int, Used, int | None] | None:
    """An ended child's pid, wait status and use, and its mark unless it is `known`. None asks for no mark."""
    pid, mark = -1, None
    try:
        if LINUX and known is not None:
            # Whose an orphan is can be read only until it is reaped.
            if not (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                return None
            pid = ended.si_pid
            mark = None if pid in known else _mark(pid)
        pid, status, counts = os.wait4(pid, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, status, used_by(counts), mark) if pid else None


def _mark(pid: int) -> int | None:
    try:
        return mark_of(pid)
    except OSError:
        return None


def usage_of(used: Used) -> Usage:
    """A child's peak starts at that of the keeper, which it was a copy of. Only a higher one is its own."""
    if used.peak_bytes > _inherited_bytes[0]:
        _inherited_bytes[0] = _own_peak_bytes() + _SLACK_BYTES
    return Usage(used.cpu_s, used.peak_bytes if used.peak_bytes > _inherited_bytes[0] else None)


def _own_peak_bytes() -> int:
    try:
        with open("/proc/self/status", "rb") as status:
            return int(status.read().partition(b"VmHWM:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        # On Linux this one has the peak of the agent that started the keeper.
        return used_by(resource.getrusage(resource.RUSAGE_SELF)).peak_bytes

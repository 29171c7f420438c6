"""Reads from Linux's /proc what each attempt's processes use."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from bidwire_node.keeper.processes import tree

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Target(NamedTuple):
    """An attempt is the processes with its `mark`, or else those below the `root` of its container."""

    mark: int = 0
    root: int = 0


class Processes(NamedTuple):
    """`cpu_s` has the time of each subtree by its top process, with that of the children that were reaped.

    `memory_bytes` counts shared pages once, and no mapped files. `peak_bytes` is the most that any one of
    them has had resident, with its mapped files, and `resident_bytes` the most that one has now.
    """

    cpu_s: dict[int, float]
    memory_bytes: int
    peak_bytes: int
    resident_bytes: int = 0


class _Process(NamedTuple):
    parent: int
    cpu_s: float
    memory_bytes: int
    peak_bytes: int
    resident_bytes: int


class Scanner:
    def __init__(self) -> None:
        # A process gets its mark at birth, so these need no second look.
        self._unmarked: set[int] = set()

    def read(self, targets: Mapping[int, Target]) -> dict[int, Processes]:
        """By seq, for those that have a process. Blocks."""
        marked = self._by_mark() if any(target.mark for target in targets.values()) else {}
        found = {}
        for seq, target in targets.items():
            roots = marked.get(target.mark, []) if target.mark else [target.root]
            if processes := _sum(tree.with_descendants(roots) if target.root else set(roots)):
                found[seq] = processes
        return found

    def _by_mark(self) -> dict[int, list[int]]:
        try:
            pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        except OSError:
            return {}
        self._unmarked &= pids
        marked = defaultdict(list)
        for pid in pids - self._unmarked:
            with contextlib.suppress(OSError):
                if mark := tree.mark_of(pid):
                    marked[mark].append(pid)
                else:
                    self._unmarked.add(pid)
        return marked


def _sum(pids: set[int]) -> Processes | None:
    found: dict[int, _Process] = {}
    # Parents mostly come first. A child that is reaped meanwhile is then missed once, and not counted twice.
    for pid in sorted(pids):
        with contextlib.suppress(OSError, ValueError, IndexError):
            found[pid] = _read(pid)
    if not found:
        return None
    cpu_s: defaultdict[int, float] = defaultdict(float)
    for pid, process in found.items():
        top = pid
        for _ in found:
            if found[top].parent not in found:
                break
            top = found[top].parent
        cpu_s[top] += process.cpu_s
    sizes = [process.memory_bytes for process in found.values()]
    if len(found) > 1:
        sizes = [_proportional(pid, process.memory_bytes) for pid, process in found.items()]
    peak_bytes = max(process.peak_bytes for process in found.values())
    return Processes(dict(cpu_s), sum(sizes), peak_bytes, max(it.resident_bytes for it in found.values()))


def _read(pid: int) -> _Process:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        fields = file.read().rpartition(b")")[2].split()
    sizes = _sizes(f"/proc/{pid}/status")
    memory_bytes = sizes.get(b"RssAnon:", 0) + sizes.get(b"RssShmem:", 0)
    cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
    return _Process(int(fields[1]), cpu_s, memory_bytes, sizes.get(b"VmHWM:", 0), sizes.get(b"VmRSS:", 0))


def _proportional(pid: int, resident_bytes: int) -> int:
    """Forked workers share most of their pages. This walks the page tables, where it may."""
    try:
        sizes = _sizes(f"/proc/{pid}/smaps_rollup")
    except (ProcessLookupError, FileNotFoundError):
        return resident_bytes if os.path.exists(f"/proc/{pid}/exe") else 0
    except OSError:
        return resident_bytes
    if b"Pss_Anon:" in sizes:
        return sizes[b"Pss_Anon:"] + sizes.get(b"Pss_Shmem:", 0)
    return min(sizes.get(b"Pss:", 0), resident_bytes)


def _sizes(path: str) -> dict[bytes, int]:
    with open(path, "rb", buffering=0) as file:
        lines = (line.split() for line in file.read().split(b"\n")[1:] if line.endswith(b" kB"))
        return {words[0]: int(words[1]) * 1024 for words in lines}


def is_in_container(pid: int, container_id: str, mark: int) -> bool:
    """A daemon on another machine, or outside the agent's own container, names pids that are not ours."""
    try:
        with open(f"/proc/{pid}/cgroup", errors="replace") as cgroups:
            return container_id in cgroups.read() or tree.belongs(pid, None, mark)
    except OSError:
        return False

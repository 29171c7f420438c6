"""Memory limits: a cgroup for each limited attempt where the keeper may make one, else watching."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from bidwire_node.keeper.processes import scope
from bidwire_node.keeper.processes.own_cgroups import own_cgroups

# In cgroups v2, a group that limits its children may hold no process itself: they move to this leaf.
DAEMONS_LEAF = "bidwire-daemons"
EVERY_S = 0.25
_LARGEST_CHARGE_BYTES = 2 * 2**20


def claim_cgroup(own: Path) -> Path | None:
    """The folder in which limited cgroups can be made, if any. May raise OSError."""
    if (own / "memory.limit_in_bytes").exists():
        return own if os.access(own, os.W_OK) else None
    parent = own.parent if own.name == DAEMONS_LEAF else own
    # Such a cgroup is systemd's. It could not start a new agent in one that limits its children.
    if parent.suffix in (".service", ".scope") and not parent.name.startswith(scope.PREFIX):
        return None
    control = parent / "cgroup.subtree_control"
    if not os.access(control, os.W_OK) or "memory" not in (parent / "cgroup.controllers").read_text().split():
        return None
    if "memory" in control.read_text().split():
        return parent
    if parent == own:
        (own / DAEMONS_LEAF).mkdir(exist_ok=True)
        for pid in (own / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (own / DAEMONS_LEAF / "cgroup.procs").write_text(pid)
    control.write_text("+memory")
    return parent


class Cgroups:
    """Names one keeper's cgroups. Nothing changes in the hierarchy until a task has a limit."""

    def __init__(self, state_dir: str) -> None:
        self._prefix = f"bidwire-{zlib.crc32(os.fsencode(state_dir)):08x}-"
        is_off = os.environ.get("BIDWIRE_NODE_CGROUPS", "").lower() == "off"
        self._own = None if is_off else next(iter(own_cgroups("memory")), None)

    @functools.cached_property
    def _parent(self) -> Path | None:
        try:
            return claim_cgroup(self._own) if self._own else None
        except OSError:
            return None

    def path_for(self, mark: int) -> str | None:
        return f"{self._parent}/{self._prefix}{mark:x}" if self._parent else None

    def sweep(self) -> None:
        """Remove those of earlier keepers. The kernel refuses for any that is in use."""
        if own := self._own:
            for path in (own.parent if own.name == DAEMONS_LEAF else own).glob(self._prefix + "*"):
                remove_cgroup(str(path))


def make_cgroup(path: str, limit_bytes: int) -> str | None:
    """Returns the file through which a process joins it, or None if it could not be made."""
    try:
        os.mkdir(path)
        return limit_cgroup(Path(path), limit_bytes)
    except OSError:
        remove_cgroup(path)
        return None


def limit_cgroup(group: Path, limit_bytes: int) -> str:
    if (group / "memory.max").exists():
        (group / "memory.max").write_text(str(limit_bytes))
        optional, join_file = {"memory.swap.max": 0, "memory.oom.group": 1}, "cgroup.procs"
    else:
        (group / "memory.limit_in_bytes").write_text(str(limit_bytes))
        # Moving one thread avoids a lock of the whole hierarchy, which takes milliseconds.
        join_file = "tasks"
        # An inherited oom_control of 1 would freeze the task at its limit instead of killing it.
        optional = {
            "memory.memsw.limit_in_bytes": limit_bytes,
            "memory.swappiness": 0,
            "memory.oom_control": 0,
        }
    for name, value in optional.items():
        with contextlib.suppress(OSError):
            (group / name).write_text(str(value))
    return str(group / join_file)


def cgroup_pids(path: str) -> set[int]:
    try:
        # A process outside the keeper's pid namespace is listed as 0.
        return set(map(int, Path(path, "cgroup.procs").read_bytes().split())) - {0}
    except OSError:
        return set()


def cgroup_ran_out(path: str) -> bool:
    """Whether the kernel has killed one of its processes for want of memory."""
    for name in "memory.events", "memory.oom_control":
        with contextlib.suppress(OSError):
            counts = dict(line.split() for line in Path(path, name).read_text().splitlines())
            return counts.get("oom_kill", "0") != "0"
    return False


def cgroup_met_limit(path: str) -> bool:
    """If it never did, a kill was for want of the machine's memory. True where that cannot be told."""
    with contextlib.suppress(OSError):
        return "oom 0" not in Path(path, "memory.events").read_text().splitlines()
    with contextlib.suppress(OSError):
        names = "memory.max_usage_in_bytes", "memory.limit_in_bytes"
        peak, limit = (int(Path(path, name).read_text()) for name in names)
        # A charge of several pages is refused a little short of the limit.
        return peak + _LARGEST_CHARGE_BYTES >= limit
    return True


def remove_cgroup(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def uses_more_than(pids: Iterable[int], limit_bytes: int) -> bool:
    """Leaves out mapped files, and counts the pages that forked workers share only once."""
    import psutil

    resident = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            info = process.memory_info()
            resident[process] = info.rss - getattr(info, "shared", 0)
    if sum(resident.values()) <= limit_bytes:
        return False
    # The exact figure walks the page tables, so it only confirms.
    for process, size in resident.items():
        try:
            exact = process.memory_full_info()
            resident[process] = min(size, getattr(exact, "pss", exact.uss))
        except psutil.NoSuchProcess:
            resident[process] = 0
        except psutil.AccessDenied:
            continue
    return sum(resident.values()) > limit_bytes

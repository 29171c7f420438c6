"""Finds the processes of an attempt, however they have detached themselves.

On Linux each attempt inherits a random *mark*, kept in the soft RLIMIT_LOCKS. The kernel has not
enforced that limit since 2.4, it costs one system call to set, and unlike a session, a variable or a
descriptor it survives everything that a daemon does. The keeper is also child subreaper, so orphans
become its children, and one read tells whether a task left anything behind.

Elsewhere an attempt is its session and the descendants of that.
"""

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterable

LINUX = sys.platform == "linux"
_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36
_PAGE_BYTES = 4096
_MOST_LISTINGS = 8
_MARKS = range(1 << 61, 1 << 62)
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def first_mark() -> int:
    """Counting up from here meets no other keeper's marks, nor those from before a reboot."""
    return _MARKS.start + (int.from_bytes(os.urandom(8)) >> 4)


class Subreaper:
    """The keeper's side: marks what it spawns, and adopts the orphans."""

    def __init__(self) -> None:
        self._own_limit: tuple[int, int] | None = None
        self._children_fd: int | None = None
        if not LINUX:
            return
        with contextlib.suppress(OSError, ValueError):
            limit = resource.getrlimit(_RLIMIT_LOCKS)
            resource.setrlimit(_RLIMIT_LOCKS, (_MARKS.stop, limit[1]))
            resource.setrlimit(_RLIMIT_LOCKS, limit)
            self._own_limit = limit
        import ctypes

        if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0 and _LISTS_CHILDREN:
            self._children_fd = os.open("/proc/thread-self/children", os.O_RDONLY)

    @property
    def marks(self) -> bool:
        return self._own_limit is not None

    def set_mark(self, mark: int | None) -> None:
        """Processes spawned from now on inherit `mark`. None gives the keeper its own limit back."""
        if limit := self._own_limit:
            resource.setrlimit(_RLIMIT_LOCKS, (mark, limit[1]) if mark else limit)

    def children(self) -> list[int]:
        """The keeper's children, adopted ones included. Empty where the system does not list them."""
        if self._children_fd is None:
            return []
        listing = b""
        while part := os.pread(self._children_fd, _PAGE_BYTES, len(listing)):
            listing += part
        return list(map(int, listing.split()))

    def has_only(self, count: int) -> bool:
        """Whether the keeper surely has just this many children, so that no task left any behind."""
        if self._children_fd is None:
            return False
        listing = os.pread(self._children_fd, _PAGE_BYTES, 0)
        return len(listing) < _PAGE_BYTES // 2 and listing.count(b" ") == count

    def members(self, session: int, mark: int, others: Iterable[int]) -> set[int]:
        """An attempt's processes. `others` are children known not to be its own."""
        candidates = set(all_pids() if self._children_fd is None else self.children()).difference(others)
        roots = [pid for pid in candidates if belongs(pid, session, mark)]
        return with_descendants(roots) if roots else set()

    def drop_dead(self, pids: set[int]) -> set[int]:
        """A subreaper's zombies count until it reaps them, since they may have just forked."""
        return pids if self._children_fd is not None else set(filter(is_alive, pids))


def orphans_in_sandbox(init: int, session: int, mark: int) -> set[int]:
    """An attempt's processes that the init of its pid namespace has adopted, with their descendants."""
    seen: set[int] = set()
    # That init reaps at once, so one that was listed may have forked and gone before it is looked at.
    for _ in range(_MOST_LISTINGS):
        if not (new := set(_listed_children(init) if _LISTS_CHILDREN else all_pids()) - seen):
            break
        if roots := [pid for pid in new if belongs(pid, session, mark)]:
            return with_descendants(roots)
        seen |= new
    return set()


def belongs(pid: int, session: int | None, mark: int) -> bool:
    """A mark decides; the session speaks only for a process that has none."""
    try:
        found = mark_of(pid)
        return found == mark if found else os.getsid(pid) == session
    except OSError:
        return False


def mark_of(pid: int) -> int | None:
    """Raises OSError if there is no such process."""
    if not LINUX:
        return None
    with open(f"/proc/{pid}/limits", "rb", buffering=0) as file:
        soft = file.read().partition(b"Max file locks")[2][:40].split()[:1]
    return int(soft[0]) if soft and soft[0].isdigit() and int(soft[0]) in _MARKS else None


def in_other_namespaces(pids: Iterable[int]) -> list[int]:
    """Those that are in a pid namespace below the keeper's, as a container's processes are."""
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/pid") != os.readlink("/proc/self/ns/pid"):
                found.append(pid)
    return found


def all_pids() -> list[int]:
    import psutil

    return psutil.pids()


def is_alive(pid: int) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        # A process whose first thread has exited looks like a zombie while the others run on.
        return process.status() != psutil.STATUS_ZOMBIE or (LINUX and process.num_threads() > 1)
    except psutil.Error:
        return False


def with_descendants(roots: Iterable[int]) -> set[int]:
    children_of = _listed_children if _LISTS_CHILDREN else _scan_children()
    found: set[int] = set()
    pending = list(roots)
    while pending:
        if (pid := pending.pop()) not in found:
            found.add(pid)
            pending += children_of(pid)
    return found


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                children += map(int, file.read().split())
    return children


def _scan_children() -> Callable[[int], list[int]]:
    import psutil

    children: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):
        children.setdefault(process.info["ppid"], []).append(process.pid)
    return lambda pid: children.get(pid, [])


def birth_of(pid: int) -> str | None:
    """Text that no other process with this pid has had or will have. None if there is no such process."""
    if LINUX:
        # Ticks since boot, because psutil's start time moves when the clock is set.
        try:
            with open("/proc/sys/kernel/random/boot_id") as boot, open(f"/proc/{pid}/stat", "rb") as stat:
                return f"{boot.read().strip()}+{int(stat.read().rpartition(b')')[2].split()[19])}"
        except OSError:
            return None
    import psutil

    try:
        return str(psutil.Process(pid).create_time())
    except psutil.Error:
        return None


def ask_to_end(pids: set[int], group: int | None, number: int) -> None:
    """One signal each. Signalling `group` as a whole also reaches a child forked just now."""
    apart = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if os.getpgid(pid) != group:
                apart.append(pid)
    # A stopped process cannot act on it until it is continued.
    for each in number, signal.SIGCONT:
        send_signal([-group, *apart] if group else apart, each)


def send_signal(pids: Iterable[int], number: int) -> None:
    # Parents mostly come first, so that a shell does not run its next line when its child dies.
    for pid in sorted(pids):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)

"""The system calls for namespaces and privileges that Python's `os` lacks. Each raises OSError."""

import ctypes
import os
import signal

NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS = 0x20000, 0x8000000, 0x10000000, 0x20000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, RECURSIVE, UNBINDABLE, PRIVATE, SLAVE = 1 << 12, 1 << 14, 1 << 17, 1 << 18, 1 << 19
_DETACH = 2
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object, path: str | None = None) -> None:
    words = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    if getattr(_libc, name)(*words) != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)


def unshare(flags: int) -> None:
    _call("unshare", flags)


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _call("mount", *texts, flags, options.encode() or None, path=target)


def enter_root(root: str) -> None:
    """Make it the root of this mount namespace, and drop all the rest."""
    os.chdir(root)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _DETACH)
    os.chdir("/")


def drop_privileges() -> None:
    """For good: no setuid program gives any back."""
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def forbid_inspection() -> None:
    """No process of the same user can read this one's memory, nor a child's before it runs a program."""
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)

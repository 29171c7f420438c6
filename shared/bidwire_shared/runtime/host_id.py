"""Tells one machine from another, one boot of a machine from the next, and who runs this."""

import getpass
import hashlib
import os
import sys
from functools import cache
from pathlib import Path

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/systemd/container")


@cache
def machine_id() -> str:
    """Equal for processes that see the same files under `/`, also after a reboot.

    The system's own id is not enough: cloned disks and containers of one image share it, or lack it.
    It is hashed, since systemd asks that it is not sent over a network.
    """
    root = os.stat("/")
    # Containers on the host's network share its name, but each has a root device of its own. A host's
    # device numbers may change at a reboot, so they count only in a container.
    device = root.st_dev if any(map(os.path.exists, _CONTAINER_MARKS)) else 0
    if sys.platform == "darwin":
        # The host name follows the network here, and the hardware's id is never cloned.
        host = _darwin_host_id()
    else:
        host = _read("/etc/machine-id") + os.fsencode(os.uname().nodename)
    return hashlib.sha256(b"bidwire %d %d %b" % (device, root.st_ino, host)).hexdigest()[:32]


@cache
def boot_id() -> str:
    """Changes when the machine restarts, and at no other time."""
    if sys.platform == "darwin":
        found = _darwin_boot_id()
    else:
        found = _read("/proc/sys/kernel/random/boot_id")
    return found.decode()


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes().strip()
    except OSError:
        return b""


def _darwin_host_id() -> bytes:
    import ctypes

    uuid, no_deadline = ctypes.create_string_buffer(16), (ctypes.c_long * 2)()
    ctypes.CDLL(None).gethostuuid(uuid, no_deadline)
    return uuid.raw


def _darwin_boot_id() -> bytes:
    import ctypes

    uuid = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(uuid))
    ctypes.CDLL(None).sysctlbyname(b"kern.bootsessionuuid", uuid, ctypes.byref(size), None, ctypes.c_size_t())
    return uuid.value


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return str(os.getuid())

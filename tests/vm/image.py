"""Builds the virtual machine's disk, and keeps it in the user's cache until its recipe changes."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import platformdirs

HERE = Path(__file__).parent
PROJECT = HERE.parents[1]
_PROGRAMS = ("qemu-system-x86_64", "qemu-img", "debootstrap", "mke2fs")
_PACKAGES = "qemu-system-x86 qemu-utils debootstrap e2fsprogs"


@dataclass(frozen=True)
class Image:
    kernel: Path
    disk: Path
    tree: Path
    """A small second disk, with the working tree as it is now."""


def build(scratch):
    if not all(map(shutil.which, _PROGRAMS)):
        raise OSError(f"The virtual machine needs a Debian host, and: sudo apt-get install {_PACKAGES}")
    tree = _copy_working_tree(scratch / "tree")
    (scratch / "tree.img").touch()
    _run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, scratch / "tree.img", "256M")

    cache = platformdirs.user_cache_path("bidwire-vm", ensure_exists=True)
    system = cache / f"system-{_digest(HERE / 'make-system')}"
    recipe = (HERE / "make-image", PROJECT / "pyproject.toml", *sorted(HERE.glob("guest/*")))
    disk = system / f"{_digest(*recipe)}.img"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not disk.exists() and os.geteuid() != 0:
            raise OSError("Building the virtual machine's disk takes root: sudo make test-vm")
        if not (system / "complete").exists():
            for stale in cache.glob("system-*"):
                # An interrupted debootstrap can leave /proc mounted in there.
                _run("rm", "-rf", "--one-file-system", stale)
            system.mkdir()
            _run(HERE / "make-system", system)
            (system / "complete").touch()
        if not disk.exists():
            for stale in system.glob("*.img"):
                stale.unlink()
            _run(HERE / "make-image", system, tree, disk)
    return Image(system / "vmlinuz", disk, scratch / "tree.img")


def _copy_working_tree(target):
    """With the files' times, so that the guest compiles only those that have changed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in os.fsdecode(subprocess.check_output(listing, cwd=PROJECT)).split("\0"):
        if (PROJECT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(PROJECT / name, target / name)
    _run("chmod", "-R", "a+rX", target)
    return target


def _digest(*paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def _run(*command):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)

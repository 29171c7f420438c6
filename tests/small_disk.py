"""A small file system that a test may fill."""

import contextlib
import os
import shutil
import subprocess

import pytest


@contextlib.contextmanager
def mounted_tmpfs(folder, options="size=64m"):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"{options},mode=755", "tmpfs", folder]
    if os.geteuid() != 0 or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("this process may not mount a tmpfs")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def free_bytes(disk):
    return shutil.disk_usage(disk).free


def fill(path):
    """Take all the room that is left on the small disk that `path` is on."""
    assert shutil.disk_usage(path.parent).total <= 2**30
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**16))

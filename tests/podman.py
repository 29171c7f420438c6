"""Real Podman with a store of its own, no network, and an image made of the machine's static busybox.

With BIDWIRE_TEST_RUNTIME=docker, the machine's Docker daemon takes its place. That is for a throwaway
machine: the tests replace its image of that name, and remove all containers named bidwire-*.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

IMAGE = "busybox:1.37.0"
_CONTAINERS_CONF = """
[containers]
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{root}/tmp"
[network]
network_config_dir = "{root}/networks"
"""
_STORAGE_CONF = """
[storage]
driver = "vfs"
graphroot = "{root}/store"
runroot = "{root}/run"
"""
# A pull can reach only a registry that a test runs on loopback.
_REGISTRIES_CONF = """
[[registry]]
location = "docker.io"
blocked = true
[[registry]]
location = "127.0.0.1"
insecure = true
"""


class Podman:
    """`env` makes another process's podman use the same store."""

    client = "podman"

    def __init__(self, root):
        self.env = {"DOCKER_HOST": f"unix://{root}/no-daemon"}
        for variable, text in (
            ("CONTAINERS_CONF", _CONTAINERS_CONF),
            ("CONTAINERS_STORAGE_CONF", _STORAGE_CONF),
            ("CONTAINERS_REGISTRIES_CONF", _REGISTRIES_CONF),
        ):
            (root / variable).write_text(text.format(root=root))
            self.env[variable] = str(root / variable)

    def __call__(self, *arguments, stdin=b""):
        argv = [self.client, *map(str, arguments)]
        done = subprocess.run(
            argv, env=os.environ | self.env, input=stdin, capture_output=True, timeout=120, check=False
        )
        if done.returncode:
            raise OSError(f"{' '.join(argv)}: {done.stderr.decode().strip()}")
        return done.stdout.decode()

    def containers(self, job=""):
        return self("ps", "--all", f"--filter=name=bidwire-{job}", "--format={{.Names}}").split()


class Docker(Podman):
    client = "docker"

    def __init__(self, root):
        self.env = {
            "DOCKER_HOST": "unix:///var/run/docker.sock",
            "DOCKER_CONFIG": str(root),
            "BIDWIRE_NODE_CONTAINER_RUNTIME": "docker",
            "BIDWIRE_NODE_CONTAINER_FLAG": "--network=none",
        }


def python_files(python="/usr/bin/python3"):
    """What an image needs of the system's Python to run it."""
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"]
    library = Path(subprocess.check_output(ask, text=True).strip())
    linked = subprocess.check_output(["ldd", python, *library.glob("lib-dynload/*.so")], text=True)
    return {python, *map(str, library.rglob("*.py")), *re.findall(r"/[^\s:]+", linked)}


def busybox_tree(without="", files=()):
    busybox, archive = shutil.which("busybox"), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(busybox, "bin/busybox")
        for path in filter(os.path.exists, files):
            tar.add(path)
        for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {
            "busybox",
            without,
        }:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    return archive.getvalue()


@pytest.fixture(scope="session")
def podman():
    docker = os.environ.get("BIDWIRE_TEST_RUNTIME") == "docker"
    if not docker and not all(map(shutil.which, ["podman", "runc", "busybox"])):
        pytest.skip("needs podman, runc and busybox-static")
    # Podman refuses a runroot of over 50 characters, which rules out pytest's folders.
    with tempfile.TemporaryDirectory(prefix="podman-", dir="/tmp", ignore_cleanup_errors=True) as root:
        made = (Docker if docker else Podman)(Path(root))
        try:
            made("import", "--change=ENV PATH=/bin", "-", f"docker.io/library/{IMAGE}", stdin=busybox_tree())
            made("run", "--rm", "--pull=never", "--network=none", "--memory=64m", "--cpus=1", IMAGE, "true")
        except OSError as error:
            if docker:
                raise
            pytest.skip(f"podman cannot run a container with limits here: {error}")
        yield made
        with contextlib.suppress(OSError):
            if docker:
                made("rm", "--force", *made.containers())
            else:
                made("rm", "--all", "--force", "--time=0")

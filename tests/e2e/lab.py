"""The quick start's cluster with two invited clients, on a machine with decoys and stand-in devices.

Run as root, the tests give the cluster's owner a mount namespace of its own. It has the stand-ins in /dev.
If the owner is an ordinary user, it also shows Python and the checkout where a closed folder holds them.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster import PATIENCE_S, Cluster
from tests.compute_node.hardware.fake_nvml import Card, Driver
from tests.places import ROOT

IS_ROOT = os.geteuid() == 0
ORDINARY_UID = 4242
DECOY = "decoy-2f9c"
STAND_IN_DEVICES = ("nvidia0", "nvidia1", "nvidia2", "nvidiactl", "nvidia-uvm")
# Not in NVML's order, as on many real machines.
CARDS = [Card("GPU-a", "A", minor=2), Card("GPU-b", "B", minor=0), Card("GPU-c", "C", minor=1)]
_MAKE_MACHINE = r"""
set -e
devices=$1/dev shown=$1/shown
shift
mount -t tmpfs -o mode=755 none "$devices"
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty "$devices"
for name in $STAND_INS; do cp -a /dev/null "$devices/$name"; done
mkdir -m 1777 "$devices/shm"
ln -s /proc/self/fd "$devices/fd"
mount --move "$devices" /dev
while [ $# != 0 ]; do
    mkdir -p "$shown$2"
    mount --bind "$2" "$shown$2"
    closed="$closed $1"
    shift 2
done
for folder in $(printf '%s\n' $closed | sort -u); do mount --rbind "$shown$folder" "$folder"; done
echo
exec cat
"""


def one_in_ci(owners):
    """A fixture's parameters. Each is a cluster of its own, so only the ordinary user's is not `slow`."""
    return [pytest.param(name, marks=() if name == "user" else pytest.mark.slow) for name in owners]


def _closed_above(path):
    return next((folder for folder in reversed(Path(path).parents) if not folder.stat().st_mode & 1), None)


class Lab(Cluster):
    """`owner` is "user" or "root". The owner's home, `user_home`, lies in `shared`, as in /home."""

    def __init__(self, owner, *flags):
        if owner != "user" and not IS_ROOT:
            pytest.skip("needs root")
        if sys.platform != "linux" or (IS_ROOT and subprocess.call(["unshare", "--mount", "true"])):
            pytest.skip("needs mount namespaces")
        # Not among pytest's folders, which only their user can enter.
        super().__init__(Path(tempfile.mkdtemp(prefix="bidwire-lab-", dir="/tmp")).resolve())
        self.shared, self.outside = self.folder / "shared", self.folder / "outside"
        self.user_home = self.shared / "owner"
        self.project = self.user_home / "project"
        self.home = self.shared / "state"
        self._cleanup = contextlib.ExitStack()
        self._owner, self._flags, self._tokens = owner, flags, {}

    def start(self):
        for folder in self.project, self.user_home / ".ssh", self.outside, self.shared / "sockets":
            folder.mkdir(parents=True)
        for file in self.user_home / ".ssh/id_decoy", self.outside / "file":
            file.write_text(DECOY)
        self.sockets = {name: self._listen(name) for name in ("ssh-agent", "docker", "bus")}
        self.env |= Driver(self.folder / "driver", CARDS).env | {
            "BIDWIRE_HOME": str(self.home),
            "HOME": str(self.user_home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "AWS_SECRET_ACCESS_KEY": DECOY,
            "HF_TOKEN": DECOY,
            "SSH_AUTH_SOCK": self.sockets["ssh-agent"],
            "DOCKER_HOST": f"unix://{self.sockets['docker']}",
            "DBUS_SESSION_BUS_ADDRESS": f"unix:path={self.sockets['bus']}",
        }
        # Open to every user, so that only confinement can be what refuses.
        for path in self.folder, *self.folder.rglob("*"):
            path.chmod(0o777)
        if IS_ROOT:
            self._make_machine()
        paths = "--shared-path", self.shared, "--allow-path", self.project
        self.cli("up", "--detach", "--port", 0, "--name", "head", "--cpu", 8, *paths, *self._flags)
        for name in "ada", "bo":
            self._tokens[name] = self.cli("invite", "client", name).stdout.strip()
        return self

    def _listen(self, name):
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path := str(self.shared / "sockets" / name))
        listener.listen(64)
        return path

    def _make_machine(self):
        for name in "dev", "shown":
            (self.folder / name).mkdir(0o755)
        server = os.path.realpath(os.environ.get("BIDWIRE_NATS_SERVER") or shutil.which("nats-server") or "/")
        needed = (sys.base_prefix, sys.prefix, ROOT, Path(server).parent) if self._owner == "user" else ()
        pairs = [word for path in needed if (closed := _closed_above(path)) for word in (closed, path)]
        holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", _MAKE_MACHINE, "sh", self.folder, *pairs],
            env=os.environ | {"STAND_INS": " ".join(STAND_IN_DEVICES)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            umask=0o022,
        )
        self._cleanup.enter_context(holder)
        assert holder.stdout.readline()
        # Entering leaves the caller's folder, so `popen` names that in place of the empty word.
        self.wrapper = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", "sh", "-c", 'cd "$0"; exec "$@"', ""]
        if self._owner == "user":
            self.wrapper += [
                "setpriv",
                f"--reuid={ORDINARY_UID}",
                f"--regid={ORDINARY_UID}",
                "--clear-groups",
            ]

    def popen(self, *args, **options):
        if self.wrapper:
            self.wrapper[5] = str(options.get("cwd", self.work))
        return super().popen(*args, **options)

    def as_client(self, who, *args, **options):
        """`who` is "ada", "bo" or "owner"."""
        env = {"BIDWIRE_TOKEN": self._tokens[who]} if who != "owner" else {}
        return self.cli(*args, env=env, timeout=4 * PATIENCE_S, **options)

    def close(self):
        super().close()
        self._cleanup.close()
        shutil.rmtree(self.folder, ignore_errors=True)

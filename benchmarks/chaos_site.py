"""The chaos run's cluster: three NATS servers, requesters and agents, in two network namespaces."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from bidwire.local.nats.programs import find_server
from tests.cluster import BIDWIRE, until
from tests.nats_cluster import Accounts
from tests.small_disk import fill

LOST_AFTER_S = 6
SLOTS = 24
COLLEAGUES = ("ada", "bob")
_DISK_BYTES, _LAST_BYTES = 2**30, 16 * 2**20
# Addresses for documentation. Neither namespace has a link to anything but the other.
_NEAR, _FAR = "192.0.2.1", "192.0.2.2"
_HOSTS = (_NEAR, _NEAR, _FAR)


class Member:
    """One daemon. Its output goes to `log_path`, across restarts.

    A server or an agent has a small `disk` of its own, and `full_times` has from when to when it was full.
    """

    def __init__(self, name: str, command: list[str], folder: Path) -> None:
        self.name, self.disk = name, folder / name
        self.full_times: list[tuple[float, float]] = []
        self.log_path = folder / f"{name}.log"
        self.harmed = False
        self._command = command

    def start(self) -> None:
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def harm(self, how: str) -> None:
        self.harmed = True
        self._note(how)
        if how == "kill":
            self.process.kill()
            self.process.wait()
        elif how == "pause":
            self.process.send_signal(signal.SIGSTOP)
        else:
            self._full_since = time.time()
            # It shrinks first, since filling all of it would take seconds.
            self._resize(shutil.disk_usage(self.disk).used + _LAST_BYTES)
            fill(self.disk / "filler")

    def heal(self) -> None:
        self.harmed = False
        self._note("heal")
        if (filler := self.disk / "filler").exists():
            filler.unlink()
            self._resize(_DISK_BYTES)
            self.full_times.append((self._full_since, time.time()))
            # A server of one's own takes no writes again until it is restarted.
            if self.name.startswith("nats"):
                self.process.kill()
                self.process.wait()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
        else:
            self.start()

    def logged(self, event: str) -> list[dict]:
        mark = json.dumps(event)
        lines = self.log_path.read_text(errors="replace").split("\n")[:-1]
        return [json.loads(line) for line in lines if mark in line]

    def _resize(self, size_bytes: int) -> None:
        _run("mount", "-o", f"remount,size={size_bytes}", str(self.disk))

    def _note(self, what: str) -> None:
        with self.log_path.with_name("faults.log").open("a") as log:
            print(datetime.now(UTC).isoformat(), what, self.name, file=log)


class Site:
    """Made inside a network namespace of its own, "near". The last member of each kind is in "far"."""

    def __init__(self, folder: Path, confined: bool) -> None:
        self._folder = folder
        self._in_far = _link_far_namespace()
        url = ",".join(f"nats://{host}:{4222 + n}" for n, host in enumerate(_HOSTS))
        accounts = self._accounts = Accounts(folder, [f"node{n}" for n in range(len(_HOSTS))], COLLEAGUES)
        self.addresses = {"owner": accounts.owner(url)} | {n: accounts.client(url, n) for n in COLLEAGUES}
        config, flags = folder / "requester.toml", partial(accounts.flags, url)
        config.write_text(
            f'replicas = 3\nlost_after = "{LOST_AFTER_S}s"\nowner = "owner"\n'
            '[preemption]\nmin_runtime = "3s"\n'
        )
        # Confined tasks run as nobody, and see only the folders that their node opens.
        self.ledger = folder / "shared" / "ledger"
        self.ledger.parent.mkdir()
        self.ledger.touch()
        self.ledger.chmod(0o666)
        folder.chmod(0o711)
        common = ["--log-format", "json"]
        node = [BIDWIRE, "node", "--cpu", str(SLOTS), "--gpus", "none", *common]
        node += [f"--shared-path={self.ledger.parent}", f"--allow-path={sys.base_prefix}"]
        node += [] if confined else [f"--trust={name}" for name in COLLEAGUES]
        self.servers = self._three("nats", lambda n: [find_server(), "-c", self._server_config(n)])
        self.requesters = self._three(
            "requester",
            lambda _: [BIDWIRE, "requester", "--config", str(config), *common, *flags("requester")],
        )
        self.agents = self._three(
            "node",
            lambda n: [*node, f"--name=node{n}", f"--state-dir={folder}/node{n}/state", *flags(f"node{n}")],
        )
        self.members = [*self.servers, *self.requesters, *self.agents]

    def start(self) -> None:
        for member in (*self.servers, *self.agents):
            member.disk.mkdir()
            _run("mount", "-t", "tmpfs", "-o", f"size={_DISK_BYTES},mode=755", "tmpfs", str(member.disk))
        for server in self.servers:
            server.start()
        until(lambda: all("Server is ready" in s.log_path.read_text() for s in self.servers), "NATS")
        for member in (*self.requesters, *self.agents):
            member.start()
        until(lambda: all(agent.logged("joined the cluster") for agent in self.agents), "the nodes")

    def epochs(self) -> dict[int, Member]:
        return {line["epoch"]: member for member in self.requesters for line in member.logged("leading")}

    def leader(self) -> Member:
        """The requester that took the lead last."""
        epochs = self.epochs()
        return epochs[max(epochs)]

    def set_link(self, state: str) -> None:
        _run("ip", "link", "set", "near", state)

    def _three(self, kind, command) -> list[Member]:
        return [
            Member(f"{kind}{n}", [*(self._in_far if host == _FAR else []), *command(n)], self._folder)
            for n, host in enumerate(_HOSTS)
        ]

    def _server_config(self, number: int) -> str:
        routes = ", ".join(f'"nats://{host}:{6222 + n}"' for n, host in enumerate(_HOSTS))
        path = self._folder / f"nats{number}.conf"
        path.write_text(
            f'server_name: nats{number}\nlisten: "{_HOSTS[number]}:{4222 + number}"\n'
            f'jetstream {{ store_dir: "{self._folder}/nats{number}", max_file_store: 100GB }}\n'
            f'cluster {{ name: chaos, listen: "{_HOSTS[number]}:{6222 + number}", routes: [{routes}] }}\n'
            f"{self._accounts.settings}"
        )
        return str(path)


def _link_far_namespace() -> list[str]:
    """Make the second namespace and a cable to it. Returns the prefix that runs a command there."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    far = f"/proc/{holder.pid}/ns/net"
    until(lambda: os.readlink(far) != os.readlink("/proc/self/ns/net"), "the second namespace")
    in_far = ["nsenter", f"--net={far}"]
    _run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", str(holder.pid))
    for prefix, device, address in ([], "near", _NEAR), (in_far, "far", _FAR):
        _run(*prefix, "ip", "address", "add", f"{address}/30", "dev", device)
        _run(*prefix, "ip", "link", "set", device, "up")
        _run(*prefix, "ip", "link", "set", "lo", "up")
    return in_far


def _run(*command: str) -> None:
    subprocess.run(command, check=True)

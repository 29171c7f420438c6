"""Real NATS servers with settings of a test's own choosing, alone or as a cluster of three."""

import contextlib
import signal
import socket
import subprocess
import time

import anyio
import msgspec
import pytest

from bidwire.local.nats.accounts import Member, accounts_config, new_builtin_users, new_password
from bidwire.local.nats.nats_server import HOST, listening_port, url_of
from bidwire.local.nats.programs import find_server
from bidwire_shared.protocol.subjects import DEFAULT_PREFIX
from bidwire_shared.transport.address import Address


class CustomServer:
    """It starts again on the same port and store. `jetstream` is that block's settings, or None for none."""

    def __init__(self, folder, settings="", jetstream="max_file_store: 100GB"):
        self.folder = folder
        self.port = -1
        self.process = None
        folder.mkdir(exist_ok=True)
        if jetstream is not None:
            settings += f'\njetstream {{ store_dir: "{folder}"\n{jetstream} }}'
        (folder / "server.conf").write_text(settings + "\n")

    @property
    def url(self):
        return url_of(self.port)

    def start(self):
        for stale in self.folder.glob("*.ports"):
            stale.unlink()
        command = [find_server(), "-c", "server.conf", "-a", HOST, "-p", str(self.port), "-l", "server.log"]
        self.process = subprocess.Popen([*command, "--ports_file_dir", "."], cwd=self.folder)
        deadline = time.monotonic() + 60
        while (port := listening_port(self.folder)) is None:
            assert self.process.poll() is None and time.monotonic() < deadline, f"see {self.folder}"
            time.sleep(0.005)
        self.port = port

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class NatsCluster:
    """`servers` is keyed by server name, and `url` lists them all."""

    def __init__(self, servers):
        self.servers = servers

    @property
    def url(self):
        return ",".join(server.url for server in self.servers.values())


class Accounts:
    """Those of `up`, for servers that are configured by hand. `settings` goes in each one's file."""

    def __init__(self, folder, nodes, clients=()):
        self._folder, self._builtin = folder, new_builtin_users("owner")
        members = {name: Member("node", name, new_password()).credentials for name in nodes}
        self._clients = {name: Member("client", name, new_password()).credentials for name in clients}
        self.settings = accounts_config(DEFAULT_PREFIX, self._builtin, (members | self._clients).values())
        for name, credentials in {"requester": self._builtin.requester, **members}.items():
            (folder / f"{name}.json").write_bytes(msgspec.json.encode(credentials))

    def flags(self, url, name):
        """For the requester, or for the node of this name."""
        return ["--url", url, "--credentials", str(self._folder / f"{name}.json")]

    def owner(self, url):
        return Address(url, credentials=self._builtin.owner)

    def client(self, url, name):
        return Address(url, credentials=self._clients[name])


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


async def until(condition, timeout_s=60):
    """Wait for a plain or an async condition."""
    with anyio.fail_after(timeout_s):
        while not (await result if hasattr(result := condition(), "__await__") else result):  # noqa: ASYNC110
            await anyio.sleep(0.01)


@pytest.fixture
def custom_server(tmp_path_factory):
    """Starts a `CustomServer` each time that it is called."""
    servers = []

    def start(*args, **options):
        servers.append(CustomServer(tmp_path_factory.mktemp("nats"), *args, **options))
        servers[-1].start()
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def nats_cluster(custom_server):
    """Three servers, which may still be electing their leader."""
    ports = free_ports(3)
    routes = ", ".join(f'"{url_of(port)}"' for port in ports)
    servers = {}
    for number, port in enumerate(ports):
        cluster = f'cluster {{ name: test, listen: "{HOST}:{port}", routes: [{routes}] }}'
        servers[f"s{number}"] = custom_server(f"server_name: s{number}\n{cluster}")
    return NatsCluster(servers)

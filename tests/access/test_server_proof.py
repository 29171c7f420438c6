"""Nothing is sent to a server that has not proved itself, on loopback too, whichever release came first."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
from unittest import mock

import pytest

import bidwire
from bidwire.home.tokens import parse_token
from bidwire.local.nats import listening, nats_server
from bidwire.local.nats.programs import find_server
from bidwire_shared.errors import ClusterError
from bidwire_shared.transport.connection import try_entering
from tests.cluster import until
from tests.e2e.scene import Held, finish
from tests.e2e.test_upgrade import stop_up
from tests.last_release import old_code


@contextlib.contextmanager
def stand_in(url):
    """Takes the cluster's port, greets as NATS does, and gives what each caller sent."""
    heard = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as caller, contextlib.suppress(ConnectionError):
                    caller.sendall(b'INFO {"auth_required":true,"max_payload":1048576}\r\n')
                    heard.append(caller.recv(4096))

    with socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))) as server:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield heard
        finally:
            server.shutdown(socket.SHUT_RDWR)
    assert not any(heard), heard


def test_whoever_takes_the_port_of_a_stopped_cluster_is_sent_nothing(cluster):
    cluster.cli("up", "--detach", "--port=0", "--no-node")
    url, ada = cluster.issuer.access_list().url, cluster.token("client", "ada").encode()
    local = url.replace("127.0.0.1", "localhost")
    cluster.cli("jobs", "--url", local)
    with_password = url.replace("//", f"//client.ada:{parse_token(ada, '').password}@")
    far = {"BIDWIRE_HOME": str(cluster.folder / "far")}
    stop_up(cluster)
    with stand_in(url) as heard:
        for words, env in [
            (["run", "--", "true"], {}),
            (["jobs"], {"BIDWIRE_URL": with_password}),
            (["join", ada], far),
            (["node", "--name=b"], {}),
            (["requester"], {}),
        ]:
            assert "nothing was sent" in cluster.cli(*words, env=env, code=125).stderr
        cluster.cli("revoke", "ada")
        cluster.cli("down")
        assert "nothing was sent" in cluster.cli("submit", "--url", local, "--", "true", code=125).stderr
        assert heard


def test_whoever_takes_the_port_of_a_temporary_cluster_is_sent_nothing():
    with bidwire.TemporaryCluster() as temporary:
        address = temporary.address
        asyncio.run(try_entering(address))
    with stand_in(address.url), pytest.raises(ClusterError, match="nothing was sent"):
        asyncio.run(try_entering(address))


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_last_releases_loopback_tokens_go_on_working_and_check_the_server(cluster):
    today, old = cluster.env, cluster.env | old_code(cluster.folder / "old")
    far = {"BIDWIRE_HOME": str(cluster.folder / "far")}
    cluster.env = old
    cluster.cli("up", "--detach", "--port=0", "--no-node")
    ada, b = (cluster.cli("invite", *who).stdout.strip() for who in (("client", "ada"), ("node", "b")))
    assert not parse_token(ada, "").authority
    cluster.cli("join", ada, env=far)
    agent = cluster.popen("node", "--join", b, env=far, stderr=subprocess.DEVNULL)
    job = Held(cluster).started()

    # That release's server has no certificate: only its own home can tell that it is the cluster's.
    cluster.env, url = today, parse_token(ada, "").url
    cluster.cli("jobs", env={"BIDWIRE_TOKEN": ada})
    assert "have the head upgraded and restarted" in cluster.cli("jobs", env=far, code=125).stderr
    agent.send_signal(signal.SIGSTOP)  # It is of that release, and would send its password.
    stop_up(cluster)
    with stand_in(url):
        for env in {}, far:
            assert "nothing was sent" in cluster.cli("jobs", env=env, code=125).stderr
    cluster.cli("up", "--detach")
    agent.send_signal(signal.SIGCONT)
    assert job.id in cluster.cli("jobs", env=far).stdout
    job.release()
    assert finish(cluster, job.id) == [("b", "succeeded")]
    assert parse_token(cluster.cli("invite", "client", "ada").stdout, "").authority


@pytest.mark.parametrize(
    ("listen", "bound"),
    [
        ("0.0.0.0", "0.0.0.0"),
        ("::", "::"),
        ("[::1]", "::1"),
        ("localhost", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
    ],
)
def test_the_server_listens_where_it_is_told_and_nowhere_else(tmp_path, listen, bound):
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*alone, "true"], capture_output=True, check=False).returncode:
        pytest.skip("network namespaces are not available")
    if ":" in bound and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this machine has no IPv6")
    with mock.patch.object(listening, "_bind"):
        command = nats_server.server_command(
            find_server(), tmp_path, 4222, False, None, listening.resolve(listen)
        )
    with subprocess.Popen([*alone, *command], stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: nats_server.listening_port(tmp_path), "it to listen")
            listed = subprocess.check_output(
                ["nsenter", "-t", str(server.pid), "-n", "ss", "-Hltn"], text=True
            )
            assert nats_server.reload(tmp_path)
        finally:
            server.kill()
    assert [
        row.split()[3].rpartition(":")[0].strip("[]").replace("*", "::") for row in listed.splitlines()
    ] == [bound]

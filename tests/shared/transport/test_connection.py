import asyncio
import socket

import anyio
import psutil
import pytest

from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.transport import connection as module
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.credentials import Credentials
from tests.nats_cluster import custom_server, free_ports, until  # noqa: F401

pytestmark = pytest.mark.anyio


class Probe:
    """A connection that notes what happens to it."""

    def __init__(self, url, **address):
        self.connects, self.troubles, self.heard = [], [], []
        self.connection = Connection(
            Address(url, **address), "inbox", lambda: self.connects.append(1), self.troubles.append
        )

    async def hear(self, message):
        self.heard.append(message.data)

    async def echo(self, data):
        await self.connection.publish("topic", data)
        await until(lambda: data in self.heard)

    async def __aenter__(self):
        await self.connection.subscribe("topic", self.hear)
        await self.connection.open()
        return self

    async def __aexit__(self, *_):
        await self.connection.close()


@pytest.fixture
def serve(custom_server):  # noqa: F811
    return lambda settings="": custom_server(settings, jetstream=None)


@pytest.mark.parametrize("url", ["", "http://127.0.0.1", "127.0.0.1:port", "127.0.0.1:0", "127.0.0.1,"])
async def test_a_wrong_address_is_bad_input(url):
    with pytest.raises(InputError, match="nats://HOST:PORT"):
        Connection(Address(url))


async def test_a_closed_port_is_named_without_the_password():
    (port,) = free_ports(1)
    with pytest.raises(ClusterError, match=f"at nats://127.0.0.1:{port}") as refusal:
        await Connection(Address(f"me:secret@127.0.0.1:{port}")).open()
    assert refusal.value.code == "unreachable" and "secret" not in str(refusal.value)


async def test_a_port_that_says_nothing_is_given_up(monkeypatch):
    monkeypatch.setattr(module, "_CONNECT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(ClusterError, match="did not answer"):
        await Connection(Address(f"127.0.0.1:{mute.getsockname()[1]}")).open()


async def test_a_wrong_password_fails_at_once_and_leaks_no_socket(serve):
    server = serve("authorization { user: me, password: right }")
    with pytest.raises(ClusterError, match="refuses these credentials"):
        await Connection(Address(f"me:wrong@127.0.0.1:{server.port}")).open()
    sockets = psutil.Process().net_connections
    await until(lambda: not any(one.raddr and one.raddr.port == server.port for one in sockets()))
    async with Probe(f"me:right@127.0.0.1:{server.port}") as probe:
        await probe.echo(b"in")


async def test_one_refusal_is_not_believed_since_a_reload_causes_those(serve, monkeypatch):
    server, real = serve("authorization { user: me, password: right }"), module.connect_options
    passwords = iter(["wrong", "right"])
    monkeypatch.setattr(
        module, "connect_options", lambda _: real(Credentials(user="me", password=next(passwords)))
    )
    async with Probe(server.url) as probe:
        await probe.echo(b"in")
        assert probe.connection.refusal is None


async def test_a_patient_caller_waits_for_the_server(serve):
    server = serve()
    server.kill()
    probe = Probe(server.url)
    opening = asyncio.create_task(probe.connection.open(patient=True))
    await until(lambda: probe.troubles)
    server.start()
    await opening
    assert probe.connection.client.is_connected
    await probe.connection.close()


async def test_subscriptions_outlive_any_number_of_failed_attempts_and_nothing_is_buffered(
    serve, monkeypatch
):
    monkeypatch.setattr(module, "_RETRY_S", 0)
    server, clients = serve(), []
    async with Probe(server.url) as probe:
        real = module.NatsClient
        monkeypatch.setattr(module, "NatsClient", lambda: clients.append(1) or real())
        server.kill()
        await until(lambda: len(clients) > 70)
        await probe.connection.publish("topic", b"stale")
        server.start()
        await until(lambda: len(probe.connects) == 2)
        await probe.echo(b"fresh")
        assert probe.heard == [b"fresh"]


async def test_another_server_of_the_list_takes_over(serve):
    first, second = serve(), serve()
    async with Probe(f"{first.url}, {second.url}") as probe:
        first.kill()
        await until(lambda: len(probe.connects) == 2)
        await probe.echo(b"moved")


async def test_subscribing_again_replaces_and_unsubscribing_lasts(serve):
    server = serve()
    async with Probe(server.url) as probe:
        await probe.connection.subscribe("topic", probe.hear)
        await probe.connection.subscribe("gone", probe.hear)
        await probe.connection.unsubscribe("gone")
        await probe.echo(b"one")
        server.kill()
        server.start()
        await until(lambda: len(probe.connects) == 2)
        await probe.connection.publish("gone", b"unheard")
        await probe.echo(b"two")
        assert probe.heard == [b"one", b"two"]


async def test_an_oversize_message_is_reported_and_a_fatal_one_is_survived(serve):
    async with Probe(serve().url) as probe:
        await probe.connection.publish("topic", b"x" * (2**20 + 1))
        assert "over the server's limit" in probe.troubles[0]
        # The client does not count headers, and the server closes the connection.
        await probe.connection.client.publish("topic", b"x" * 2**20, headers={"a": "b"})
        await until(lambda: len(probe.connects) == 2)
        await probe.echo(b"alive")


@pytest.mark.parametrize(
    "sent",
    [
        b"PUB topic \xff 0\r\n\r\n",
        b"HPUB topic 1 1\r\nx\r\n",
        b"HPUB topic 14 14\r\nNATS/1.0 \xff\r\n\r\n\r\n",
    ],
)
async def test_a_malformed_reply_subject_or_header_costs_only_its_own_message(serve, sent):
    server = serve()
    async with Probe(server.url) as probe:
        await probe.echo(b"ready")
        with socket.create_connection(("127.0.0.1", server.port)) as sender:
            sender.sendall(b'CONNECT {"headers": true}\r\n' + sent + b"PUB topic 4\r\nnext\r\n")
            await until(lambda: b"next" in probe.heard or len(probe.connects) > 1)
        assert probe.heard == [b"ready", b"next"]
        assert probe.troubles == ["NATS: dropped a malformed message on b'topic'"]


async def test_a_permission_error_is_reported(serve):
    server = serve('authorization { users [{user: me, password: p, permissions {publish: "topic"}}] }')
    async with Probe(f"me:p@127.0.0.1:{server.port}") as probe:
        await probe.connection.publish("other", b"")
        await until(lambda: any("permissions violation" in trouble for trouble in probe.troubles))
        await probe.echo(b"alive")


async def test_a_stalled_server_holds_a_sender_back_until_it_is_cancelled(serve):
    server = serve()
    async with Probe(server.url) as probe:
        server.pause()
        with anyio.move_on_after(0.2) as scope:
            for _ in range(200):
                await probe.connection.publish("void", b"x" * 500_000)
        server.resume()
        assert scope.cancelled_caught
        await probe.echo(b"alive")


async def test_a_stalled_server_is_left_even_with_data_unsent(serve, monkeypatch):
    monkeypatch.setattr(module, "_PING_S", 0.2)
    monkeypatch.setattr(module, "_WATCH_S", 0.05)
    first, second = serve(), serve()
    async with Probe(f"{first.url},{second.url}") as probe:
        first.pause()
        while probe.connection.client.is_connected and len(probe.connects) == 1:
            await probe.connection.publish("void", b"x" * 500_000)
        await until(lambda: len(probe.connects) >= 2)
        await probe.echo(b"moved")
        first.kill()


async def test_closing_sends_the_last_message_even_when_cancelled(serve):
    server = serve()
    async with Probe(server.url) as listener, Probe(server.url) as leaving:
        await listener.echo(b"ready")
        with anyio.CancelScope() as scope:
            scope.cancel()
            await leaving.connection.publish("topic", b"goodbye")
            await leaving.connection.close()
        await until(lambda: b"goodbye" in listener.heard and leaving.connection.client.is_closed)


async def test_a_plain_handler_that_fails_costs_only_its_own_message(serve):
    async with Probe(serve().url) as probe:
        await probe.connection.subscribe("topic", lambda message: probe.heard.append(1 // int(message.data)))
        for data in b"0", b"1":
            probe.connection.send("topic", data)
        await until(lambda: probe.heard == [1])
        assert probe.troubles == ["NATS: integer division or modulo by zero"]


@pytest.mark.parametrize("subject", ["topic 0\r\n\r\nPUB topic", " topic", "topic\n"])
async def test_a_subject_cannot_carry_a_command(serve, subject):
    async with Probe(serve().url) as probe:
        probe.connection.send(subject, b"")
        await probe.echo(b"next")
        assert (probe.heard, probe.connects) == ([b"next"], [1])

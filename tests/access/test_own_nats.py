"""A NATS server that someone else configured: each way of proving oneself, and the documented accounts."""

import base64
import json
import os
import re
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import nkeys
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import bidwire
from bidwire.home.discovery import find_cluster
from bidwire.local.nats.programs import find_server, version_of
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.transport.connection import try_entering
from tests.cluster import PATIENCE_S
from tests.nats_cluster import CustomServer, custom_server  # noqa: F401
from tests.places import ROOT

PAGE = (ROOT / "docs" / "reference" / "own-nats.md").read_text()


@pytest.fixture
def serve(custom_server):  # noqa: F811
    return lambda settings: custom_server(settings, jetstream=None).url


@pytest.fixture
def enter(tmp_path):
    """Connect with a credentials file that holds this text, or these keys."""

    async def with_file(url, text="", **keys):
        (tmp_path / "credentials").write_text(text or json.dumps(keys), newline="")
        await try_entering(find_cluster(url, str(tmp_path / "credentials")))

    return with_file


def self_signed(folder, stem):
    """STEM.pem and STEM.key, good for a server on loopback and for a client."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={stem}"), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / f"{stem}.pem").write_bytes(certificate.public_bytes(pem))
    (folder / f"{stem}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return f'cert_file: "{folder}/{stem}.pem", key_file: "{folder}/{stem}.key"'


def new_key(kind=nkeys.PREFIX_BYTE_USER):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def jwt(issuer, subject, kind, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iat": int(time.time()), "iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    body["nats"] = {"type": kind, "version": 2, **claims}
    signed = b".".join(
        part(json.dumps(one).encode()) for one in ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    )
    return (signed + b"." + part(issuer.sign(signed))).decode()


def refused(code="refused"):
    return pytest.raises(ClusterError, check=lambda error: error.code == code)


@pytest.mark.anyio
async def test_a_password_comes_from_a_file_the_variables_or_the_address(serve, enter, monkeypatch):
    url = serve('authorization { user: me, password: "p@ss/wörd" }')
    await enter(url, user="me", password="p@ss/wörd")
    await try_entering(find_cluster(url.replace("//", "//me:p%40ss%2Fwörd@")))
    monkeypatch.setenv("BIDWIRE_NATS_USER", "me")
    monkeypatch.setenv("BIDWIRE_NATS_PASSWORD", "p@ss/wörd")
    await try_entering(find_cluster(url))
    with refused():
        await enter(url, user="me", password="wrong")


@pytest.mark.anyio
async def test_a_servers_token(serve, enter):
    url = serve('authorization { token: "right" }')
    await enter(url, token="right")
    await try_entering(find_cluster(url.replace("//", "//right@")))
    with refused():
        await enter(url, token="wrong")


@pytest.mark.anyio
async def test_an_nkey(serve, enter):
    key = new_key()
    url = serve(f"authorization {{ users: [{{ nkey: {key.public_key.decode()} }}] }}")
    await enter(url, nkey=key.seed.decode())
    await enter(url, f"{key.seed.decode()}\r\n")
    with refused():
        await enter(url, nkey=new_key().seed.decode())
    with pytest.raises(InputError, match="not a user's nkey seed"):
        await enter(url, nkey=key.public_key.decode())


@pytest.mark.anyio
async def test_a_creds_file(serve, enter):
    operator, account = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    user, limits = new_key(), {"subs": -1, "data": -1, "payload": -1}
    account_jwt = jwt(operator, account, "account", limits=limits | {"conn": -1})
    url = serve(
        f'operator: "{jwt(operator, operator, "operator")}"\nresolver: MEMORY\n'
        f'resolver_preload {{ {account.public_key.decode()}: "{account_jwt}" }}'
    )
    signed = jwt(account, user, "user", **limits)
    first_half = f"-----BEGIN NATS USER JWT-----\n{signed}\n------END NATS USER JWT------\n"
    second_half = "\n-----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n".format
    await enter(url, first_half + second_half(user.seed.decode()))
    await enter(url, (first_half + second_half(user.seed.decode())).replace("\n", "\r\n"))
    with refused():
        await enter(url, first_half + second_half(new_key().seed.decode()))
    with pytest.raises(InputError, match="not a whole NATS"):
        await enter(url, first_half)


@pytest.mark.anyio
async def test_tls_checks_the_authority_the_name_and_a_clients_certificate(serve, enter, tmp_path):
    self_signed(tmp_path, "client")
    url = serve(
        f'tls {{ {self_signed(tmp_path, "server")}, ca_file: "{tmp_path}/client.pem", verify: true }}'
    )
    mine = {"cert": "client.pem", "key": "client.key"}
    await enter(url, ca="server.pem", **mine)
    await enter(url, ca=(tmp_path / "server.pem").read_text(), **mine)
    for doubted in {}, {"ca": "client.pem"}, {"ca": "server.pem", "tls_name": "other"}:
        with refused("untrusted"):
            await enter(url, **mine, **doubted)
    with pytest.raises(ClusterError):
        await enter(url, ca="server.pem")
    with pytest.raises(InputError, match=r"absent\.pem as an authority"):
        await enter(url, ca="absent.pem")


@pytest.mark.anyio
async def test_a_tls_address_alone_forbids_plain_text(serve):
    with refused("no_tls"):
        await try_entering(find_cluster(serve("").replace("nats:", "tls:")))


@pytest.mark.anyio
async def test_tls_before_the_greeting(serve, enter, tmp_path):
    if version_of(find_server()) < (2, 10, 4):
        pytest.skip("handshake_first needs nats-server 2.10.4")
    url = serve(f"tls {{ {self_signed(tmp_path, 'server')}, handshake_first: true }}")
    await enter(url, ca="server.pem", tls_first=True)


def test_the_documented_accounts_and_files_work_as_they_are_pasted(cluster):
    (configuration,) = re.findall(r"```text\n(# nats.conf\n.*?)```", PAGE, re.DOTALL)
    for name, text in re.findall(r"^\| `([\w-]+\.json)` \| `(.*)` \|$", PAGE, re.MULTILINE):
        (cluster.work / name).write_text(text)
    cluster.nats = CustomServer(cluster.folder / "nats", configuration, jetstream=None)
    self_signed(cluster.nats.folder, "server")
    (cluster.work / "ca.pem").write_bytes((cluster.nats.folder / "server.pem").read_bytes())
    cluster.nats.start()
    url = cluster.env["BIDWIRE_URL"] = cluster.nats.url.replace("nats:", "tls:")
    requester = cluster.start_requester("", "--credentials=requester.json", wait=False)
    cluster.add_node("gpu-1", "--credentials=gpu-1.json", "--cpu=2")
    requester.wait_ready()

    (cluster.work / "in.txt").write_text("hello")
    copy = ("--upload=in.txt", "--output=out", "--name=copy", "--", "sh", "-c", "tee out < in.txt")
    assert cluster.cli("run", "--credentials=ada.json", *copy).stdout == "hello"
    ada, ops = (find_cluster(url, str(cluster.work / name)) for name in ("ada.json", "ops.json"))
    with bidwire.Client(ada, patience_s=PATIENCE_S) as ada, bidwire.Client(ops, patience_s=PATIENCE_S) as ops:
        ada.get("copy", cluster.work / "results")
        assert (cluster.work / "results" / "0" / "out").read_text() == "hello"
        held = ops.submit(["sleep", "100"])
        with pytest.raises(BidwireError, match="ops"):
            ada.cancel(held.id)
        assert held.exec(["echo", "inside"]).communicate().stdout == b"inside\n"
        mine = ada.submit(["cat"], stdin=True)
        mine.attach().communicate(b"given")
        assert (mine.wait(PATIENCE_S).state, mine.stdout()) == ("succeeded", b"given")
        ops.drain("gpu-1")
    assert "does not let" not in requester.log + cluster.nodes["gpu-1"].log

"""What the cluster of `up --listen` refuses, tried against its own server."""

import contextlib
import json
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

import bidwire
from bidwire.home.tokens import parse_token
from bidwire.local.access.authority import make_certificate
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.protocol import api, messages
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.protocol.transfer import CheckSize
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection, try_entering
from bidwire_shared.wire import encode
from tests import nats_cluster
from tests.cluster import PATIENCE_S, find, until
from tests.nats_cluster import custom_server  # noqa: F401

SUBJECTS = Subjects()
SLEEP = ["sleep", "100"]


@pytest.fixture(scope="module")
def head(module_cluster):
    module_cluster.cli("up", "--detach", "--port=0", "--listen=127.0.0.1", "--name=a", "--cpu=4")
    return module_cluster


@pytest.fixture(scope="module")
def owner(head):
    access = head.issuer.access_list()
    with bidwire.Client(access.address(access.builtin.owner), patience_s=PATIENCE_S) as client:
        yield client


def as_requester(head):
    access = head.issuer.access_list()
    return access.address(access.builtin.requester)


@contextlib.asynccontextmanager
async def connected(address):
    connection = Connection(address)
    await connection.open()
    try:
        yield connection
    finally:
        await connection.close()


def test_an_anonymous_client_or_node_is_refused_and_told_how_to_join(head, cluster):
    (cluster.work / "trust.json").write_text(
        json.dumps({"ca": as_requester(head).credentials.ca, "tls_name": "bidwire"})
    )
    for command in "jobs", "node":
        said = cluster.cli(
            command, "--url", as_requester(head).url, "--credentials=trust.json", code=125
        ).stderr
        assert "refuses anonymous connections" in said and "bidwire invite" in said


@pytest.mark.anyio
async def test_the_temporary_cluster_is_closed_too():
    async with bidwire.TemporaryCluster() as temporary:
        with pytest.raises(ClusterError, match="refuses anonymous"):
            await try_entering(Address(temporary.address.url))


def test_the_right_password_is_not_taken_in_plain_text(head):
    login = as_requester(head).credentials
    connect = json.dumps({"user": login.user, "pass": login.password, "verbose": False})
    with socket.create_connection(
        ("127.0.0.1", int(as_requester(head).url.rpartition(":")[2])), PATIENCE_S
    ) as plain:
        reader = plain.makefile("rb")
        assert json.loads(reader.readline().removeprefix(b"INFO"))["tls_required"]
        plain.sendall(f"CONNECT {connect}\r\nPING\r\n".encode())
        with contextlib.suppress(ConnectionResetError):
            assert b"PONG" not in reader.read()


def test_a_wrong_authority_is_refused_and_nothing_is_kept(head, cluster):
    other = make_certificate(cluster.work / "other.pem")
    token = msgspec.structs.replace(head.token("client", "ada"), authority=other)
    assert "certificate that is not trusted" in cluster.cli("join", token.encode(), code=125).stderr
    assert not cluster.home.exists()


@pytest.mark.anyio
@pytest.mark.parametrize("scheme", ["tls", "nats"])
async def test_a_server_without_tls_is_sent_nothing(head, custom_server, scheme):  # noqa: F811
    server = custom_server("trace: true", jetstream=None)
    with pytest.raises(ClusterError, match="offers no TLS"):
        await try_entering(head.token("client", "ada").at(f"{scheme}://127.0.0.1:{server.port}").address())
    await try_entering(Address(server.url))
    assert (server.folder / "server.log").read_text().count("CONNECT") == 1


def test_revoking_cuts_off_a_waiting_client_and_a_running_node_and_nobody_else(head, owner, cluster):
    token = head.cli("invite", "client", "eve").stdout.strip()
    assert "as eve, a client" in cluster.cli("join", token).stderr
    node_token = head.cli("invite", "node", "eve").stdout.strip()
    log = cluster.work / "node.log"
    with log.open("w") as output:
        node = cluster.popen("node", "--join", node_token, stderr=output)
    until(lambda: "joined the cluster" in log.read_text())
    for process in cluster.processes():
        assert not any(node_token in word for word in (*process.cmdline(), *process.environ().values()))
    run = cluster.popen("run", "--select", "name=a", "--", "sh", "-c", "echo started; sleep 100")
    assert run.stdout.readline() == "started\n"

    assert "revoked the node eve" in head.cli("revoke", "eve").stderr
    assert run.wait(PATIENCE_S) == 125
    said = run.stderr.read()
    assert "they were revoked" in said
    assert node.wait(PATIENCE_S) == 125 and "they were revoked" in log.read_text()
    assert "they were revoked" in cluster.cli("node", code=125).stderr

    (job,) = [job for job in owner.jobs() if job.owner == "eve"]
    assert owner.wait(job.id, PATIENCE_S).state == "cancelled"
    assert "lost the connection" not in (head.home / "up" / "up.log").read_text()
    written = [said, log.read_text(), *(path.read_text() for path in head.home.glob("up/*.log"))]
    secrets = [token, node_token, *(parse_token(one, "").password for one in (token, node_token))]
    assert not any(secret in text for secret in secrets for text in written)
    assert head.token("client", "eve").password not in secrets
    assert_secrets_are_private(cluster.home, secrets)


def assert_secrets_are_private(home, secrets):
    files = [path for path in find(home) if path.is_file()]
    holders = [path for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


def test_the_heads_secrets_are_in_private_files_and_in_no_process(head):
    secrets = [
        head.issuer.access_list().builtin.owner_password,
        as_requester(head).credentials.password,
        "PRIVATE KEY",
    ]
    assert_secrets_are_private(head.home, secrets)
    for process in head.processes():
        with contextlib.suppress(psutil.Error):
            shown = " ".join([*process.cmdline(), *process.environ().values()])
            assert not any(secret in shown for secret in secrets)


def test_inviting_again_changes_nothing_and_mistakes_are_named(head):
    first = head.token("client", "ada")
    assert head.cli("invite", "client", "ada").stdout == f"{first.encode()}\n"
    assert "`bidwire revoke` it first" in head.cli("invite", "client", "ada", "--admin", code=2).stderr
    assert "the node that `up` runs" in head.cli("revoke", "a", code=2).stderr
    assert "no node or client is named 'adda'" in head.cli("revoke", "adda", code=2).stderr
    listed = json.loads(head.cli("invite", "list", "--json").stdout)
    assert listed.count({"name": "ada", "role": "client", "admin": False}) == 1


def test_the_owners_name_is_given_only_to_an_admin(head):
    name = head.issuer.access_list().builtin.owner_name
    with pytest.raises(BidwireError, match="add --admin if it is you"):
        head.token("client", name)
    assert head.token("client", name, admin=True).admin


def test_names_stay_text_and_many_are_admitted_at_once(head):
    names = ['x", password: "y" } { user: "z', "*", ">", "a.b", subject_id("a.b"), "$USER", "müller \\"]
    with ThreadPoolExecutor(len(names)) as threads:
        tokens = list(threads.map(lambda name: head.token("client", name), names))
    assert [token.name for token in tokens] == names
    assert len({token.user for token in tokens}) == len(names)
    for token in tokens:
        with bidwire.Client(token.address(), patience_s=PATIENCE_S) as client:
            assert "a" in [node.name for node in client.nodes()]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("role", "action", "subject"),
    [
        ("node", "publish", SUBJECTS.up("a")),
        ("node", "publish", SUBJECTS.up_logs("a")),
        ("node", "publish", SUBJECTS.down("a")),
        ("node", "publish", SUBJECTS.api("m")),
        ("node", "publish", SUBJECTS.leader_announcement),
        ("node", "publish", SUBJECTS.store("journal")),
        ("node", "publish", "$JS.API.STREAM.NAMES"),
        ("node", "subscribe", SUBJECTS.down("a")),
        ("node", "subscribe", SUBJECTS.down("*")),
        ("node", "subscribe", ">"),
        ("client", "publish", SUBJECTS.api("ada")),
        ("client", "publish", SUBJECTS.admin("m")),
        ("client", "publish", SUBJECTS.up("m")),
        ("client", "publish", SUBJECTS.down("a")),
        ("client", "subscribe", SUBJECTS.api("*")),
        ("client", "subscribe", f"{SUBJECTS.client_inbox('ada')}.>"),
    ],
)
async def test_a_member_may_use_only_its_own_subjects(head, role, action, subject):
    async with connected(head.login(role, "m")) as member:
        await (member.publish(subject, b"") if action == "publish" else member.client.subscribe(subject))
        await nats_cluster.until(lambda: member.refusal)
        assert member.refusal.code == "forbidden" and subject.lower() in member.refusal.message


@pytest.mark.anyio
async def test_no_reply_subject_reaches_the_journal_or_another_node(head):
    node, client = head.login("node", "m"), head.login("client", "m")
    async with (
        connected(as_requester(head).for_store()) as store,
        connected(as_requester(head)) as watcher,
        connected(node) as as_node,
        connected(client) as as_client,
    ):
        streams = store.client.jetstream(timeout=PATIENCE_S)
        journal = await streams.stream_info(SUBJECTS.stream("journal"))
        targets = [
            f"$JS.API.STREAM.DELETE.{journal.config.name}",
            journal.config.subjects[0],
            SUBJECTS.down("b"),
            f"{SUBJECTS.node_inbox('b')}.1",
        ]
        heard = [await watcher.client.subscribe(target) for target in targets]
        await watcher.client.flush(PATIENCE_S)
        for member, subject, inbox, data in [
            (as_node, SUBJECTS.up_logs("m"), SUBJECTS.node_inbox("m"), encode(messages.LogBatch([]))),
            (as_node, SUBJECTS.up_files("m"), SUBJECTS.node_inbox("m"), encode(CheckSize(1))),
            (as_client, SUBJECTS.api("m"), SUBJECTS.client_inbox("m"), encode(api.ListNodes())),
            (as_client, SUBJECTS.client_files("m"), SUBJECTS.client_inbox("m"), encode(CheckSize(1))),
        ]:
            own = await member.client.subscribe(f"{inbox}.{subject}")
            for reply in *targets, own.subject:
                await member.publish(subject, data, reply)
            # The same request is answered in the sender's own inbox, after any answer to the others.
            await own.next_msg(PATIENCE_S)
        await watcher.client.flush(PATIENCE_S)
        assert [subscription.pending_msgs for subscription in heard] == [0] * len(targets)

        # Even a requester that did answer there would reach no JetStream.
        await watcher.publish(targets[0], b"")
        await watcher.publish(targets[1], b"forged")
        await watcher.client.flush(PATIENCE_S)
        after = await streams.stream_info(journal.config.name)
        for seq in range(journal.state.last_seq, after.state.last_seq + 1):
            assert (await streams.get_msg(journal.config.name, seq)).data != b"forged"


def test_a_client_changes_only_its_own_jobs_and_an_admin_anyones(head):
    with (
        bidwire.Client(head.login("client", "ada"), patience_s=PATIENCE_S) as ada,
        bidwire.Client(head.login("client", "ops", admin=True), patience_s=PATIENCE_S) as ops,
    ):
        first, second = ada.submit(SLEEP), ada.submit(SLEEP)
        bob = head.token("client", "bob")
        refusal = head.cli("cancel", first.id, env={"BIDWIRE_TOKEN": bob.encode()}, code=2).stderr
        assert "ada" in refusal and "admin" in refusal
        self_made = msgspec.structs.replace(bob, admin=True).address()
        with bidwire.Client(self_made) as client, pytest.raises(BidwireError, match="does not let"):
            client.cancel(first.id)
        with pytest.raises(BidwireError, match="admin"):
            ada.drain("a")
        assert first.status().state in ("queued", "running")

        ada.cancel(first.id)
        ops.cancel(second.id)
        assert [job.wait(PATIENCE_S).state for job in (first, second)] == ["cancelled"] * 2

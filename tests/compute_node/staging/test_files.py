"""A node's storages, cache and publishers, against real folders and servers on loopback."""

# ruff: noqa: F811

import asyncio
import datetime
import hashlib
import ipaddress
import os
import random
import socket
import ssl
from contextlib import closing

import anyio
import pytest

from bidwire_node.settings import NodeSettings
from bidwire_node.staging.inputs import http
from bidwire_node.staging.transfers import Files, TaskFailure
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.transport.address import Address
from tests.file_servers import Web, read_files, s3_server, web, write_files  # noqa: F401
from tests.nats_cluster import until

pytestmark = pytest.mark.anyio


class Node:
    def __init__(self, base, urls=("127.0.0.1", "s3://bucket"), cache_bytes=2**30):
        self.base, self.allowed, self.state = base, base / "allowed", base / "state"
        for folder in self.allowed, self.state:
            folder.mkdir(exist_ok=True)
        settings = NodeSettings(
            name="a",
            state_dir=self.state,
            allow_paths=(self.allowed,),
            allow_urls=urls,
            cache_bytes=cache_bytes,
        )
        self.files = Files(settings, Address("nats://127.0.0.1:1"))

    def folder(self):
        path = self.base / f"task-{os.urandom(4).hex()}"
        path.mkdir()
        return path

    async def stage(self, *inputs):
        folder = self.folder()
        await self.files.stage("job", JobSpec(inputs=inputs), folder)
        return folder

    async def staged(self, *inputs):
        return read_files(await self.stage(*inputs))

    async def fails(self, item, words):
        with pytest.raises(TaskFailure, match=words) as caught:
            await self.stage(item)
        return str(caught.value)

    def check_job(self, *inputs, **fields):
        return self.files.check_job(JobSpec(inputs=inputs, **fields))

    async def publish(self, files, outputs, to=None, number=1, patience_s=0):
        folder = write_files(self.folder(), files)
        return await self.files.publish(
            Result("job", 7, number), outputs, to or f"file://{self.allowed}", folder, True, b"", patience_s
        )

    def cached(self):
        return list(self.state.glob("cache-1/*"))


@pytest.fixture
def node(tmp_path, monkeypatch, web):
    monkeypatch.setattr(http, "PAUSES_S", (0, 0))
    web.pages.clear()
    web.requests.clear()
    return Node(tmp_path.resolve())


def served(web, name, content):
    web.pages[f"/{name}"] = content
    return Input(f"{web.url}/{name}", name, sha256=hashlib.sha256(content).hexdigest())


async def test_a_node_offers_only_what_its_owner_has_opened(tmp_path):
    files = Files(NodeSettings(name="a", state_dir=tmp_path), Address("nats://127.0.0.1:1"))
    assert (files.storages, files.publishers) == (("inline", "upload", "job"), ("cluster",))
    assert "storage 'http'" in files.check_job(JobSpec(inputs=(Input("http://127.0.0.1/a", "a"),))).decline
    assert os.listdir(tmp_path) == []


async def test_other_inputs_go_on_top_of_the_one_that_fills_the_folder(node):
    write_files(node.allowed, {"code/config": "old", "code/main": "m", "file": "f"})
    inputs = [Input("", "config", b"new"), Input(f"file://{node.allowed}/code", ".")]
    inputs += [Input(f"file://{node.allowed}/file", target) for target in ("/abs/name", "into/")]
    assert await node.staged(*inputs) == {"config": "new", "main": "m", "abs/name": "f", "into/file": "f"}


async def test_a_local_input_stays_within_the_allowed_folder(node):
    write_files(node.base, {"secret": "s", "allowed-2/a": "s"})
    links = {"out": ("link", "../secret"), "set/out": ("link", "../../secret"), "ok/b": ("link", "../a")}
    write_files(node.allowed, links | {"a": "a"})
    for path in "allowed/out", "secret", "allowed-2/a", "allowed/../secret":
        item = Input(f"file://{node.base}/{path}", "x")
        assert "--allow-path does not cover" in node.check_job(item).decline
        await node.fails(item, "--allow-path does not cover")
    await node.fails(Input(f"file://{node.allowed}/set", "x"), "its link 'out' leads neither")
    assert await node.staged(Input(f"file://{node.allowed}/ok", "x")) == {"x/b": "a"}


async def test_a_node_that_lacks_a_local_input_bids_far_higher_and_fails_the_task(node):
    item = Input(f"file://{node.allowed}/data", "data")
    assert node.check_job(item).surcharge > 1000
    await node.fails(item, "data': the node has no such file")
    write_files(node.allowed, {"data": ""})
    assert node.check_job(item).surcharge == 0


async def test_a_sweep_is_declined_only_if_no_value_could_be_allowed(node):
    def declines(source):
        return bool(node.check_job(Input(source, "x"), matrix={"item": ()}).decline)

    for start in "file://", f"file://{node.allowed}/a/", "https://", "http://127.0.0.1/a", "s3://bucket/":
        assert not declines(start + "{{item}}")
    for start in f"file://{node.state}/", "http://other.test/", "s3://other/":
        assert declines(start + "{{item}}")


async def test_tasks_share_one_fetch_and_cannot_change_the_cache(node, web):
    item = served(web, "data", b"clean")
    assert node.check_job(item).surcharge > 1 > node.check_job(item, placement="spread").surcharge > 0
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(node.stage, item)
    with (await node.stage(item) / "data").open("r+") as file:
        file.write("dirty")
    restarted = Node(node.base)
    assert node.check_job(item).surcharge == restarted.check_job(item).surcharge == 0
    assert await node.staged(item) == await restarted.staged(item) == {"data": "clean"}
    assert len(web.requests) == 1


async def test_the_least_recently_used_input_goes_first(node, web):
    node = Node(node.base, cache_bytes=250_000)
    a, b, c = (served(web, name, name.encode() * 100_000) for name in "abc")
    huge = served(web, "huge", bytes(300_000))
    for item in a, b, a, c, huge:
        assert len((await node.staged(item))[item.target]) >= 100_000
    assert [node.check_job(item).surcharge == 0 for item in (a, b, c, huge)] == [True, False, True, False]
    assert len(node.cached()) == 2


async def test_a_damaged_or_half_written_cache_entry_is_fetched_again(node, web):
    item = served(web, "data", b"clean")
    await node.stage(item)
    (node.cached()[0] / "content").write_bytes(bytes(5))
    write_files(node.state, {"cache-1/partial-0/content": "cle"})
    assert await Node(node.base).staged(item) == {"data": "clean"}
    assert (len(web.requests), len(node.cached())) == (2, 1)


async def test_a_cache_in_the_first_format_is_still_used(node, web):
    item = served(web, "data", b"clean")
    key, version = (
        hashlib.sha256(f"{start}{item.sha256}".encode()).hexdigest()[:32] for start in ("download  ", "")
    )
    write_files(node.state, {f"cache-1/{key}.{version}.4101.2025015279.0a/content": "clean"})
    assert (await node.staged(item), web.requests) == ({"data": "clean"}, [])


async def test_a_download_without_a_checksum_is_reused_only_while_the_server_vouches_for_it(node, web):
    now = {"Last-Modified": "Fri, 01 Jan 2100 00:00:00 GMT"}
    headers = [{"ETag": "1"}, {"ETag": "1"}, {"ETag": "2"}, {}, {}, now, now]
    web.pages["/a"] = [(200, fields, b"%d" % n) for n, fields in enumerate(headers)]
    assert [(await node.staged(Input(f"{web.url}/a", "a")))["a"] for _ in headers] == list("0023456")
    assert node.cached() == []


async def test_a_failed_download_names_its_cause_and_leaves_nothing(node, web):
    web.pages |= {"/a": b"a", "/short": (200, {"Content-Length": 9}, b"abc")}
    web.pages |= {"/chunks": (200, {"Transfer-Encoding": "chunked"}, b"3\r\nabc\r\n")}
    web.pages |= {"/loop": (302, {"Location": "/loop"}, b""), "/file": (302, {"Location": "file:///a"}, b"")}
    await node.fails(Input(f"{web.url}/a", "a", sha256="0" * 64), "wrong checksum: its sha256 is ca978112")
    await node.fails(Input(f"{web.url}/short", "a"), "closed 6 bytes before the end")
    await node.fails(Input(f"{web.url}/chunks", "a"), "cut short")
    await node.fails(Input(f"{web.url}/loop", "a"), "redirects more than")
    await node.fails(Input(f"{web.url}/file", "a"), "other than an HTTP")
    signed = Input(web.url.replace("//", "//me:secret@") + "/b?secret", "a")
    assert "secret" not in await node.fails(signed, "404")
    assert node.cached() == []
    assert not any(map(os.listdir, node.base.glob("task-*")))


async def test_a_passing_failure_is_tried_again(node, web):
    web.pages["/a"] = [(503, {}, b""), (200, {"Content-Length": 9}, b"abc"), b"whole"]
    assert await node.staged(Input(f"{web.url}/a", "a")) == {"a": "whole"}


async def test_each_redirect_is_checked_and_gets_no_password(node, web):
    node = Node(node.base, urls=(f"{web.url}/open",))
    web.pages["/open/%C3%A9%20a"] = (302, {"Location": f"{web.url}/open/b"}, b"")
    web.pages |= {"/open/b": b"b", "/open/c": (307, {"Location": "../closed"}, b"")}
    assert await node.staged(Input(web.url.replace("//", "//me:p%40ss@") + "/open/é a", ".")) == {"é a": "b"}
    assert [headers["Authorization"] for _, headers in web.requests] == ["Basic bWU6cEBzcw==", None]
    await node.fails(Input(f"{web.url}/open/c", "c"), "--allow-url does not cover .*/closed")
    assert web.requests[-1][0] == "/open/c"


async def test_what_a_name_resolves_to_is_checked_before_connecting(node, web):
    node = Node(node.base, urls=("*", "127.0.0.1"))
    web.pages["/a"] = (302, {"Location": f"http://localhost:{web.server_port}/b"}, b"")
    await node.fails(Input(f"{web.url}/a", "a"), "localhost.* a private address")
    assert len(web.requests) == 1


async def test_https_needs_a_trusted_certificate(node, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name, pem = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=a"),
        node.base / "pem",
    )
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).add_extension(hosts, False)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    pem.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(form[0]) + key.private_bytes(*form))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with closing(Web(tls)) as secure:
        item = served(secure, "a", b"a")
        await node.fails(item, "certificate is not trusted")
        monkeypatch.setattr(
            "bidwire_node.staging.inputs.http_get._tls", lambda: ssl.create_default_context(cafile=pem)
        )
        assert await node.staged(item) == {"a": "a"}
        by_name = Input(item.source.replace("127.0.0.1", "localhost"), "a")
        await Node(node.base, urls=("localhost",)).fails(by_name, "not trusted .*not valid for 'localhost'")


async def test_the_server_is_asked_by_name_without_a_proxy_and_its_bytes_are_kept(node, web, monkeypatch):
    host = f"localhost:{web.server_port}"
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    web.pages["//a:b/c?d=%2F"] = (200, {"Content-Encoding": "gzip"}, b"as sent")
    web.pages["/a:b/c?d=%2F"] = web.pages["//a:b/c?d=%2F"]  # http.server joins leading slashes.
    item = Input(f"http://{host}//a:b/c?d=%2F", "a")
    assert await Node(node.base, urls=("localhost",)).staged(item) == {"a": "as sent"}
    assert [headers["Host"] for _, headers in web.requests] == [host]


async def test_a_closed_port_is_named(node):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        await node.fails(Input(f"http://127.0.0.1:{unused.getsockname()[1]}/a", "a"), "refused")


async def test_each_attempt_publishes_to_its_own_folder_once(node):
    first = await node.publish({"out/a": "1", "out/last": ("link", "a"), "other": ""}, ["out/", "out/a"])
    second = await node.publish({"out/a": "2"}, ["/out"], number=2)
    await node.publish({"out/a": "changed"}, ["out"], number=2)
    assert (first.result, first.error) == (f"file://{node.allowed}/job/7/1", None)
    assert first.digest != second.digest
    assert read_files(node.allowed / "job/7") == {"1/out/a": "1", "1/out/last": ("link", "a"), "2/out/a": "2"}


async def test_a_missing_output_is_named_and_the_rest_published(node):
    write_files(node.base, {"secret": "s"})
    files = {"out/a": "1", "out/leak": ("link", "../../secret"), "leak": ("link", "../secret")}
    published = await node.publish(files, ["out", "model.pt", "leak"])
    assert "no file or folder 'model.pt'" in published.error and "'leak' is a link" in published.error
    assert read_files(node.allowed) == {"job/7/1/out/a": "1"}
    assert (await node.publish({}, ["out"], number=2)).result is None


async def test_a_link_in_the_place_of_a_result_is_not_followed(node):
    write_files(node.base, {"elsewhere": None, "allowed/job": ("link", "../elsewhere")})
    with pytest.raises(TaskFailure, match="--allow-path does not cover"):
        await node.publish({"model": "days of work"}, ["model"])
    assert os.listdir(node.base / "elsewhere") == []


ODD = {"a b+c%20?#&é.txt": "1", "sub/\x01\t": "2", "empty": None, "zero": ""}


async def test_odd_names_and_large_files_pass_through_s3(node, s3_server):
    files = ODD | {"large": random.Random(1).randbytes(9 * 2**20).decode("latin-1")}
    written = files | {"large": files["large"].encode("latin-1"), "last": ("link", "zero")}
    published = await node.publish(written, ["."], "s3://bucket/odd/")
    assert (published.error, published.result) == (None, "s3://bucket/odd/job/7/1")
    head = s3_server.client.head_object(Bucket="bucket", Key="odd/job/7/1/large")
    assert head["ETag"].endswith('-2"'), "it went in two parts"
    marker = s3_server.client.get_object(Bucket="bucket", Key="odd/job/7/1.complete")["Body"].read()
    assert marker == b'{"version":1,"objects":6}'
    assert await node.staged(Input(published.result, ".")) == files | {"last": ""}


async def test_an_s3_prefix_is_read_page_by_page_and_again_once_it_changes(node, s3_server, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    files = {str(n): str(n) for n in range(5)}
    for key, body in [*((f"set/{n}", n) for n in files), ("set-2/a", ""), ("set/", "")]:
        s3_server.client.put_object(Bucket="bucket", Key=key, Body=body)
    assert s3_server.client.list_objects_v2(Bucket="bucket", Prefix="set/")["IsTruncated"]
    item = Input("s3://bucket/set", ".")
    assert await node.staged(item) == files
    cached = node.cached()
    assert await node.staged(item) == files and node.cached() == cached
    s3_server.client.put_object(Bucket="bucket", Key="set/0", Body="x")
    assert await node.staged(item) == files | {"0": "x"}
    assert await node.staged(Input("s3://bucket/set/1", "a", sha256=hashlib.sha256(b"1").hexdigest())) == {
        "a": "1"
    }


async def test_s3_failures_name_their_cause(node, s3_server):
    for key in "bad/a/../../../escaped", "twice/a/b", "twice/a//b":
        s3_server.client.put_object(Bucket="bucket", Key=key, Body="")
    await node.fails(Input("s3://bucket/none", "a"), "no such object")
    await node.fails(Input("s3://other/a", "a"), "--allow-url does not cover")
    await node.fails(Input("s3://bucket/bad/", "a"), "leads out of its folder")
    await node.fails(Input("s3://bucket/twice/", "a"), "name one file")
    await node.fails(Input("s3://bucket/twice/a/b", "a", sha256="0" * 64), "wrong checksum")
    await node.fails(Input("s3://bucket/twice", "a", sha256="0" * 64), "this is a prefix")
    with pytest.raises(TaskFailure, match="1,024 bytes at most"):
        await node.publish({"/".join("a" * 250 for _ in range(5)): ""}, ["."], "s3://bucket")
    with pytest.raises(TaskFailure, match="NoSuchBucket"):
        await Node(node.base, urls=("s3://*",)).publish({"a": ""}, ["a"], "s3://no-bucket", patience_s=3600)


async def test_publishing_outlasts_an_outage_of_s3(node, s3_server, monkeypatch, warnings_said):
    monkeypatch.setattr("bidwire_node.staging.transfers.FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr("bidwire_shared.files.s3.TRIES", 1)
    with monkeypatch.context() as outage, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outage.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(TaskFailure, match="Could not connect"):
            await node.publish({"a": "1"}, ["a"], "s3://bucket/late")
        publishing = asyncio.ensure_future(
            node.publish({"a": "1"}, ["a"], "s3://bucket/late", patience_s=600)
        )
        await until(lambda: warnings_said)
    assert await node.staged(Input((await publishing).result, ".")) == {"a": "1"}


async def test_a_cancelled_s3_upload_is_aborted_and_not_marked_complete(node, s3_server):
    folder = node.folder()
    with (folder / "large").open("wb") as file:
        file.truncate(2**30)

    def uploads():
        return s3_server.client.list_multipart_uploads(Bucket="bucket").get("Uploads")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(node.files.publish, Result("job", 0, 1), ["large"], "s3://bucket/cut", folder, False)
        await until(lambda: in_thread(uploads))
        tasks.cancel_scope.cancel()
    await until(lambda: not uploads())
    assert s3_server.client.list_objects_v2(Bucket="bucket", Prefix="cut")["KeyCount"] == 0

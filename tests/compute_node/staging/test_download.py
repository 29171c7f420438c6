"""Downloads that break off, from a server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bidwire_node.staging.inputs import http
from bidwire_node.staging.url_rules import UrlRules
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input
from tests.compute_node.staging.test_files import Node

pytestmark = pytest.mark.anyio

OLD, NEW = "abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
PAST = "Mon, 01 Jan 2024 00:00:00 GMT"


class Handler(BaseHTTPRequestHandler):
    """Each request takes the next of `steps`, and the last one stays."""

    def do_GET(self):
        steps = self.server.steps
        step = {"text": OLD, "headers": {"ETag": '"1"'}} | (steps.pop(0) if steps[1:] else steps[0])
        asked, condition = self.headers["Range"], self.headers["If-Range"]
        self.server.asked.append((asked, condition))
        text, start = step["text"], 0
        is_same = condition in (None, *step["headers"].values()) or step.get("ignores_if_range")
        if asked and is_same and not step.get("ignores_range"):
            start = step.get("start", int(asked[6:-1]))
        part = text[start:][: step.get("part")]
        self.send_response(step.get("status", 206 if start else 200))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(text)}")
        for name, value in (step["headers"] | {"Content-Length": len(part)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(part[: step.get("cut")].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "PAUSES_S", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/a"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path.resolve(), urls=("127.0.0.1",))


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": PAST}])
async def test_a_download_goes_on_for_as_long_as_it_gains(node, server, headers):
    server.steps = [{"cut": 4, "headers": headers}]
    assert await node.staged(Input(server.url, "a")) == {"a": OLD}
    assert server.asked[1:] == [(f"bytes={at}-", *headers.values()) for at in range(4, 26, 4)]


CHANGED = {"text": NEW, "headers": {"ETag": '"2"'}}


@pytest.mark.parametrize(
    ("then", "whole"),
    [
        ([CHANGED], NEW),
        ([CHANGED | {"ignores_if_range": True}], NEW),
        ([{"text": NEW + "!"}], NEW + "!"),
        ([{"ignores_range": True}], OLD),
        ([{"start": 2}], OLD),
        ([{"part": 5}], OLD),
        ([{"status": 416, "text": ""}, CHANGED], NEW),
        ([{"status": 503}, {}], OLD),
    ],
)
async def test_parts_of_two_files_are_never_joined(node, server, then, whole):
    server.steps = [{"cut": 4}, *then]
    assert await node.staged(Input(server.url, "a")) == {"a": whole}


@pytest.mark.parametrize("headers", [{}, {"ETag": 'W/"1"'}])
async def test_without_a_strong_validator_only_a_checksum_lets_it_resume(node, server, headers):
    server.steps = [{"cut": 4, "headers": headers}]
    await node.fails(Input(server.url, "a"), "closed 22 bytes before the end")
    assert server.asked == [(None, None)] * 3
    item = Input(server.url, "a", sha256=hashlib.sha256(OLD.encode()).hexdigest())
    assert await node.staged(item) == {"a": OLD}


async def test_a_refused_redirect_names_a_rule_that_lets_it_through(tmp_path, server):
    server.steps = [{"status": 302, "headers": {"Location": "/b?signature=secret"}}]
    error = await Node(tmp_path.resolve(), urls=(server.url,)).fails(Input(server.url, "a"), "redirects")
    rule = error.partition("add --allow-url ")[2]
    assert rule == server.url.removesuffix("/a") and "secret" not in error
    UrlRules([rule]).check_redirect(f"{rule}/b")


def test_hugging_faces_many_hosts_get_one_rule():
    address = "https://cas-bridge.xethub.hf.co/file"
    with pytest.raises(InputError, match=r"add --allow-url '\*\.hf\.co'"):
        UrlRules(["huggingface.co"]).check_redirect(address)
    UrlRules(["*.hf.co"]).check_redirect(address)


async def test_no_data_at_a_folders_name_is_an_empty_folder(node):
    await node.staged(Input(target="scratch/"))
    assert [list(path.iterdir()) for path in node.base.glob("task-*/**/scratch")] == [[]]

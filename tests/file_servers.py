"""A web server and an S3 server on loopback, and short ways to write and read a folder."""

import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def write_files(folder, files):
    """Each value is a text, bytes, None for an empty folder, or ("link", TARGET)."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, tuple):
            path.symlink_to(content[1])
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read_files(folder):
    """The inverse of `write_files`, with texts. It passes over the records that `get` adds."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in {*folders, *files} - {".bidwire.json"}:
            path = os.path.join(parent, name)
            key = os.path.relpath(path, folder)
            if os.path.islink(path):
                found[key] = ("link", os.readlink(path))
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    found[key] = file.read().decode("latin-1")
            elif not os.listdir(path):
                found[key] = None
    return found


class Web(ThreadingHTTPServer):
    """Serves `pages`, by path: bytes, (status, headers, bytes), or a list of those, to be given in turn."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.pages, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path, (404, {}, b""))
        page = page.pop(0) if isinstance(page, list) else page
        status, headers, body = page if isinstance(page, tuple) else (200, {}, page)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        with contextlib.suppress(OSError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def web():
    with contextlib.closing(Web()) as server:
        yield server


@pytest.fixture(scope="module")
def s3_server():
    """moto, and the environment that points boto3 at it and at nothing else."""
    moto = pytest.importorskip("moto.server", reason="S3 is tested against moto: pip install 'moto[server]'")
    import boto3

    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in env.items():
            patch.setenv(name, value)
        server.env, server.client = env, boto3.Session().client("s3")
        server.client.create_bucket(Bucket="bucket")
        yield server
        # moto's buckets belong to the process, and outlive its server.
        for found in server.client.list_objects_v2(Bucket="bucket").get("Contents", ()):
            server.client.delete_object(Bucket="bucket", Key=found["Key"])
    server.stop()

"""Which engines a node offers, and what Docker's real client asks of a stand-in for its daemon."""

import http.server
import json
import os
import pwd
import shutil
import socketserver
import sys
import tempfile
import threading

import anyio
import pytest
from msgspec.structs import replace

from bidwire_node.engines import Site
from bidwire_node.engines.container import runner
from bidwire_node.engines.container.runtime import Runtime
from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.keeper.protocol import Exited, Identity, Spawn, Staged, StartError
from bidwire_node.settings import NodeSettings
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import Input, JobSpec, Mount
from bidwire_shared.model.resources import Resources

pytestmark = pytest.mark.anyio
needs_docker = pytest.mark.skipif(not shutil.which("docker"), reason="needs Docker's client")
IMAGE_ID = "sha256:" + "1" * 64
SPEC = JobSpec(("a b",), engine="container", image="busybox", resources=Resources(500, 2**26))


class _Daemon(http.server.BaseHTTPRequestHandler):
    """It has one image, notes the container that it is asked to create, and creates none."""

    def answer(self):
        server, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 200, {}
        if path.endswith("/containers/json"):
            reply = [{"Id": "1", "Names": [f"/{name}"]} for name in server.containers]
        elif "/images/" in path:
            reply = {"Id": IMAGE_ID}
        elif path.endswith("/create"):
            server.created, status, reply = json.loads(body), 500, {"message": "noted"}
        elif path.endswith("/json"):
            reply = {"State": {"OOMKilled": True}}
        elif self.command == "DELETE" and server.refusals:
            server.refusals, status, reply = server.refusals - 1, 500, {"message": "it is stuck"}
        elif self.command == "DELETE":
            server.containers.remove(path.rpartition("/")[2])
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Api-Version", "1.44")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_HEAD = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def socket_path(monkeypatch):
    # Short enough for a socket's address.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        monkeypatch.setenv("DOCKER_CONFIG", folder)
        monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
        yield f"{folder}/socket"


@pytest.fixture
def daemon(socket_path):
    with socketserver.ThreadingUnixStreamServer(socket_path, _Daemon) as server:
        server.containers, server.refusals = [], 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def settings(tmp_path, *engines):
    return NodeSettings(name="n", state_dir=tmp_path, engines=engines, container_runtime="docker")


async def prepare(tmp_path, spec, env=None, devices=(), user=None, flags=()):
    engine, site = (
        runner.Runner(replace(settings(tmp_path), container_flags=flags), "id"),
        Site(tmp_path / "task", tmp_path, user, devices),
    )
    site.folder.mkdir(exist_ok=True)
    assert await engine.check([]) is None
    identity = Identity("job", 0, 1, staged=Staged("container", str(site.folder)))
    order = Spawn(1, identity, spec.command, env or {}, 100, memory_bytes=spec.resources.memory_bytes)
    return engine, await engine.prepare(spec, order, site)


@needs_docker
@pytest.mark.parametrize("devices", [(), ("GPU-a", "MIG-b")])
async def test_docker_is_asked_for_the_limits_mounts_and_only_the_awarded_gpus(tmp_path, daemon, devices):
    spec = replace(SPEC, entrypoint=("sh", "-c"), outputs=("/out",), workdir="/app")
    env = {"TOKEN": " s3cret='x' ", "DOCKER_HOST": "elsewhere", "NVIDIA_VISIBLE_DEVICES": "all"}
    _, order = await prepare(tmp_path, spec, env, devices)
    assert "s3cret" not in str((order.argv, order.env))
    await anyio.run_process(order.argv, env=order.env, check=False)
    created, host = daemon.created, daemon.created["HostConfig"]
    assert (created["Image"], created["Entrypoint"], created["Cmd"]) == (IMAGE_ID, ["sh"], ["-c", "a b"])
    visible = {"NVIDIA_VISIBLE_DEVICES": ",".join(devices) or "void"}
    assert dict(line.split("=", 1) for line in created["Env"]).items() >= (env | visible).items()
    assert (host["NanoCpus"], host["Memory"], host["MemorySwap"]) == (500_000_000, 2**26, 2**26)
    # Docker's client sends them in any order.
    binds = [f"{tmp_path}/keeper/metrics/1:/.bidwire-metrics:Z", f"{tmp_path}/task/out:/out:Z"]
    assert (created["WorkingDir"], sorted(host["Binds"])) == ("/app", binds)
    assert [gpu for request in host["DeviceRequests"] or () for gpu in request["DeviceIDs"]] == list(devices)


@needs_docker
async def test_docker_is_given_the_users_account_and_the_owners_flags(tmp_path, daemon):
    user = pwd.struct_passwd(("ada", "x", os.geteuid() or 1234, os.getegid(), "", "/nowhere", "/bin/false"))
    env = {"CUDA_VISIBLE_DEVICES": "0", "BIDWIRE_GPU_IDS": "GPU-b"}
    _, order = await prepare(tmp_path, SPEC, env, user=user, flags=("--ipc", "host", "--privileged"))
    await anyio.run_process(order.argv, env=order.env, check=False)
    created, host = daemon.created, daemon.created["HostConfig"]
    assert {"USER=ada", "HOME=/bidwire-home", "CUDA_VISIBLE_DEVICES=GPU-b"} <= set(created["Env"])
    assert {f"{tmp_path}/passwd:/etc/passwd:Z", f"{tmp_path}/home:/bidwire-home:Z"} <= set(host["Binds"])
    assert (tmp_path / "passwd").read_text().startswith(f"ada:x:{created['User']}::/bidwire-home:")
    assert (host["IpcMode"], host["ShmSize"]) == ("host", 0)


@pytest.mark.parametrize(("client", "start"), [("podman", "docker://"), ("docker", "docker.io/library/")])
async def test_an_images_name_is_never_a_path_on_the_node(tmp_path, client, start):
    (tmp_path / client).write_text('#!/bin/sh\necho "$4"')
    (tmp_path / client).chmod(0o755)
    for name in "oci:/data/image", "docker-archive:/data/image.tar":
        assert (await Runtime(str(tmp_path / client)).pull(name)).stdout == f"{start}{name}\n"


def test_podman_gets_each_gpu_by_its_id():
    flags = Runtime("/usr/bin/podman").gpu_flags(("GPU-a", "GPU-b"))
    assert flags == ["--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b"]


@needs_docker
async def test_clearing_lasts_until_the_container_is_gone(tmp_path, daemon, monkeypatch, warnings_said):
    monkeypatch.setattr(runner, "_REMOVE_AGAIN_S", 0)
    engine, order = await prepare(tmp_path, SPEC)
    staged = order.identity.staged
    warnings_said.clear()
    daemon.containers, daemon.refusals = [staged.container.name], 2
    cause = await engine.clear(staged, Exited(1, 0, exit_code=137), tmp_path)
    assert (daemon.containers, len(warnings_said)) == ([], 2)
    assert cause.startswith("out of memory: the task's limit is 64MiB")


@needs_docker
@pytest.mark.parametrize(
    ("fields", "env", "words"),
    [
        ({"outputs": ("/link/out",)}, {}, "leads out of the task's folder"),
        ({"inputs": (Input(target="/link"),)}, {}, "leads out of the task's folder"),
        ({"outputs": ("/a:/etc",)}, {}, "has a colon"),
        ({}, {"KEY": "a\nOTHER=b"}, "KEY has a line break .* an image with /bin/sh"),
        ({"mounts": (Mount("/etc", "/in"),)}, {}, "--allow-path does not cover"),
    ],
)
async def test_what_a_runtime_would_misread_is_refused(tmp_path, daemon, fields, env, words):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/link").symlink_to(tmp_path)
    with pytest.raises(StartError, match=words):
        await prepare(tmp_path, replace(SPEC, **fields), env)
    assert not os.path.exists(tmp_path / "out")


async def refusal(engines):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engines.check, [], lambda: None)
        with pytest.raises(ClusterError) as raised:
            await engines.await_named()
        tasks.cancel_scope.cancel()
    assert engines.offered == ()
    return raised.value.message


@needs_docker
async def test_a_docker_client_without_a_daemon_is_no_engine(tmp_path, socket_path):
    assert socket_path in await refusal(EngineSet(settings(tmp_path, "container"), "id"))


async def test_a_missing_wasmtime_is_named_with_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wasmtime", None)
    assert "pip install 'bidwire[wasm]'" in await refusal(EngineSet(settings(tmp_path, "wasm"), "id"))

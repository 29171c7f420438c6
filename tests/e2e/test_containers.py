"""Containers on the real Podman, or on Docker: see tests/podman.py."""

import hashlib
import http.server
import json
import os
import pwd
import threading
from unittest import mock

import psutil
import pytest

from bidwire_node.keeper.link import stop_keeper
from bidwire_shared.model.resources import Resources
from tests.cluster import until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.places import DATA
from tests.podman import IMAGE, busybox_tree, podman  # noqa: F401

OCI = "application/vnd.oci.image"
BACALHAU_JOB = DATA / "bacalhau/docker-output.yaml"


@pytest.fixture(scope="module")
def site(podman, errands):  # noqa: F811
    errands.cluster.env |= podman.env
    errands.podman = podman
    errands.add_node("a", engines=["container"])
    errands.defaults = {"engine": "container", "image": IMAGE, "select": "name=a"}
    return errands


def test_a_container_has_its_limits_variables_and_files(site):
    script = (
        'cat a /data/in.txt > /out/both; echo "$TOKEN" > here.txt; echo "$PATH $PWD" > /one.txt;'
        " cd /sys/fs/cgroup; cat memory.max cpu.max */memory.limit_in_bytes */cpu.cfs_quota_us; exit 3"
    )
    job = site.submit(
        script,
        inputs=(inline("a"), inline("/data/in.txt")),
        outputs=("/out", "here.txt", "/one.txt"),
        env={"TOKEN": " a 'b' $c #é"},
        resources=Resources(500, 64 * 2**20),
    )
    assert (site.end(job).exit_code, site.end(job).error) == (3, None)
    assert {str(64 * 2**20), "50000"} <= set(job.stdout().decode().split())
    assert site.results(job) == {
        "0/out/both": "data\ndata\n",
        "0/here.txt": " a 'b' $c #é\n",
        "0/one.txt": "/bin /bidwire\n",
    }
    assert site.podman.containers(job.id) == []


def test_a_workdir_keeps_the_images_files_and_an_unwritten_output_is_missing(site):
    job = site.submit(
        "ls busybox a > out/seen", workdir="/bin", inputs=(inline("a"),), outputs=("out", "/no.txt")
    )
    assert (site.end(job).exit_code, site.results(job)) == (0, {"0/out/seen": "a\nbusybox\n"})
    assert "no.txt" in site.end(job).error


def test_running_out_of_memory_is_said(site):
    job = site.submit(
        command=("dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"),
        resources=Resources(memory_bytes=32 * 2**20),
    )
    assert site.end(job).exit_code == 137
    assert "out of memory: the task's limit is 32MiB" in site.end(job).error


class _Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        unknown = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        body = self.server.pages.get(self.path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Type", f"{OCI}.manifest.v1+json" if body else "application/json")
        body = unknown if body is None else body
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(body).hexdigest()}")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    """The address of a registry that has the one image `tiny:1`, and that image's digest."""
    pages = {"/v2/": b""}

    def blob(kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        pages[f"/v2/tiny/blobs/{digest}"] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}

    layer = blob("layer.v1.tar", busybox_tree())
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "config": {"Entrypoint": ["echo"], "Cmd": ["pulled"]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [layer],
    }
    pages["/v2/tiny/manifests/1"] = page = json.dumps(manifest).encode()
    digest = f"sha256:{hashlib.sha256(page).hexdigest()}"
    pages[f"/v2/tiny/manifests/{digest}"] = page
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Registry) as server:
        server.pages = pages
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", digest
        server.shutdown()


def test_an_image_is_pulled_at_a_surcharge_and_an_unknown_one_fails_with_the_cause(site, registry):
    def price(job):
        return until(lambda: [bid.price for bid in site.client.bids(job=job.id) if bid.event == "bid"])[0]

    registry, _ = registry
    pulled = site.submit(image=f"{registry}/tiny:1")
    assert (site.end(pulled).state, pulled.stdout()) == ("succeeded", b"pulled\n")
    present = site.submit("no-such-program", image=f"{registry}/tiny:1")
    assert site.end(present).exit_code == 127
    assert price(pulled) == pytest.approx(price(present) + 100)
    unknown = site.end(site.submit(image=f"{registry}/none:1"))
    assert (unknown.state, unknown.exit_code) == ("failed", 127)
    assert "none:1" in unknown.error
    assert "manifest unknown" in unknown.error or "not found" in unknown.error


def test_an_image_with_a_tag_and_a_digest_is_pulled_by_its_digest(site, registry):
    job = site.submit(image="{}/tiny:moved@{}".format(*registry))
    assert (site.end(job).error, job.stdout()) == (None, b"pulled\n")


def test_a_container_outlives_its_agent_and_a_stray_one_is_swept(site):
    secret = os.urandom(8).hex()
    job = site.submit("trap 'echo after; exit 5' USR1; echo before; sleep 60 & wait", env={"TOKEN": secret})
    site.printed(job, "before")
    assert not site.cluster.processes_with(secret)
    [name] = site.podman.containers(job.id)
    site.cluster.nodes["a"].kill()
    site.podman("create", "--name=bidwire-stray", f"--label=bidwire.node={name[-12:]}", IMAGE, "true")
    site.podman("create", "--name=bidwire-of-another", "--label=bidwire.node=other", IMAGE, "true")
    site.cluster.nodes["a"].start()
    site.podman("kill", "--signal=USR1", name)
    assert (site.end(job).exit_code, job.stdout()) == (5, b"before\nafter\n")
    assert site.podman.containers() == ["bidwire-of-another"]
    site.podman("rm", "bidwire-of-another")


def test_a_stop_is_polite_first_and_a_container_is_gone_before_its_end_is_reported(site):
    polite = site.submit("trap 'echo bye; exit 9' TERM; echo ready; sleep 60 & wait", kill_grace_s=3600)
    deaf = site.submit("trap '' TERM; echo ready; sleep 600", kill_grace_s=0.1)
    for job in polite, deaf:
        site.printed(job, "ready")
        job.cancel()
    assert [site.end(job).exit_code for job in (polite, deaf)] == [9, 137]
    assert (polite.stdout(), site.podman.containers()) == (b"ready\nbye\n", [])


def test_a_container_dies_with_its_keeper(site):
    job = site.submit("echo ready; sleep 600", on_lost="fail")
    site.printed(job, "ready")
    psutil.Process(int((site.state("a") / "keeper/lock").read_text())).kill()
    assert (site.end(job).state, site.podman.containers()) == ("lost", [])
    site.wait_until_tidy("a")


@pytest.mark.skipif(os.geteuid() != 0, reason="--run-as needs root")
def test_a_container_runs_as_the_tasks_user(site):
    agent = site.add_node("guarded", "--run-as=nobody", engines=["container"])
    job = site.submit("id -u > /out/uid", outputs=("/out",), select="name=guarded")
    assert site.end(job).state == "succeeded"
    assert site.results(job) == {"0/out/uid": f"{pwd.getpwnam('nobody').pw_uid}\n"}
    site.wait_until_tidy("guarded")
    agent.stop()


@pytest.mark.skipif(not BACALHAU_JOB.exists(), reason="needs Bacalhau's sample jobs")
def test_a_bacalhau_job_runs_unchanged(site):
    job = site.cluster.submit("-f", BACALHAU_JOB)
    assert site.end(site.client.job(job)).state == "succeeded"
    site.cluster.cli("get", job, "-o", "bacalhau")
    assert (site.cluster.work / "bacalhau/0/output_custom/output.txt").read_text() == "15\n"


def test_run_takes_an_image_on_a_temporary_cluster_and_leaves_no_container(cluster, podman):  # noqa: F811
    assert cluster.cli("run", "--image", IMAGE, "--", "echo", "hi", env=podman.env).stdout == "hi\n"
    assert podman.containers() == []


def test_a_node_that_is_taken_down_for_good_leaves_no_container(site):
    job = site.submit("echo ready; sleep 600", on_lost="fail")
    site.printed(job, "ready")
    site.cluster.nodes["a"].stop()
    with mock.patch.dict(os.environ, site.podman.env):
        stop_keeper(site.state("a"))
    assert site.podman.containers() == []
    site.cluster.nodes["a"].start()
    assert site.end(job).state == "lost"

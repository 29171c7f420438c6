"""Inputs before a task and outputs after it, through failures, cancels and restarts of the agent."""

import hashlib
import http.server
import os
import pwd
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest

from bidwire_shared.model.job import Input, Origin, Verify
from bidwire_shared.runtime.host_id import machine_id
from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.e2e.scene import is_gone, lines, paused


class SlowServer(http.server.ThreadingHTTPServer):
    """Sends half of a file, and the rest after `release`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Halves)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.release = threading.Event(), threading.Event()


class _Halves(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "10")
        self.end_headers()
        self.wfile.write(b"first")
        self.server.asked.set()
        self.server.release.wait(PATIENCE_S)
        self.wfile.write(b"later")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with SlowServer() as made:
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.release.set()
        made.shutdown()


@pytest.fixture(scope="module")
def site(errands, server):  # noqa: F811
    errands.add_node("a", "--allow-url", server.url, "--max-log=1KiB")
    errands.defaults = {"select": "name=a"}
    return errands


def test_a_task_with_inputs_starts_among_them_unless_it_has_a_workdir(site, tmp_path):
    here = Origin(machine_id(), str(tmp_path))
    fresh = site.submit("ls; cat in/a", inputs=(inline("in/a"),), origin=here)
    own = site.submit(
        'cp "$BIDWIRE_INPUTS/a" b', inputs=(inline("a"),), outputs=("b",), workdir=str(tmp_path)
    )
    assert (site.end(fresh).state, fresh.stdout()) == ("succeeded", b"in\ndata\n")
    assert (site.end(own).state, site.results(own)) == ("succeeded", {"0/b": "data\n"})
    site.wait_until_tidy("a")
    assert os.listdir(tmp_path) == ["b"]


def test_failed_timed_out_and_cancelled_tasks_publish_what_they_have(site):
    write = "echo saved > a; echo ready;"
    failed = site.submit(f"{write} exit 3", outputs=("a",))
    late = site.submit(f"{write} sleep 60", outputs=("a",), timeout_s=1)
    partial = site.submit(write, outputs=("a", "absent"))
    cancelled = site.submit(f"{write} sleep 60", outputs=("a",))
    site.printed(cancelled, "ready")
    cancelled.cancel()
    jobs = failed, late, partial, cancelled
    ends = [(end.state, end.exit_code) for end in map(site.end, jobs)]
    assert ends == [("failed", 3), ("failed", 124), ("failed", 0), ("cancelled", 143)]
    assert "absent" in site.end(partial).error
    assert [site.results(job) for job in jobs[:3]] == [{"0/a": "saved\n"}] * 3
    assert site.end(cancelled).result


def test_a_wrong_checksum_fails_the_task_before_it_runs(site, server, tmp_path):
    server.release.set()
    job = site.submit(f"touch {tmp_path}/ran", inputs=(Input(f"{server.url}/sum", "a", sha256="0" * 64),))
    end = site.end(job)
    assert (end.state, end.exit_code, os.listdir(tmp_path)) == ("failed", 125, [])
    assert "sha256" in end.error.lower().replace("-", "") or "checksum" in end.error


@pytest.mark.parametrize("blow", ["cancel", "stop", "kill"])
def test_an_interrupted_preparation_runs_the_task_once_or_never(site, server, tmp_path, blow):
    server.asked.clear()
    server.release.clear()
    job = site.submit(f"(cat a; echo) >> {tmp_path}/runs", inputs=(Input(f"{server.url}/{blow}", "a"),))
    assert server.asked.wait(PATIENCE_S)
    if blow == "cancel":
        job.cancel()
        assert job.wait(PATIENCE_S).state == "cancelled"
        server.release.set()
    else:
        getattr(site.cluster.nodes["a"], blow)()
        server.release.set()
        site.cluster.nodes["a"].start()
        assert site.end(job).state == "succeeded"
    site.wait_until_tidy("a")
    assert lines(tmp_path / "runs") == ([] if blow == "cancel" else ["firstlater"])


@pytest.mark.parametrize("blow", ["stop", "kill"])
def test_publishing_resumes_after_the_agent_ends(site, tmp_path, blow):
    script = (
        f"echo $$ >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo 1 > a; exit 7"
    )
    job, agent = site.submit(script, outputs=("a",)), site.cluster.nodes["a"]
    [pid] = until(lambda: lines(tmp_path / "runs"))
    with paused(site.cluster.requester):
        (tmp_path / "go").touch()
        until(lambda: is_gone(int(pid)))
        getattr(agent, blow)()
    assert job.status().state == "running"
    agent.start()
    assert (site.end(job).exit_code, site.results(job)) == (7, {"0/a": "1\n"})
    assert lines(tmp_path / "runs") == [pid]
    site.wait_until_tidy("a")


def test_an_exit_while_the_next_agent_checks_its_engines_is_reported(site, tmp_path):
    runtime = tmp_path / "runtime"
    runtime.write_text(f"#!/bin/sh\ncd {tmp_path}; touch asked; while [ -e slow ]; do sleep 0.02; done\n")
    runtime.chmod(0o755)
    agent = site.add_node("slow", f"--container-runtime={runtime}", engines=["process", "container"])
    job = site.submit(
        f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.02; done; exit 7", select="name=slow"
    )
    site.printed(job, "ready")
    agent.stop()
    (tmp_path / "asked").rename(tmp_path / "slow")
    agent.launch()
    until((tmp_path / "asked").exists)
    (tmp_path / "go").touch()
    until(lambda: b'"exited"' in (site.state("slow") / "keeper/ledger").read_bytes())
    (tmp_path / "slow").unlink()
    assert site.end(job).exit_code == 7
    agent.stop()


def test_a_digest_covers_the_exit_code_all_of_stdout_and_the_outputs(site):
    site.add_node("b", "--max-log=2KiB")
    scripts = [
        "seq 2000; echo 1 > a",
        "seq 2000; echo 1 > a; echo $$ >&2; echo $$ > scratch",
        "seq 2000; echo 1 > a; exit 1",
        "seq 2000 | sed s/1000/9999/; echo 1 > a",
        "seq 2000; echo 2 > a",
    ]
    jobs = [
        site.submit(script, outputs=("a",), verify=Verify(2, 2), select="name in (a, b)")
        for script in scripts
    ]
    found = [{attempt.digest for attempt in job.wait(PATIENCE_S).tasks[0].attempts} for job in jobs]
    digests = [digest for [digest] in found]
    assert digests[0] == digests[1]
    assert len(set(filter(None, digests))) == 4


def test_the_attempts_of_a_service_leave_nothing_behind(site):
    job = site.submit(
        "echo out; echo err >&2; echo 1 > b", inputs=(inline("a"),), outputs=("b",), type="service", count=8
    )
    until(
        lambda: all(task.attempts and task.attempts[-1].number >= 3 for task in job.status().tasks),
        "restarts",
    )
    job.cancel()
    job.wait(PATIENCE_S)
    site.wait_until_tidy("a")
    [node] = [node for node in site.client.nodes() if node.name == "a"]
    assert node.free == node.total


@pytest.fixture(scope="module")
def open_folder():
    """A folder that another user can pass through, unlike pytest's."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def guarded(site, server, open_folder):
    if os.geteuid():
        pytest.skip("--run-as needs root")
    token = site.cluster.token("node", "guarded").encode()
    flags = (
        "--run-as=nobody",
        "--state-dir",
        open_folder / "state",
        "--allow-url",
        server.url,
        "--join",
        token,
    )
    with mock.patch.dict(site.cluster.env, BIDWIRE_HOME=str(open_folder / "home")):
        agent = site.add_node("guarded", *flags)
    assert token not in psutil.Process(agent.process.pid).cmdline()
    yield site
    until(lambda: not os.listdir(open_folder / "state/staged"), "the tasks' folders to go")
    agent.stop()


@pytest.mark.parametrize("node", ["a", "guarded"])
def test_links_in_outputs_are_published_or_named_in_stderr(request, site, node):
    if node == "guarded":
        request.getfixturevalue("guarded")
    script = "mkdir out; echo 1 > model; ln -s ../model out/best; ln -s /etc out/stray"
    job = site.submit(script, outputs=("out",), select=f"name={node}")
    assert (site.end(job).state, site.results(job)) == ("succeeded", {"0/out/best": "1\n"})
    [piece] = job.logs()
    assert piece.stream == "stderr"
    assert b"[bidwire: the result lacks 1 link to outside the outputs: 'out/stray']" in piece.data
    site.wait_until_tidy(node)


def test_another_user_owns_its_inputs_and_outputs(guarded):
    script = "echo more >> in/a && mkdir out && id -u > out/uid && mv in/a out"
    job = guarded.submit(script, inputs=(inline("in/a"),), outputs=("out",), select="name=guarded")
    assert guarded.end(job).state == "succeeded"
    uid = pwd.getpwnam("nobody").pw_uid
    assert guarded.results(job) == {"0/out/uid": f"{uid}\n", "0/out/a": "data\nmore\n"}


def test_another_user_can_read_and_change_nothing_of_the_agents(guarded, server, open_folder):
    server.release.set()
    cached = Input(f"{server.url}/cached", "a", sha256=hashlib.sha256(b"firstlater").hexdigest())
    assert guarded.end(guarded.submit("true", inputs=(cached,), select="name=guarded")).state == "succeeded"
    until(lambda: not os.listdir(open_folder / "state/staged"), "the tasks' folders to go")
    files = [path for path in open_folder.glob("*/**/*") if path.is_file()]
    assert {"home", "cache-1", "keeper"} <= {part for path in files for part in path.parts}
    environment = f"/proc/{guarded.cluster.nodes['guarded'].process.pid}/environ"
    script = (
        'for path in "$@" ../private a; do'
        ' [ -w "$path" ] || [ -w "$(dirname "$path")" ] || [ -r "$path" ] && echo "$path"; done'
    )
    command = ("sh", "-c", script, "sh", *map(str, files), environment)
    job = guarded.submit(command=command, inputs=(cached,), select="name=guarded")
    assert (guarded.end(job).state, job.stdout()) == ("succeeded", b"a\n")


def test_the_agent_publishes_nothing_that_the_tasks_user_cannot_read(guarded, open_folder):
    (open_folder / "secret").write_text("the agent's")
    (open_folder / "secret").chmod(0o600)
    jobs = [
        guarded.submit(script, select="name=guarded", **fields)
        for script, fields in [
            (f"ln -s {open_folder}/secret out", {"outputs": ("out",)}),
            (f"ln -s {open_folder} out", {"outputs": ("out/secret",)}),
            ("true", {"outputs": ("secret",), "workdir": str(open_folder)}),
            (f"mkdir out; ln -s {open_folder}/secret out/link", {"outputs": ("out",)}),
        ]
    ]
    assert [guarded.end(job).state for job in jobs[:3]] == ["failed"] * 3
    assert "did not write it" in guarded.end(jobs[2]).error
    (open_folder / "open").mkdir()
    (open_folder / "open").chmod(0o777)
    jobs.append(
        guarded.submit(
            "echo 1 > a; chmod 0 a", select="name=guarded", outputs=("a",), workdir=f"{open_folder}/open"
        )
    )
    assert "Permission denied" in guarded.end(jobs[-1]).error
    for job in jobs:
        assert not guarded.end(job).result or guarded.results(job) == {}

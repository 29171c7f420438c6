import contextlib
import http.client
import json
import os
import signal
import socket

import psutil
import pytest

from bidwire_node.keeper.link import stop_keeper
from tests.cluster import until
from tests.nats_cluster import free_ports

UP = ("up", "--port", "0")
# It notes each start, and runs until the file `go` appears.
GATED = ("--", "sh", "-c", "echo start >> starts; while [ ! -e go ]; do sleep 0.05; done; echo end")


def child(cluster, word):
    """The supervisor's child that has this argument."""
    supervisor = psutil.Process(int((cluster.home / "up" / "lock").read_text()))
    try:
        return next((p for p in supervisor.children() if word in p.cmdline()), None)
    except psutil.Error:
        return None


def url(cluster):
    return json.loads((cluster.home / "cluster.json").read_text())["address"]["url"]


def start_gated_job(cluster):
    job = cluster.submit(*GATED)
    until((cluster.work / "starts").exists)
    return job


def assert_finishes_having_run_once(cluster, job):
    (cluster.work / "go").touch()
    cluster.cli("wait", job)
    assert cluster.cli("logs", job).stdout == "end\n"
    assert (cluster.work / "starts").read_text() == "start\n"


def test_a_detached_cluster_serves_at_once_and_keeps_its_jobs_and_port_across_down(cluster):
    started = cluster.cli(*UP, "--detach", "--name", "here", "--label", "zone=eu", "--gpus", "2xT4:16GiB")
    first_url = url(cluster)
    assert first_url in started.stderr
    (node,) = cluster.json("nodes")
    assert (node["name"], node["labels"]["zone"], node["total"]["gpu_milli"]) == ("here", "eu", 2000)
    assert cluster.cli("run", "--name", "kept", "--", "echo", "hello").stdout == "hello\n"
    assert f"already up at {first_url}" in cluster.cli(*UP, "--detach", code=125).stderr

    second = cluster.popen("node", "--name", "b")
    assert any("joined the cluster" in line for line in second.stderr)
    second.terminate()
    second.wait()
    stop_keeper(next(cluster.home.glob("nodes/b*")))
    token = cluster.cli("invite", "client", "ada")
    assert "works only on this machine" in token.stderr

    cluster.cli("down")
    assert cluster.processes() == []
    assert "no cluster is known" in cluster.cli("jobs", code=125).stderr
    assert "no cluster was up" in cluster.cli("down").stderr

    again = cluster.cli(*UP, "--detach", "--no-node")
    assert "--gpus=2xT4:16GiB --label=zone=eu --name=here" in again.stderr
    assert url(cluster) == first_url
    assert cluster.cli("logs", "kept").stdout == "hello\n"
    assert [job["name"] for job in cluster.json("jobs", env={"BIDWIRE_TOKEN": token.stdout})] == ["kept"]


def test_launched_nodes_have_their_own_credentials_while_they_last_and_stop_with_down(cluster):
    (cluster.work / "pools.toml").write_text(
        '[pools.auto.autoscale]\nprovider = "local"\nmax = 1\n'
        'max_idle = "1s"\nnode = { cpu = 1, memory = "1GiB" }'
    )
    (port,) = free_ports(1)
    cluster.cli(*UP, "-d", "--no-node", "--listen=127.0.0.1", "--config=pools.toml", "--metrics-port", port)
    job = start_gated_job(cluster)
    (launched,) = cluster.issuer.access_list().members
    assert [(node["name"], "node") for node in cluster.json("nodes")] == [(launched.name, launched.role)]
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as scraper:
        scraper.request("GET", "/metrics")
        assert b"bidwire_queue_wait_seconds_count 1" in scraper.getresponse().read()
    assert_finishes_having_run_once(cluster, job)
    until(lambda: not cluster.issuer.access_list().members, "the idle node's credentials to be revoked")

    for name in "go", "starts":
        (cluster.work / name).unlink()
    start_gated_job(cluster)
    assert "1 task still running" in cluster.cli("down", code=125).stderr
    cluster.cli("down", "--force")
    assert cluster.processes() == []


def test_each_child_that_dies_is_restarted_and_the_task_runs_on(cluster):
    cluster.cli(*UP, "--detach", "--log-format", "json")
    job = start_gated_job(cluster)
    for word in ("node", "--ports_file_dir", "requester"):
        killed = child(cluster, word)
        killed.kill()
        until(lambda word=word, killed=killed: child(cluster, word) not in (None, killed))
    until(lambda: cluster.cli("jobs", code=None).returncode == 0)
    assert_finishes_having_run_once(cluster, job)
    entries = [json.loads(line) for line in (cluster.home / "up" / "up.log").read_text().splitlines()]
    assert [e["child"] for e in entries if e["event"] == "restarting"] == ["node", "nats-server", "requester"]


def test_up_takes_over_after_its_own_kill(cluster):
    cluster.cli(*UP, "--detach")
    job, first_url = start_gated_job(cluster), url(cluster)
    supervisor = child(cluster, "node").parent()
    orphans = supervisor.children()
    supervisor.kill()
    until(lambda: supervisor not in cluster.processes())

    cluster.cli(*UP, "--detach")
    assert not set(orphans) & set(cluster.processes())
    assert url(cluster) == first_url
    assert_finishes_having_run_once(cluster, job)


def test_down_refuses_while_a_task_runs_and_force_leaves_nothing_even_without_a_supervisor(cluster):
    cluster.cli(*UP, "--detach")
    job = start_gated_job(cluster)
    assert "1 task still running" in cluster.cli("down", code=125).stderr
    assert cluster.json("status", job)["state"] == "running"
    child(cluster, "node").parent().kill()
    cluster.cli("down", "--force")
    assert cluster.processes() == []


def test_ctrl_c_stops_the_cluster_and_the_next_up_takes_its_task_back(cluster):
    up = cluster.popen(*UP)
    assert any("the cluster is up" in line for line in up.stderr)
    job = start_gated_job(cluster)
    up.send_signal(signal.SIGINT)
    up.communicate()
    assert up.returncode == 0
    assert "no cluster is known" in cluster.cli("jobs", code=125).stderr
    assert "1 task still running" in cluster.cli("down", code=125).stderr
    cluster.cli(*UP, "--detach")
    assert_finishes_having_run_once(cluster, job)


def test_up_interrupted_while_it_starts_leaves_nothing_running(cluster):
    silent = cluster.work / "nats-server"
    silent.write_text('#!/bin/sh\n[ "$1" = -v ] && exec echo nats-server: v2.10.0\nexec sleep 100\n')
    silent.chmod(0o755)
    up = cluster.popen(*UP, "--detach", env={"BIDWIRE_NATS_SERVER": str(silent)})
    until(lambda: any(process.name() == "sleep" for process in cluster.processes()))
    up.terminate()
    assert up.wait() != 0
    assert cluster.processes() == []


def test_a_child_that_cannot_start_fails_up_in_its_own_words(cluster):
    (cluster.work / "state").mkdir()
    (cluster.work / "state" / "node").write_text("not a record")
    failed = cluster.cli(*UP, "--detach", "--state-dir", "state", code=125)
    assert "the node exited with 125 while starting" in failed.stderr
    assert "node is damaged" in failed.stderr
    assert cluster.processes() == []
    assert not (cluster.home / "cluster.json").exists()


def test_up_keeps_its_lock_when_started_with_its_streams_closed(cluster):
    cluster.cli(*UP, "--detach", "--no-node", preexec_fn=lambda: os.closerange(0, 3))
    assert "already up" in cluster.cli(*UP, "--detach", code=125).stderr


def test_a_port_in_use_is_named(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in cluster.cli("up", "--detach", "--port", port, code=125).stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--memory", "8"), "--memory"),
        (("--config", "absent.toml"), "absent.toml"),
        (("--listen", "127.0.0.1:4222"), "the port is --port"),
        (("--listen", "192.0.2.77"), "no address of this machine"),
        (("--no-node", "--cpu", "2"), "--no-node"),
    ],
)
def test_a_bad_flag_starts_nothing(cluster, flags, said):
    (line,) = cluster.cli(*UP, "--detach", *flags, code=2).stderr.splitlines()
    assert said in line
    assert not cluster.home.exists()

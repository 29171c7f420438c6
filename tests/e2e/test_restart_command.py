"""`bidwire restart` under running tasks, and the units of `install-service`. tests/vm has a real systemd."""

import contextlib
import os
import shlex

import psutil
import pytest

from tests.cluster import until
from tests.e2e.scene import Held, finish
from tests.last_release import old_code, old_server


def daemons(cluster):
    """The pids of NATS, the requester and the agents."""
    words = ("--ports_file_dir", "requester", "node")
    pids = set()
    for one in cluster.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(word in one.cmdline() for word in words):
                pids.add(one.pid)
    return pids


def supervisor(cluster):
    return psutil.Process(int((cluster.home / "up" / "lock").read_text()))


def start_in_terminal(cluster, *args, ready):
    with open(log := cluster.folder / f"{args[0]}.log", "w") as file:
        process = cluster.popen(*args, stdout=file, stderr=file)
    until(lambda: ready in log.read_text(), ready)
    return process, log


def test_daemons_restart_in_their_terminals_on_the_new_code_unless_that_cannot_start(cluster):
    assert "nothing runs" in cluster.cli("restart", code=125).stderr
    (config := cluster.work / "settings.toml").write_text("")
    up, up_log = start_in_terminal(cluster, "up", "--port=0", "--no-node", "--config", config, ready="is up")
    node, node_log = start_in_terminal(cluster, "node", "--name=b", "--label=a=1", ready="joined the cluster")
    held = Held(cluster).started()
    before = daemons(cluster)

    (code := cluster.folder / "new").mkdir()
    new = {"PYTHONPATH": str(code)}
    (code / "uvloop.py").write_text("raise ImportError('a broken upgrade')")
    assert "a broken upgrade" in cluster.cli("restart", env=new, code=125).stderr
    (code / "uvloop.py").unlink()
    config.write_text("no_such_key = 1")
    assert "no_such_key" in cluster.cli("restart", code=125).stderr
    assert daemons(cluster) == before

    config.write_text("")
    restarted = cluster.json("restart", env=new)["restarted"]
    assert restarted == [{"kind": "up", "name": ""}, {"kind": "node", "name": "b"}]
    assert daemons(cluster) & before == {node.pid}
    assert [psutil.Process(one.pid).environ()["PYTHONPATH"] for one in (up, node)] == [str(code)] * 2
    (view,) = cluster.json("nodes")
    assert view["connected"] and view["labels"]["a"] == "1"
    held.release()
    assert finish(cluster, held.id) == [("b", "succeeded")] and len(held.pids) == 1
    assert up_log.read_text().count("the cluster is up") == node_log.read_text().count("joined the") == 2
    for process in (node, up):
        process.terminate()
        assert process.wait() == 0
    assert not (cluster.home / "cluster.json").exists()


@pytest.mark.slow
def test_a_detached_cluster_of_the_last_release_restarts_with_a_newer_server(cluster):
    today = cluster.env
    cluster.env = today | old_code(cluster.folder / "old") | {"BIDWIRE_NATS_SERVER": old_server()}
    cluster.cli("up", "--detach", "--port=0", "--name=head", "--label=zone=eu")
    held = Held(cluster).started()
    cluster.env = today
    before = daemons(cluster)
    cluster.cli("restart")
    assert len(daemons(cluster) - before) == 3
    assert "bidwire.up.supervisor" in supervisor(cluster).cmdline()
    assert [view["labels"]["zone"] for view in cluster.json("nodes")] == ["eu"]
    held.release()
    assert finish(cluster, held.id) == [("head", "succeeded")] and len(held.pids) == 1
    cluster.cli("down")
    assert not daemons(cluster)


@pytest.fixture
def without_systemd(cluster):
    """No test may reach this machine's own."""
    (programs := cluster.folder / "my bin").mkdir()
    (programs / "systemctl").write_text("#!/bin/sh\necho 'not booted with systemd' >&2; exit 1")
    (programs / "systemctl").chmod(0o755)
    cluster.env["PATH"] = f"{programs}:{os.environ['PATH']}"
    return programs


def test_a_printed_unit_quotes_its_paths_has_no_secret_and_starts_the_same_cluster(cluster, without_systemd):
    home = cluster.folder / '100% "my" $home'
    cluster.env["BIDWIRE_HOME"] = str(home)
    assert "start it once" in cluster.cli("install-service", code=2).stderr
    cluster.cli("up", "--detach", "--port=0", "--name=head", env={"AWS_SECRET_ACCESS_KEY": "hush"})
    assert "--print" in cluster.cli("install-service", code=125).stderr
    assert "no `bidwire node`" in cluster.cli("install-service", "node", code=2).stderr
    printed = cluster.cli("install-service", "--print")
    assert "AWS_SECRET_ACCESS_KEY" in printed.stderr and "hush" not in printed.stdout + printed.stderr
    settings = [line.split("=", 1) for line in printed.stdout.splitlines() if "=" in line]
    assert ["KillMode", "process"] in settings and ["Restart", "always"] in settings
    assert "100%% " in printed.stdout and "100% " not in printed.stdout

    def words(name):
        return [shlex.split(value.replace("%%", "%")) for key, value in settings if key == name]

    variables = dict(one.split("=", 1) for (one,) in words("Environment"))
    assert variables["BIDWIRE_HOME"] == str(home) and variables["PATH"].startswith(f"{without_systemd}:")
    assert os.path.exists(words("ExecStartPre")[0][-1].replace("$$", "$"))

    job = cluster.submit("--select=name=later", "--", "true")
    cluster.cli("down")
    (command,) = words("ExecStart")
    with psutil.Popen(command, env=variables, cwd="/") as service:
        try:
            until((home / "cluster.json").exists)
            assert cluster.json("status", job)["state"] == "queued"
        finally:
            service.terminate()
    # So that no job runs elsewhere by surprise, between a reboot and the service's start.
    assert (home / "cluster.json").exists()

"""Pools of real agents grow and shrink, through the `local` provider and the shipped `command` example."""

import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.cluster import BIDWIRE, until
from tests.e2e.scene import Held, finish, is_gone, look
from tests.places import ROOT

EXAMPLE = ROOT / "examples" / "autoscale"
LOCAL = """
[pools.burst.autoscale]
provider = "local"
max = 3
max_idle = "1s"
node = { cpu = 2, memory = "1GiB", gpus = ["1xT4:16GiB"], labels = { zone = "eu" }, engines = "process" }
"""


def instances(cluster):
    [pool] = look(cluster, "pools")
    return pool["autoscale"]["instances"]


def agents(cluster):
    """Each launched agent, and whatever else runs with its state folder."""
    return [each for each in cluster.processes() if each.pid not in own_pids(cluster)]


def command_lines(cluster):
    found = {}
    for process in cluster.processes():
        with contextlib.suppress(psutil.Error):
            found[process.pid] = process.cmdline()
    return found


def agent_of(cluster, name):
    lines = command_lines(cluster).items()
    return next(pid for pid, words in lines if f"--name={name}" in words and words[0] != "/bin/sh")


def own_pids(cluster):
    return {daemon.process.pid for daemon in cluster.daemons} | {cluster.nats.process.pid}


def admitted(cluster):
    return {member.name for member in cluster.issuer.access_list().members}


def test_a_burst_launches_what_it_needs_and_its_results_outlive_the_nodes(cluster):
    requester = cluster.start_requester(LOCAL)
    too_large = cluster.cli("submit", "--cpu", "3", "--", "true")
    assert "pool burst launches no node for it: a task needs 3 CPUs but the node has 2" in too_large.stderr

    first = Held(cluster, "--count", "3", "--select", "zone=eu").started(3)
    assert [each["state"] for each in instances(cluster)] == ["busy", "busy"]
    [shape] = {json.dumps(node["total"] | {"disk_bytes": 0}) for node in look(cluster, "nodes")}
    assert json.loads(shape) == {"cpu_milli": 2000, "memory_bytes": 2**30, "disk_bytes": 0, "gpu_milli": 1000}

    second = Held(cluster, "--count", "5").started(3)
    third = cluster.submit("--output", "out.txt", "--shell", "--", "echo result > out.txt")
    assert "pool burst is at its maximum of 3 nodes" in cluster.json("why", third)["summary"]
    shown = cluster.cli("pools").stdout
    assert shown.count("busy") == 3
    assert "launch one node: queued tasks need room" in shown
    secrets = [
        cluster.issuer.access_list().token(member).encode() for member in cluster.issuer.access_list().members
    ]
    visible = requester.log + str(command_lines(cluster))
    assert len(secrets) == 3
    assert not any(secret in visible for secret in secrets)

    first.release()
    second.release()
    ran = finish(cluster, first.id) + finish(cluster, second.id) + finish(cluster, third)
    assert [state for _, state in ran] == ["succeeded"] * 9
    until(lambda: not instances(cluster), "the pool to return to zero")
    assert (look(cluster, "nodes"), agents(cluster), admitted(cluster)) == ([], [], set())
    assert requester.log.count("terminate burst-") == 3
    assert cluster.cli("logs", first.id, "--task", "2").stdout == "before\nafter\n"
    cluster.cli("get", third, "-o", "got")
    assert (cluster.work / "got/0/out.txt").read_text() == "result\n"


def test_usage_agrees_with_real_lifetimes_across_restarts(cluster):
    """One node runs through a crash of the requester, and the other dies while there is none."""
    requester = cluster.start_requester(LOCAL)
    held = Held(cluster, "--count", "2", "--cpu", "2", "--on-lost", "fail").started(2)
    names = [each["node"] for each in instances(cluster)]
    victim, survivor = (agent_of(cluster, name) for name in names)
    # The kernel gives a process's start only to the second, so take it from the files made just before.
    began = sum(path.stat().st_mtime for path in cluster.home.glob("launched/*/*/lock"))
    requester.kill()
    os.kill(victim, signal.SIGKILL)
    until(lambda: is_gone(victim))
    ended = time.time()
    requester.start()
    until(lambda: [each["node"] for each in instances(cluster)] == names[1:], "the dead one to be cleared")
    assert len(held.pids) == 2
    held.release()
    assert sorted(finish(cluster, held.id)) == [(names[0], "lost"), (names[1], "succeeded")]
    until(lambda: is_gone(survivor))
    at_least = ended + time.time() - began
    until(lambda: not instances(cluster))
    at_most = ended + time.time() - began

    [row] = cluster.json("usage")
    assert at_least - 1 < row["node_hours"] * 3600 < at_most + 0.5
    assert (row["cpu_hours"], row["gpu_hours"]) == pytest.approx(
        (2 * row["node_hours"], row["node_hours"]), abs=1e-5
    )
    assert agents(cluster) == []
    requester.restart()
    assert cluster.json("usage") == [row]


def test_the_example_of_a_command_provider_runs_a_job_and_cleans_up(cluster):
    shutil.copy(EXAMPLE / "provider.py", cluster.folder)
    cluster.env["PATH"] = f"{Path(BIDWIRE).parent}:{cluster.env['PATH']}"
    cluster.start_requester((EXAMPLE / "requester.toml").read_text().replace('"30s"', '"0s"'))
    assert cluster.cli("run", "--shell", "--", "echo $BIDWIRE_NODE").stdout.startswith("extra-")
    until(lambda: not instances(cluster), "the pool to return to zero")
    until(lambda: not agents(cluster), "the agent to end")
    assert cluster.json("pools")[0]["autoscale"]["error"] is None

"""Measured use and metrics, with real processes and a stand-in for NVIDIA's library."""

import csv
import io
import json
import math
import os
import sys

import pytest

import bidwire
from tests.cluster import find, until
from tests.e2e.scene import Held, attempts, finish, look, node, start
from tests.e2e.test_detected_gpus import GIB, Machine, cards
from tests.podman import IMAGE, podman  # noqa: F401

MIB = 2**20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
# It holds so many MiB, and spins until it has had so many seconds of CPU.
WORKER = """
import sys, time
held = b"x" * (int(sys.argv[1]) << 20)
while time.process_time() < float(sys.argv[2]): pass
"""


@pytest.fixture(scope="module")
def machine(module_cluster):
    (module_cluster.work / "worker.py").write_text(WORKER)
    return Machine(module_cluster, cards(probe=1, whole=1, shared=1))


def worker(mib, cpu_s):
    return f"{sys.executable} -S worker.py {mib} {cpu_s}"


def usage(cluster, job):
    return attempts(cluster, job)[-1]["usage"]


def metrics(cluster, job):
    return look(cluster, "status", job)["tasks"][0]["metrics"]


def append(line):
    return f"echo '{line}' >> $BIDWIRE_METRICS"


def gate(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


@pytest.mark.skipif(not os.path.exists("/usr/bin/time"), reason="needs GNU time")
def test_cpu_time_and_peak_memory_of_a_task_with_children_agree_with_time(machine):
    cluster, script = machine.cluster, f"{worker(200, 0.3)}; sh -c '{worker(60, 0.3)}; true'"
    job = cluster.submit("--", "/usr/bin/time", "-o", "timed", "-f", "%U %S %M", "sh", "-c", script)
    assert finish(cluster, job) == [("a", "succeeded")]
    user_s, system_s, peak_kib = map(float, (cluster.work / "timed").read_text().split())
    found = usage(cluster, job)
    assert found["cpu_s"] == pytest.approx(user_s + system_s, rel=0.1)
    assert found["peak_memory_bytes"] == pytest.approx(peak_kib * 1024, rel=0.1)


def test_an_orphan_counts_and_a_tiny_task_is_not_charged_the_keepers_memory(machine):
    cluster = machine.cluster
    orphan = cluster.submit("--", "sh", "-c", f"({worker(100, 0.2)} &) | cat")
    tiny = cluster.submit("--", "true")
    assert finish(cluster, orphan) == finish(cluster, tiny) == [("a", "succeeded")]
    assert usage(cluster, orphan)["cpu_s"] >= 0.2
    assert usage(cluster, orphan)["peak_memory_bytes"] >= 100 * MIB
    assert usage(cluster, tiny)["cpu_s"] < 0.1
    assert (usage(cluster, tiny)["peak_memory_bytes"] or 0) < 8 * MIB


def test_workers_at_once_add_up_and_the_pages_that_they_share_count_once(machine):
    cluster = machine.cluster
    (cluster.work / "forks.py").write_text(
        "import os, time\nshared = b'x' * (100 << 20)\nos.fork(); os.fork()\nown = b'y' * (40 << 20)\n"
        "while not os.path.exists('forks.gate'): time.sleep(0.05)"
    )
    job = cluster.submit("--", sys.executable, "-S", "forks.py")
    until(lambda: (node(cluster, "a")["used"] or {}).get("memory_bytes", 0) > 260 * MIB)
    # A task that ends after a single look has no series.
    until(lambda: look(cluster, "series", job)["use"])
    (cluster.work / "forks.gate").touch()
    finish(cluster, job)
    peak = usage(cluster, job)["peak_memory_bytes"]
    assert 260 * MIB < peak < 310 * MIB
    # The series is stored a moment after the end.
    until(lambda: max((it["memory_bytes"] for it in look(cluster, "series", job)["use"]), default=0) == peak)


def test_each_holder_of_a_gpu_has_its_own_use_and_an_ended_job_gets_advice(machine):
    cluster = machine.cluster
    whole, busy, idle = machine.hold("whole", 1), machine.hold("shared", 0.5), machine.hold("shared", 0.5)
    machine.change("GPU-whole-0", percent=3, compute={whole.pids[0]: 3 * GIB})
    sizes = {busy.pids[0]: 2 * GIB, idle.pids[0]: GIB}
    machine.change("GPU-shared-0", percent=90, compute=sizes, percents={busy.pids[0]: 88})

    def holders():
        found = [holder for gpu in node(cluster, "a")["gpus"] for holder in gpu["holders"]]
        return {it["job"]: (it["used_percent"], it["used_memory_bytes"], bool(it["idle_s"])) for it in found}

    expected = {whole.id: (3, 3 * GIB, True), busy.id: (88, 2 * GIB, False), idle.id: (0, GIB, True)}
    until(lambda: holders() == expected)
    assert node(cluster, "a")["used"]["gpu_milli"] == 930
    until(lambda: len(look(cluster, "series", whole.id)["use"]) > 1)
    assert [machine.states(job) for job in (whole, busy, idle)] == [["succeeded"]] * 3
    assert usage(cluster, whole.id)["gpu_percent"] == 3
    assert look(cluster, "series", whole.id)["use"][-1]["gpu_memory_bytes"] == 3 * GIB
    shown = cluster.cli("status", whole.id).stdout
    assert "next time: peak 3GiB of GPU memory: `--gpu 0.25` would do\n" in shown


def test_a_sweep_is_sorted_by_a_metric_and_written_as_csv(machine):
    cluster = machine.cluster
    lines = append('{"step": 1, "loss": 9}'), append("oops"), "echo '{\"loss\": '$x'}' >> $BIDWIRE_METRICS"
    job = cluster.submit("--matrix", "x=0.5,NaN,0.25", "--", "sh", "-c", "; ".join(["x=$0", *lines]), "{{x}}")
    finish(cluster, job)
    rows = list(csv.DictReader(io.StringIO(cluster.cli("status", job, "--csv", "--sort", "loss").stdout)))
    assert [(row["task"], row["x"], row["loss"]) for row in rows] == [
        ("2", "0.25", "0.25"),
        ("0", "0.5", "0.5"),
        ("1", "NaN", "nan"),
    ]
    printed = cluster.cli("status", job, "--json", "--sort", "-loss").stdout
    tasks = json.loads(printed, parse_constant=pytest.fail)["tasks"]
    assert [task["metrics"] for task in tasks] == [{"step": 1, "loss": loss} for loss in (0.5, 0.25, None)]
    assert "3 lines of metrics could not be taken whole" in cluster.cli("status", job).stdout
    first, last = look(cluster, "series", job, 1)["metrics"]["loss"]
    assert (first["value"], first["step"], math.isnan(last["value"])) == (9, 1, True)


def test_others_see_a_jobs_use_and_neither_its_metrics_nor_its_series(machine):
    cluster = machine.cluster
    job = cluster.submit("--", "sh", "-c", append('{"loss": 1}'))
    finish(cluster, job)
    with bidwire.Client(cluster.login("client", "bo")) as other:
        [task] = other.status(job).tasks
        assert task.attempts[0].usage and not task.metrics
        with pytest.raises(bidwire.InputError, match="belongs to"):
            other.series(job)
        look(cluster, "share", job)
        assert other.status(job).tasks[0].metrics == {"loss": 1}
        assert other.series(job).metrics["loss"][0].value == 1


@pytest.mark.slow
def test_a_task_keeps_its_measurements_through_the_deaths_of_the_agent_and_the_requester(cluster):
    agent = start(cluster, a="").nodes["a"]
    steps = append('{"step": 1}'), gate("one"), append('{"step": 2}'), gate("two"), append('{"step": 3}')
    job = cluster.submit("--", "sh", "-c", "; ".join([*steps, "touch ended"]))
    before = until(lambda: look(cluster, "series", job)["use"])
    agent.restart()
    cluster.requester.restart()
    (cluster.work / "one").touch()
    until(lambda: metrics(cluster, job) == {"step": 2})
    agent.kill()
    (cluster.work / "two").touch()
    until((cluster.work / "ended").exists)
    agent.start()
    assert finish(cluster, job) == [("a", "succeeded")]
    # An agent that has just started may report the end before it has stored the series.
    until(lambda: len(look(cluster, "series", job)["metrics"]["step"]) == 3)
    series = look(cluster, "series", job)
    assert [point["value"] for point in series["metrics"]["step"]] == [1, 2, 3]
    assert series["use"][0] == before[0]
    assert metrics(cluster, job) == {"step": 3}
    assert usage(cluster, job)["peak_memory_bytes"]
    until(lambda: not [*find(cluster.home, "keeper/metrics/*"), *find(cluster.home, "keeper/tallies/*")])


@pytest.mark.slow
def test_a_lost_attempt_keeps_what_its_node_last_said(cluster):
    start(cluster, 'lost_after = "2s"', a="")
    job = Held(cluster, "--on-lost", "fail").started()
    until(lambda: usage(cluster, job.id))
    cluster.nodes["a"].kill()
    assert finish(cluster, job.id) == [("a", "lost")]
    assert usage(cluster, job.id)["peak_memory_bytes"]


@pytest.mark.slow
def test_a_task_across_nodes_adds_up_its_members_and_rank_0s_metrics_win(cluster):
    start(cluster, a="", b="")
    (cluster.work / "worker.py").write_text(WORKER)
    line = 'echo "{\\"rank\\": $BIDWIRE_NODE_RANK, \\"r$BIDWIRE_NODE_RANK\\": 1}" >> $BIDWIRE_METRICS'
    job = cluster.submit("--nodes", 2, "--", "sh", "-c", f"{line}; {worker(100, 0.3)}")
    finish(cluster, job)
    [attempt] = attempts(cluster, job)
    members = [member["usage"] for member in attempt["members"]]
    assert min(member["cpu_s"] for member in members) >= 0.3
    assert attempt["usage"]["cpu_s"] == pytest.approx(sum(member["cpu_s"] for member in members), abs=0.01)
    assert attempt["usage"]["peak_memory_bytes"] == max(member["peak_memory_bytes"] for member in members)
    assert metrics(cluster, job) == {"rank": 0, "r0": 1, "r1": 1}


@pytest.mark.slow
def test_a_container_is_measured_and_not_its_runtimes_client(cluster, podman):  # noqa: F811
    cluster.env |= podman.env
    start(cluster, a="--engine container")
    # busybox's `time` prints the same counts as GNU's.
    work = "x=$(yes | head -c 30000000); timeout 4 sh -c 'while :; do :; done' & wait; echo ${#x}"
    script = append('{"loss": 0.5}') + '; exec time -f "%U %S" sh -c "$0"'
    job = cluster.submit("--image", IMAGE, "--", "sh", "-c", script, work)
    assert finish(cluster, job) == [("a", "succeeded")]
    timed_s = sum(map(float, cluster.cli("logs", job).stderr.split()[-2:]))
    assert usage(cluster, job)["cpu_s"] == pytest.approx(timed_s, rel=0.15)
    assert usage(cluster, job)["peak_memory_bytes"] > 30_000_000
    assert metrics(cluster, job) == {"loss": 0.5}

"""A task's output is whole, or is said not to be."""

import contextlib
import hashlib
import os
import shutil
import subprocess

import pytest

from bidwire import ClusterError
from tests.cluster import PATIENCE_S, find, until
from tests.e2e.scene import Held, finish, look, paused, start

MIB = 2**20


@pytest.fixture(scope="module")
def small(module_cluster):
    return start(module_cluster, 'keep_logs_size = "4MiB"', a="--cpu 64")


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=False).returncode:
        pytest.skip("cannot mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_64_chatty_tasks_push_out_no_small_log_and_their_own_loss_is_said(small):
    quiet = small.submit("--", "echo", "precious")
    finish(small, quiet)
    script = 'if [ "$BIDWIRE_TASK_INDEX" = 0 ]; then echo sibling; else seq 40000; fi'
    loud = small.submit("--count", "65", "--shell", script)
    finish(small, loud)
    assert small.cli("logs", quiet).stdout == "precious\n"
    assert small.cli("logs", loud, "--task", "0").stdout == "sibling\n"
    assert look(small, "stdout", loud, 0) == b"sibling\n"
    rest = small.cli("logs", loud, "--task", "1", code=125)
    assert rest.stdout.startswith("1\n2\n")
    assert "task 1's stdout (attempt 1) are gone" in rest.stderr and "keep_logs_size (4MiB)" in rest.stderr
    assert "keep_logs_size" in small.cli("status", loud).stdout
    with pytest.raises(ClusterError, match="keep_logs_size"):
        look(small, "stdout", loud, 1)


def test_run_fails_if_retention_overtakes_a_slow_reader(small):
    run = small.popen("run", "--name", "flood", "--", "head", "-c", 20 * MIB, "/dev/zero", text=False)
    until(lambda: any(j["name"] == "flood" and j["ended_at"] for j in look(small, "jobs")), "its end")
    stdout, stderr = run.communicate(timeout=PATIENCE_S)
    assert run.returncode == 125
    assert f"{20 * MIB - len(stdout):,} bytes are gone".encode() in stderr


def test_run_fails_if_its_own_stdout_is_full(small):
    with open("/dev/full", "w") as full:
        result = small.cli("run", "--", "echo", "hello", stdout=full, code=125)
    assert "cannot write the job's output (No space left on device)" in result.stderr
    assert "Exception" not in result.stderr


def test_a_log_that_is_wholly_gone_is_not_taken_for_an_empty_one(cluster):
    start(cluster, 'keep_logs_for = "1s"', a="")
    job, silent = cluster.submit("--", "echo", "hello"), cluster.submit("--", "true")
    finish(cluster, job)
    until(lambda: cluster.cli("logs", job, code=None).returncode, "the removal")
    gone = cluster.cli("logs", job, code=125)
    assert gone.stdout == "" and "6 bytes" in gone.stderr and "keep_logs_for" in gone.stderr
    with pytest.raises(ClusterError, match="keep_logs_for"):
        look(cluster, "stdout", job)
    assert look(cluster, "stdout", silent) == b""


def test_run_writes_more_than_64_mib_whole_on_a_temporary_cluster(cluster):
    with (cluster.work / "out").open("w+b") as out:
        cluster.cli("run", "--", "seq", 9_000_000, stdout=out)
        out.seek(0)
        written = hashlib.file_digest(out, "sha256").digest()
    printed = subprocess.check_output(["seq", "9000000"])
    assert len(printed) > 64 * MIB and written == hashlib.sha256(printed).digest()


def test_run_fails_if_the_nodes_limit_cut_the_output(cluster):
    start(cluster, a="--max-log 1MiB")
    result = cluster.cli("run", "--", "head", "-c", 2 * MIB, "/dev/zero", code=125)
    assert "786,432 bytes" in result.stderr and "--max-log" in result.stderr


def test_a_task_prints_more_than_its_nodes_disk_holds_and_waits_out_an_outage(small_disk, cluster):
    start(cluster, a=f"--state-dir {small_disk}/node")
    gate, size = cluster.work / "gate", 48 * MIB
    job = cluster.submit(
        "--shell", f"echo; until [ -e {gate} ]; do sleep 0.1; done; head -c {size} /dev/zero"
    )
    until(lambda: look(cluster, "stdout", job), "the start")
    with paused(cluster.requester):
        gate.touch()
        until(lambda: shutil.disk_usage(small_disk).used > 4 * MIB, "a backlog")
    assert finish(cluster, job) == [("a", "succeeded")]
    assert look(cluster, "stdout", job) == b"\n" + bytes(size)


def test_a_nodes_disk_that_is_full_for_a_moment_loses_no_output(small_disk, cluster):
    start(cluster, a=f"--state-dir {small_disk}/node")
    gate, printed = cluster.work / "gate", cluster.work / "printed"
    script = f"echo up >&2; until [ -e {gate} ]; do sleep 0.1; done; echo first; touch {printed}; seq 100000"
    job = cluster.submit("--shell", script)
    until(lambda: cluster.cli("logs", job).stderr.endswith("up\n"), "the start")
    with (small_disk / "filler").open("wb", 0) as filler, contextlib.suppress(OSError):
        while True:
            filler.write(bytes(MIB))
    gate.touch()
    until(printed.exists, "the output")
    os.unlink(small_disk / "filler")
    assert finish(cluster, job) == [("a", "succeeded")]
    assert look(cluster, "stdout", job) == b"first\n" + subprocess.check_output(["seq", "100000"])


def test_a_log_that_was_lost_on_the_node_is_said_to_be(cluster):
    state = cluster.folder / "node"
    start(cluster, a=f"--state-dir {state}")
    held = Held(cluster).started()
    until(lambda: look(cluster, "stdout", held.id), "the first line")
    cluster.nodes["a"].kill()
    held.run_out()
    (log,) = find(state, "*.stdout")
    until(lambda: log.read_text() == "before\nafter\n", "the last line")
    log.unlink()
    cluster.nodes["a"].start()
    finish(cluster, held.id)
    result = cluster.cli("logs", held.id, code=125)
    assert result.stdout == "before\n" and "6 bytes" in result.stderr and "node" in result.stderr

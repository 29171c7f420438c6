"""`update`, and `retry` with changes."""

import os
from unittest import mock

import pytest

import bidwire
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import Held, attempts, finish, is_gone, look, start


@pytest.fixture(scope="module")
def shared(module_cluster):
    return start(module_cluster, a="--cpu 8 --label zone=eu")


def update(cluster, job, **fields):
    """With no process to start, it is in time."""
    with mock.patch.dict(os.environ, cluster.env), bidwire.Client(patience_s=PATIENCE_S) as client:
        client.update(job, **fields)


def fields(cluster, job):
    lines = cluster.cli("status", job).stdout.partition("\n\n")[0].splitlines()
    return {name: value.strip() for name, _, value in (line.partition("  ") for line in lines)}


def has_timed_out(cluster, job):
    finish(cluster, job)
    return attempts(cluster, job)[-1]["exit_code"] == 124


def test_a_running_task_gets_more_time_which_outlasts_its_agent(shared):
    update(shared, (plain := Held(shared, "--timeout=4s").started()).id, timeout="1h")
    update(shared, (staged := Held(shared, "--timeout=4s", "--input=a=data:,a").started()).id, timeout="none")
    # The node has had the new limits before it starts this one.
    witness = Held(shared, "--timeout=4s").started()
    assert shared.nodes["a"].stop() == 0
    assert "node a is not connected" in shared.cli("update", plain.id, "--timeout=2h").stderr
    until(lambda: all(map(is_gone, witness.pids)), "the old limit to pass")
    shared.nodes["a"].start()
    assert has_timed_out(shared, witness.id)
    assert fields(shared, plain.id)["timeout"] == "2h"
    for held in plain, staged:
        held.release()
        assert finish(shared, held.id) == [("a", "succeeded")]


def test_a_task_without_a_limit_gets_one_and_retry_lifts_it(shared):
    held = Held(shared).started()
    update(shared, held.id, timeout="3s")
    assert has_timed_out(shared, held.id)
    assert attempts(shared, held.id)[0]["error"] == "timed out after 3s"
    assert "bidwire retry" in shared.cli("update", held.id, "--timeout=1h", code=2).stderr
    held.release()
    said = shared.cli("retry", held.id, "--timeout=none", "--memory=200MiB").stdout
    assert "queued 1 task again, with the new" in said
    assert finish(shared, held.id) == [("a", "failed"), ("a", "succeeded")]
    spec = look(shared, "spec", held.id)
    assert "timeout_s" not in spec and spec["resources"] == {"memory_bytes": 200 * 2**20}
    assert "bidwire rerun" in shared.cli("retry", held.id, "--cpu=2", code=2).stderr


def test_a_queued_job_gets_other_resources_and_another_selector(shared):
    job = shared.submit("--cpu=99", "--memory=100MiB", "--select=zone=us", "--", "true")
    assert shared.json("update", job, "--cpu=2", "--priority=5")["never_fits"]
    assert shared.cli("update", job, "--select", "zone=eu").stdout == f"{job}: updated --select\n"
    assert finish(shared, job) == [("a", "succeeded")]
    assert look(shared, "spec", job)["resources"] == {"cpu_milli": 2000, "memory_bytes": 100 * 2**20}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["update", "job"], "nothing to change"),
        (["update", "job", "--image=x"], "--image cannot change: `bidwire rerun`"),
        (["retry", "job", "--", "echo"], "the command cannot change: `bidwire rerun`"),
        (["update", "job", "--timeout=soon"], "--timeout: "),
        (["run", "--cron=@daily", "--", "true"], "use `bidwire submit`"),
    ],
)
def test_what_cannot_apply_is_refused_with_what_to_do(shared, words, message):
    assert message in shared.cli(*words, code=2).stderr


def test_status_shows_when_a_job_starts(shared):
    later = shared.submit("--at=2200-01-02T03:04", "--", "true")
    schedule = shared.submit("--cron=CRON_TZ=UTC @yearly", "--", "true")
    last = shared.submit("--after-any", later, "--", "true")
    assert fields(shared, later)["not before"] == "2200-01-02 03:04:00"
    shown = fields(shared, schedule)
    assert shown["cron"] == "CRON_TZ=UTC @yearly" and "-01-01 00:00 UTC" in shown["reason"]
    assert fields(shared, last)["after any"] == later

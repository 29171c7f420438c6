"""No result goes before its owner has fetched it, and whatever is gone is said to be."""

import json
import os
import random
from unittest import mock

import pytest

import bidwire
from tests.e2e.scene import finish, look, start

MIB = 2**20


def make_result(cluster, name, size, wait=True, **options):
    script = f"head -c {size} /dev/urandom > out; echo made"
    flags = "--name", name, "--input", "seed=data:,x", "--output", "out", "--shell", script
    job = cluster.cli("submit", *flags, **options).stdout.strip()
    if wait:
        finish(cluster, job)
    return job


def as_client(cluster, name):
    return {"env": {"BIDWIRE_TOKEN": cluster.token("client", name).encode()}}


def test_a_full_store_keeps_what_was_not_fetched_and_holds_new_results_on_their_nodes(cluster):
    start(cluster, 'keep_files_size = "4MiB"\nkeep_files_for = "1s"', a="")
    ada, bob = as_client(cluster, "ada"), as_client(cluster, "bob")
    model = make_result(cluster, "model", 3 * MIB, **ada)

    (cluster.work / "data").write_bytes(random.Random(0).randbytes(2 * MIB))
    refused = cluster.cli("submit", "--upload", "data", "true", code=125, **bob).stderr
    assert "store is full" in refused and "ada has 3" in refused and "bidwire rm" in refused
    warned = cluster.cli("submit", "--disk", "2MiB", "--output", "x", "--select", "no=node", "true", **bob)
    assert "would have to wait on the node" in warned.stderr and "ada has 3" in warned.stderr

    later = make_result(cluster, "later", 2 * MIB, wait=False, **bob)
    cluster.until(lambda: "ada has 3" in (look(cluster, "status", later)["reason"] or ""))
    assert "waits on its node" in cluster.cli("why", later).stdout
    held = cluster.json("storage", **bob)
    assert [(job["id"], job["unfetched_bytes"] // MIB) for job in held["jobs"]][:1] == [(model, 3)]
    assert held["owners"][0]["owner"] == "ada" and "model" in cluster.cli("storage").stdout

    cluster.cli("share", model, **ada)
    cluster.cli("get", model, "-o", "by-bob", **bob)
    assert not look(cluster, "status", model)["tasks"][0]["attempts"][0]["fetched"]
    cluster.cli("get", "model", "-o", "by-ada", **ada)
    assert finish(cluster, later) == [("a", "succeeded")]
    cluster.cli("get", later, **bob)
    assert (cluster.work / "results/0/out").stat().st_size == 2 * MIB

    cluster.requester.restart()
    assert "fetched" in cluster.cli("get", model, "-o", "again", code=125).stderr
    assert "gone: " in cluster.cli("status", model).stdout


def test_many_tiny_jobs_push_out_only_their_own_kind_and_the_reason_is_given(cluster):
    start(cluster, "keep_jobs = 5", a="")
    ada = as_client(cluster, "ada")
    printed = cluster.cli("submit", "echo", "hers", **ada).stdout.strip()
    model = make_result(cluster, "model", 9)
    first = cluster.submit("--name", "first", "true")
    finish(cluster, first)
    with mock.patch.dict(os.environ, cluster.env), bidwire.Client() as client:
        client.submit_many([{"command": ["true"]}] * 40)
        cluster.until(lambda: len(client.jobs()) == 6, "all but five jobs, and the model's, to go")
        with pytest.raises(bidwire.InputError, match=r"is gone.*keep_jobs"):
            client.stdout(first)
    for command in "status", "logs", "get":
        assert "keeps 5 ended jobs (keep_jobs)" in cluster.cli(command, "first", code=2).stderr
    assert cluster.cli("logs", printed).stdout == "hers\n"
    assert cluster.cli("get", model).stdout == "results/0\n"


def test_rm_deletes_ended_jobs_of_ones_own_with_all_that_they_hold(cluster):
    start(cluster, a="")
    bob = as_client(cluster, "bob")
    (cluster.work / "data").write_bytes(random.Random(0).randbytes(MIB))
    older, newer = (
        cluster.submit(
            "--name=copy", "--upload=data", "--output=out", "--shell", f"echo {n} | cat data - > out"
        )
        for n in "12"
    )
    failed = cluster.submit("false")
    waiting = cluster.submit("--after", failed, "true")
    for job in older, newer, failed:
        finish(cluster, job)

    assert "bidwire cancel" in cluster.cli("rm", older, waiting, code=2).stderr
    assert f"job {waiting} waits for" in cluster.cli("rm", failed, code=2).stderr
    assert "only its owner" in cluster.cli("rm", older, code=2, **bob).stderr
    cluster.cli("rm", older, "no-such-job", code=2)
    cluster.cli("get", older)
    assert f"run `bidwire get {newer}` first" in cluster.cli("rm", older, "copy", code=2).stderr
    assert cluster.json("storage")["used_bytes"] // MIB == 3

    assert cluster.cli("rm", "--force", "copy").stdout == f"{newer}: deleted\n"
    assert cluster.json("storage")["used_bytes"] // MIB == 2, "the other job still has the upload"
    assert [job["id"] for job in cluster.json("rm", older)] == [older]
    assert cluster.json("storage")["used_bytes"] < 1000
    assert "deleted it with `bidwire rm`" in cluster.cli("get", newer, code=2).stderr


def test_get_says_whose_outputs_it_wrote_and_never_mixes_two_jobs(cluster):
    start(cluster, a="")
    fresh = "--input", "seed=data:,x", "--output", "out", "--shell"
    script = "mkdir out; echo {{lr}} > out/$BIDWIRE_ATTEMPT; [ $BIDWIRE_ATTEMPT = 3 ] && rm -r out; exit 1"
    first = cluster.submit("--name", "sweep", "--matrix", "lr=0.1", "--retries", "2", *fresh, script)
    second = cluster.submit(*fresh, "mkdir out; touch out/other")
    finish(cluster, first), finish(cluster, second)
    folder = cluster.work / "results/0"

    assert "attempt 2 (failed, not accepted)" in cluster.cli("get", first).stderr
    assert os.listdir(folder / "out") == ["2"]
    record = json.loads((folder / ".bidwire.json").read_text())
    assert (record["job"], record["name"], record["parameters"]) == (first, "sweep", {"lr": "0.1"})
    assert "no results from attempt 3" in cluster.cli("get", first, "--attempt", 3, code=2).stderr
    assert cluster.json("get", first, "--attempt", 1, "--force")["tasks"][0]["attempt"] == 1
    assert os.listdir(folder / "out") == ["1"]

    assert f"of job {first}" in cluster.cli("get", second, code=2).stderr
    assert "results/.replaced/0-" in cluster.cli("get", second, "--force").stderr
    assert os.listdir(folder / "out") == ["other"]
    assert sorted(path.name for path in folder.parent.glob(".replaced/*/out/*")) == ["1", "2"]

    cluster.cli("get", first, "--attempt", 1, "-o", "again")
    assert "again/.replaced/0-" in cluster.cli("get", first, "-o", "again").stderr
    assert os.listdir(cluster.work / "again/0/out") == ["2"]
    cluster.cli("get", first, "-o", "again", code=2)


def test_a_temporary_cluster_leaves_behind_the_results_that_were_not_fetched(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with (
        pytest.raises(ZeroDivisionError),
        bidwire.TemporaryCluster() as cluster,
        bidwire.Client(cluster) as client,
    ):
        job = client.submit(
            "echo $BIDWIRE_TASK_INDEX > out", count=2, inputs=["seed=data:,x"], outputs=["out"]
        )
        job.wait()
        job.get(tmp_path / "mine", tasks=0)
        raise ZeroDivisionError
    (saved,) = tmp_path.glob(f"bidwire-results-*/{job.id}/*/out")
    assert saved.read_text() == "1\n" and str(saved.parents[2]) in caplog.text


def test_run_says_that_its_results_wait_for_room_while_other_tasks_are_queued(cluster):
    start(cluster, 'keep_files_size = "4MiB"', a="")
    flags = "--count=3", "--max-running=1", "--input=seed=data:,x", "--output=out"
    run = cluster.popen("run", *flags, "--shell", f"head -c {3 * MIB} /dev/urandom > out")
    assert any("a result waits on its node" in line and "store is full" in line for line in run.stderr)

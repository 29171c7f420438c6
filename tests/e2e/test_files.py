"""Inputs, outputs and `get`, through the CLI. Only the node `open` has a folder, URLs and S3."""

# ruff: noqa: F811

import hashlib
import json
import os
import shutil
import sys

import pytest

from tests.cluster import until
from tests.e2e.scene import attempts, finish, look, start
from tests.file_servers import read_files, s3_server, web, write_files  # noqa: F401

TRAIN = """
import os, sys
os.mkdir("out")
open("out/result.txt", "w").write(" ".join(sys.argv[1:] + sorted(os.listdir())))
"""


@pytest.fixture(scope="module")
def site(module_cluster):
    module_cluster.allowed = write_files(module_cluster.folder / "allowed", {"set/a": "local"})
    return start(
        module_cluster,
        plain="--cpu 4",
        open=f"--cpu 4 --allow-path {module_cluster.allowed} --allow-url 127.0.0.1",
    )


def submit(cluster, job):
    (cluster.work / "job.json").write_text(json.dumps(job))
    return cluster.submit("-f", "job.json")


def test_a_sweep_from_an_uploaded_folder_is_fetched_after_its_nodes_have_gone(cluster):
    cluster.start_requester()
    project = write_files(cluster.work / "project", {"train.py": TRAIN, ".gitignore": ".env\n", ".env": ""})
    sweep = "--upload . --matrix lr=0.1,0.01 --matrix seed=1,2,3 --output out/ --name sweep"
    run = cluster.popen(
        "run", *sweep.split(), "--", sys.executable, "train.py", "{{lr}}", "{{seed}}", cwd=project
    )
    until(lambda: look(cluster, "jobs"), "the submission")
    shutil.rmtree(project)
    nodes = [cluster.add_node(name, "--cpu", 3, wait=False) for name in "ab"]
    _, said = run.communicate()
    assert run.returncode == 0, said
    for node in nodes:
        node.wait_ready()
        node.stop()
    cluster.requester.restart()
    assert cluster.cli("get", "sweep").stdout.split() == [f"results/{index}" for index in range(6)]
    values = [f"{lr} {seed}" for lr in ("0.1", "0.01") for seed in "123"]
    assert read_files(cluster.work / "results") == {
        f"{index}/out/result.txt": f"{pair} .gitignore out train.py" for index, pair in enumerate(values)
    }


def test_inline_local_and_http_inputs_go_to_the_node_that_has_them(site, web):
    web.pages["/file"] = b"web"
    download = {"source": f"{web.url}/file", "sha256": hashlib.sha256(b"web").hexdigest()}
    inputs = [{"data": "inline", "target": "note"}, {"source": f"file://{site.allowed}/set"}, download]
    job = {"command": "cat note set/a file > all", "inputs": inputs, "outputs": ["all"]}
    job = submit(site, job | {"publish": f"file://{site.allowed}/results"})
    assert finish(site, job) == [("open", "succeeded")]
    assert look(site, "status", job)["tasks"][0]["result"] == f"file://{site.allowed}/results/{job}/0/1"
    site.cli("get", job, "-o", "local")
    assert read_files(site.work / "local") == {"0/all": "inlinelocalweb"}


def test_a_node_without_the_storage_or_the_publisher_is_excluded(site):
    flags = (
        "--input",
        site.allowed / "set",
        "--output",
        "a",
        "--publish",
        site.allowed,
        "--select",
        "name=plain",
    )
    job = site.submit(*flags, "--", "true")
    ranks = {node["node"]: node["ranks"] for node in site.json("why", job)["nodes"]}
    assert (ranks["plain"]["storages"], ranks["plain"]["publishers"]) == (-1, -1)
    assert min(ranks["open"]["storages"], ranks["open"]["publishers"]) > 0


def test_the_node_that_has_an_upload_wins_the_next_job(site):
    for name in "plain", "open":
        write_files(site.work, {"weights": name})
        job = {"command": "true", "upload": ["weights"]}
        assert finish(site, submit(site, job | {"select": f"name={name}"})) == [(name, "succeeded")]
        assert finish(site, submit(site, job)) == [(name, "succeeded")]


def test_a_missing_input_or_a_wrong_checksum_fails_the_task_with_its_cause(site, web):
    web.pages["/file"] = b"web"
    inputs = {
        "has no such file": {"source": f"file://{site.allowed}/none"},
        "answered 404": {"source": f"{web.url}/none"},
        "wrong checksum": {"source": f"{web.url}/file", "sha256": "0" * 64},
    }
    for cause, item in inputs.items():
        job = submit(site, {"command": "true", "inputs": [item]})
        assert finish(site, job) == [("open", "failed")]
        assert cause in attempts(site, job)[0]["error"]


def test_get_brings_what_failed_tasks_left_and_overwrites_only_when_forced(site):
    script = "i=$BIDWIRE_TASK_INDEX; echo $i > log; [ $i = 1 ] || touch model; [ $i != 2 ]"
    job = submit(site, {"command": script, "count": 3, "outputs": ["log", "model"]})
    assert [state for _, state in finish(site, job)] == ["succeeded", "failed", "failed"]
    assert "missing output" in attempts(site, job)[1]["error"]
    (told,) = site.json("get", job, "--task", "1")["tasks"]
    assert told == {
        "index": 1,
        "path": "results/1",
        "attempt": 1,
        "state": "failed",
        "accepted": True,
        "parameters": {},
        "checkpoint": None,
    }
    mine = {"1/log": "edited", "1/notes": "mine"}
    results = write_files(site.work / "results", mine)
    assert "--force" in site.cli("get", job, code=2).stderr
    others = {"0/log": "0\n", "0/model": "", "2/log": "2\n", "2/model": ""}
    assert read_files(results) == others | mine
    site.cli("get", job, "--force")
    assert read_files(results) == others | mine | {"1/log": "1\n"}


def test_get_removes_what_a_killed_one_left_of_the_same_task(site):
    job = submit(site, {"command": "echo 1 > a", "outputs": ["a"]})
    finish(site, job)
    others = {".1.partial-0123abcd/1/a": "half", ".0.partial-notes": "mine"}
    results = write_files(site.work / "again", others | {".0.partial-0123abcd/0/a": "half"})
    site.cli("get", job, "-o", "again")
    assert read_files(results) == others | {"0/a": "1\n"}


def test_get_says_when_a_job_has_nothing_to_fetch(site):
    for fields, code in ({}, "no_outputs"), ({"outputs": ["a"], "select": "name=none"}, "no_results"):
        job = submit(site, {"command": "true"} | fields)
        assert site.json("get", job, "-o", "nothing", code=2)["error"]["code"] == code
    assert not os.path.exists(site.work / "nothing")


def test_s3_is_read_and_written(site, s3_server):
    site.env |= s3_server.env
    site.add_node("cloud", "--allow-url", "s3://bucket")
    s3_server.client.put_object(Bucket="bucket", Key="set/a b", Body="from S3")
    flags = "--input data=s3://bucket/set/ --output out --publish s3://bucket/results --name s3"
    site.cli("run", *flags.split(), "--", "cp", "-r", "data", "out")
    result = look(site, "status", "s3")["tasks"][0]["result"]
    site.cli("get", "s3", "-o", "s3")
    assert read_files(site.work / "s3") == {"0/out/a b": "from S3"}
    s3_server.client.delete_object(Bucket="bucket", Key=result.removeprefix("s3://bucket/") + "/out/a b")
    assert "no such object" in site.cli("get", "s3", "-o", "s3", "--force", code=125).stderr

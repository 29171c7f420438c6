"""One job's output as another's input. Only the node `open` has a folder to publish to."""

# ruff: noqa: F811

import json
import os
from unittest import mock

import pytest

import bidwire
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import finish, look, start
from tests.file_servers import s3_server  # noqa: F401
from tests.podman import IMAGE, podman  # noqa: F401

SHOW = "find -L . -type f | sort | while read f; do echo $f=$(cat $f); done"
PARTS = "mkdir out; echo a{{index}} > out/a; echo p{{index}} > part"
FRESH = {"inputs": "seed=data:,x"}


@pytest.fixture(scope="module")
def site(module_cluster):
    module_cluster.allowed = module_cluster.folder / "allowed"
    module_cluster.allowed.mkdir()
    flags = "--cpu 8 --engine process"
    return start(module_cluster, plain=flags, open=f"{flags} --allow-path {module_cluster.allowed}")


@pytest.fixture
def client(site):
    with mock.patch.dict(os.environ, site.env), bidwire.Client(patience_s=PATIENCE_S) as made:
        yield made


def seen(job, task=0):
    status = job.wait(PATIENCE_S)
    assert status.state == "succeeded", status.reason
    return job.stdout(task).decode().replace("./", "").split()


def error_of(job):
    return job.wait(PATIENCE_S).tasks[0].attempts[-1].error


def test_a_reader_waits_through_a_retry_and_gets_only_the_accepted_attempts_output(site):
    script = "mkdir out; echo $BIDWIRE_ATTEMPT > out/by-$BIDWIRE_ATTEMPT; [ $BIDWIRE_ATTEMPT = 2 ]"
    prep = site.submit("--name=prep", "--input=seed=data:,x", "--output=out", "--shell", script)
    flags = "--input", "data=job:prep/out", "--shell", SHOW
    assert json.loads(site.submit("--dry-run", *flags))["inputs"] == [
        {"source": "job:prep/out", "target": "data"}
    ]
    train = site.submit(*flags)
    finish(site, prep)
    shown = site.cli("status", train).stdout
    assert f"data=job:{prep}/out" in shown and f"`bidwire retry {prep}` releases it" in shown
    site.requester.restart()
    assert train in site.cli("rm", prep, code=2).stderr
    site.cli("retry", prep)
    finish(site, train)
    assert site.cli("logs", train).stdout == "./data/by-2=2\n"

    site.submit("--name=prep", "true")
    finish(site, again := site.cli("rerun", train).stdout.strip())
    assert site.cli("logs", again).stdout == "./data/by-2=2\n"
    site.cli("rm", "--force", prep)
    assert f"job {prep} is gone" in site.cli("rerun", train, code=2).stderr


@pytest.mark.parametrize("publisher", ["cluster", "folder", "s3"])
def test_a_sweep_is_read_whole_or_by_index_from_any_publisher(site, client, publisher, request):
    publish = {"cluster": "cluster", "folder": str(site.allowed), "s3": "s3://bucket/results"}[publisher]
    if publisher == "s3":
        site.env |= (s3 := request.getfixturevalue("s3_server")).env
        request.addfinalizer(site.add_node("cloud", "--allow-url", "s3://bucket").stop)
    prep, whole, gathered, each, missing = client.submit_many(
        [
            FRESH
            | {"name": "parts", "command": PARTS, "count": 2, "outputs": ["out", "part"], "publish": publish},
            {"command": SHOW, "inputs": "job:parts"},
            {"command": SHOW, "inputs": ["d=job:parts/out", "f=job:parts/part", "job:parts/1/out/a"]},
            {"command": SHOW, "inputs": "job:parts/{{index}}/part", "count": 2},
            {"command": SHOW, "inputs": "job:parts/0/out/ab"},
        ]
    )
    assert seen(whole) == ["parts/0/out/a=a0", "parts/0/part=p0", "parts/1/out/a=a1", "parts/1/part=p1"]
    assert seen(gathered) == ["a=a1", "d/0/a=a0", "d/1/a=a1", "f/0/part=p0", "f/1/part=p1"]
    assert [seen(each, 0), seen(each, 1)] == [["part=p0"], ["part=p1"]]
    assert f"cannot fetch the input 'job:{prep.id}/0/out/ab'" in error_of(missing)
    if publisher == "s3":
        s3.client.delete_object(Bucket="bucket", Key=f"results/{prep.id}/1/1/part")
        assert "task 1: s3://" in error_of(whole.rerun())


def test_a_handle_stands_for_a_jobs_outputs_and_a_link_for_what_it_leads_to(client):
    script = "mkdir -p out/9; echo w > out/9/w; head -c 900000 /dev/zero > big; ln -s 9 out/last"
    prep = client.submit(script, outputs=["out", "big"], **FRESH)
    whole = client.submit("wc -c < all/big; ls all/out", inputs={"source": prep, "target": "all"})
    assert seen(client.submit(SHOW, inputs=f"model=job:{prep.id}/out/last")) == ["model/w=w"]
    assert seen(whole) == ["900000", "9", "last"]


def test_a_container_and_a_module_get_it(site, client, podman):
    from tests.e2e.test_wasm import module

    site.env |= podman.env
    agent = site.add_node("boxes", "--engine=container", "--engine=wasm")
    built = {
        "data": module("(call $write (i32.const 1) (i32.const 1024) (i32.const 3))", "ran"),
        "target": "m",
    }
    prep = client.submit("mkdir out; cp m out/m.wasm; echo a > out/a", inputs=built, outputs="out")
    assert seen(client.submit("cat /data/a", image=IMAGE, inputs=f"/data=job:{prep.id}/out")) == ["a"]
    assert seen(client.submit(module=f"job:{prep.id}/out/m.wasm")) == ["ran"]
    agent.stop()


def test_what_cannot_work_is_refused_at_once_with_what_there_is(client):
    never = FRESH | {"command": "true", "select": "no=node"}
    client.submit_many(
        [
            never | {"name": "bare"},
            never | {"name": "saves", "checkpoint": "ckpt"},
            never | {"name": "server", "type": "service"},
            never | {"name": "nightly", "cron": "0 0 1 1 *", "outputs": "out"},
            never | {"name": "two", "count": 2, "outputs": ["out", "log-{{index}}"]},
        ]
    )
    for source, reason in {
        "job:nobody": "no job has the id or name 'nobody'",
        "job:bare": "has no outputs",
        "job:saves/ckpt": "--output 'ckpt' too",
        "job:server": "is a service",
        "job:nightly/out": "is a schedule",
        "job:two/outs": "no output 'outs': it has 'out', 'log-{{index}}'",
        "job:two/1/log-0": "it has 'out', 'log-1'",
        "job:two/{{index}}/out": "has 2 tasks, numbered from 0, so no task 2",
        "job:two/out/../x": "has a .. in it",
        "job:two{{index}}": "the same for every task",
        "job:/out": "job:JOB/PATH",
    }.items():
        with pytest.raises(bidwire.InputError) as refusal:
            client.submit("true", count=3, inputs=f"data={source}")
        assert reason in str(refusal.value)


def test_anothers_job_is_read_only_while_it_is_shared_or_by_an_admin(site, client):
    ada, bob = (bidwire.Client(site.login("client", name), patience_s=PATIENCE_S) for name in ("ada", "bob"))
    with ada, bob:
        prep = ada.submit("echo hers > out", outputs="out", **FRESH)
        reader = {"command": SHOW, "inputs": f"job:{prep.id}/out"}
        with pytest.raises(bidwire.InputError, match="bidwire share"):
            bob.submit(reader)
        assert seen(client.submit(reader)) == ["out=hers"]
        prep.share()
        assert seen(bob.submit(reader)) == ["out=hers"]
        late = bob.submit(reader, at="+1h")
        with pytest.raises(bidwire.InputError, match="share --undo"):
            prep.rm()
        prep.share(undo=True)
        late.update(at="none")
        assert "is no longer shared" in error_of(late)


def test_a_result_stays_while_a_job_needs_it_and_is_then_said_to_be_gone(cluster):
    start(cluster, 'keep_files_for = "1s"', a="")
    with mock.patch.dict(os.environ, cluster.env), bidwire.Client(patience_s=PATIENCE_S) as client:
        prep, unread = (client.submit("echo kept > out", outputs="out", **FRESH) for _ in range(2))
        reader = {"command": SHOW, "inputs": f"job:{prep.id}/out"}
        late, cancelled = (client.submit(reader, at="+1h") for _ in range(2))
        cancelled.cancel()
        for job in prep, unread:
            job.wait(PATIENCE_S)
        for job in prep, unread:
            job.get(cluster.work / job.id)
        until(lambda: unread.status().tasks[0].attempts[0].result_removed, "the other result to expire")
        late.update(at="none")
        assert seen(late) == ["out=kept"]
        until(lambda: look(cluster, "status", prep.id)["tasks"][0]["attempts"][0]["result_removed"])
        with pytest.raises(bidwire.InputError, match=r"is gone: .*keep_files_for"):
            client.submit(reader)
        cancelled.retry(at="none")
        assert "is gone: the cluster keeps fetched results" in error_of(cancelled)

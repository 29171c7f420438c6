"""A task's checkpoint follows it from attempt to attempt, and only a whole one does."""

import json
import os
import shutil
import sys
from unittest import mock

import pytest

import bidwire
from bidwire_shared.model.job import Input
from tests.cluster import PATIENCE_S, find, until
from tests.e2e.errands import Errands
from tests.e2e.long_runs import FIRST_WAITS, STEP, evict, finds, forget_caches, printed, saved, task
from tests.e2e.scene import paused
from tests.file_servers import s3_server  # noqa: F401

OFTEN = {"checkpoint_every_s": 0.2}


@pytest.fixture(scope="module")
def site(module_cluster, s3_server):  # noqa: F811
    module_cluster.env |= s3_server.env
    module_cluster.start_requester('lost_after = "4s"')
    with mock.patch.dict(os.environ, module_cluster.env):
        client = bidwire.Client(patience_s=PATIENCE_S).__enter__()
    made = Errands(module_cluster, client)
    made.shared = module_cluster.folder / "shared"
    made.shared.mkdir()
    for name in "ab":
        made.add_node(name, "--allow-path", made.shared, "--allow-url=s3://bucket/")
    made.defaults = {"checkpoint": "ckpt"}
    yield made
    client.close()


def python(code):
    return f"#!{sys.executable} -S\nimport os, signal, sys, time\n{code}"


def stored_saves(site, s3, job, publisher):
    if publisher == "local":
        return os.listdir(site.shared / job.id / "0/checkpoints")
    found = s3.client.list_objects_v2(Bucket="bucket", Prefix=f"runs/{job.id}/0/checkpoints/")["Contents"]
    return {each["Key"].split("/")[4].removesuffix(".complete") for each in found}


@pytest.mark.parametrize("publisher", ["cluster", "local", "s3"])
def test_an_evicted_task_goes_on_elsewhere_from_what_it_saved_on_the_signal(site, s3_server, publisher):  # noqa: F811
    publish = {"cluster": "cluster", "local": f"file://{site.shared}", "s3": "s3://bucket/runs"}[publisher]
    job = site.submit(
        "[ -e ckpt/latest ] && echo found $(ckpt/run; ls -t ckpt/latest/; stat -c %Y ckpt/run) && exit;"
        " mkdir ckpt/9; head -c 700000 /dev/urandom > ckpt/9/z; touch -d @9 ckpt/9/z; ln -s 9 ckpt/latest;"
        " save() { cd ckpt; echo 'echo late' > run; chmod +x run; touch -d @5 run 9/a; exit 143; };"
        " trap save TERM; sleep 600 & wait",
        publish=publish,
        **OFTEN,
    )
    saved(job)
    evict(site, job)
    assert finds(job) == ["", "late z a 5"]
    assert len({attempt.node for attempt in task(job).attempts}) == 2
    save = task(job).checkpoint
    assert (save.attempt, task(job).not_saved) == (1, None)
    if publisher != "cluster":
        assert list(stored_saves(site, s3_server, job, publisher)) == [f"1-{save.save}"]
    [folder] = job.get(site.cluster.work / job.id)
    assert sorted(os.listdir(folder / "ckpt")) == ["9", "latest", "run"]
    assert (folder / "ckpt/latest/z").stat().st_size == 700_000
    assert (folder / "ckpt/latest/z").read_bytes().strip(b"\0")


def test_a_task_with_no_handler_is_stopped_only_once_its_folder_is_whole(site):
    job = site.submit(f"{STEP}; {FIRST_WAITS}")
    site.printed(job, "ready")
    evict(site, job)
    assert finds(job) == ["", "1"]


def test_timeouts_resume_on_the_node_that_has_the_checkpoint_without_counting_against_it(site):
    count = "n=$(cat ckpt/step 2>/dev/null || echo 100); echo found $n; [ $BIDWIRE_ATTEMPT = 4 ] && exit"
    job = site.submit(
        f"{count}; while :; do n=$((n+1)); echo $n > ckpt/step; sleep 0.1; done", timeout_s=1.5, retries=9
    )
    steps = list(map(int, finds(job)))
    assert steps == sorted(set(steps)) and len(steps) == 4
    assert len({attempt.node for attempt in task(job).attempts}) == 1
    assert not any(node.suspended for node in site.client.nodes())


@pytest.mark.parametrize(
    ("ending", "is_whole"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", False),
        ("raise OSError('no space')", False),
        # With no handler, one that saves nothing, one that fails, and one that outlasts the grace.
        ("stop(signal.SIG_DFL)", False),
        ("stop(lambda *_: os._exit(0))", False),
        ("stop(lambda *_: (file.write(b'more'), 1 / 0))", False),
        ("stop(lambda *_: (file.write(b'more'), time.sleep(600)))", False),
        ("stop(lambda *_: (file.write(b' no more'), sys.exit(0)))", True),
    ],
)
def test_how_a_task_ends_amid_a_write_decides_whether_its_folder_counts(site, ending, is_whole):
    gate = site.cluster.work / os.urandom(4).hex()
    code = f"""
def stop(handler):
    signal.signal(signal.SIGTERM, handler); print("stop me", flush=True); time.sleep(600)
if os.listdir("ckpt"):
    sys.exit(print("found", open("ckpt/step").read()))
with open("ckpt/step", "w") as file: file.write("whole")
while not os.path.exists("{gate}"): time.sleep(0.02)
file = open("ckpt/step", "wb", buffering=0); file.write(b"torn"); time.sleep(0.3)
{ending}
"""
    (script := gate.with_suffix(".py")).write_text(python(code))
    # Below a script, which hides how the trainer ended.
    job = site.submit(f"{sys.executable} -S {script}; exit $?", kill_grace_s=1, **OFTEN)
    saved(job)
    gate.touch()
    if "stop" in ending:
        site.printed(job, "stop me")
        job.cancel()
    job.wait(PATIENCE_S)
    assert ("may have ended while it wrote 'ckpt'" in printed(job, 0, 1)) != is_whole
    assert (task(job).not_saved is None) == is_whole
    job.retry()
    assert finds(job)[1] == ("torn no more" if is_whole else "whole")


def test_status_and_get_show_a_running_tasks_saves_and_the_store_keeps_one(site):
    job = site.submit(
        "exec 3> ckpt/events.out.tfevents.1; head -c 2000000 /dev/urandom > ckpt/frozen; n=0; while :; do"
        " n=$((n+1)); echo $n >&3; head -c 300000 /dev/urandom > ckpt/a; cp ckpt/a ckpt/b; sleep 0.3; done",
        **OFTEN,
    )
    saved(job, after=saved(job, after=saved(job)))
    assert "s old, 2." in site.cluster.cli("status", job.id).stdout
    shown = site.cluster.json("status", job.id)["tasks"][0]["checkpoint"]
    assert shown["attempt"] == 1 and 0 <= shown["age_s"] < PATIENCE_S and shown["size_bytes"] > 2_600_000
    got = site.cluster.cli("get", job.id, "-o", "running")
    assert "the checkpoint is from attempt 1" in got.stderr
    folder = site.cluster.work / "running/0"
    assert (folder / "ckpt/a").read_bytes() == (folder / "ckpt/b").read_bytes()
    assert json.loads((folder / ".bidwire.json").read_text())["checkpoint"]["attempt"] == 1
    saved(job, after=saved(job))
    job.cancel()
    job.wait(PATIENCE_S)
    assert "never fetched" in site.cluster.cli("rm", job.id, code=2).stderr

    def held():
        return next((each for each in site.client.storage().jobs if each.id == job.id), None)

    # It may be retried, so having been fetched does not let it go.
    job.get(folder.parent)
    assert len(list(folder.parent.glob(".replaced/*/ckpt/a"))) == 1
    assert 2_300_000 < held().unfetched_bytes < 2_500_000
    job.rm()
    assert not held()


def test_status_says_why_there_is_no_save_and_an_emptied_folder_replaces_none(site):
    gate = site.cluster.work / "emptying"
    job = site.submit(
        f"exec 3> ckpt/model.pt; echo half >&3; until [ -e {gate} ]; do sleep 0.1; done; exec 3>&-;"
        f" while [ -e {gate} ]; do sleep 0.1; done; rm -r ckpt",
        **OFTEN,
    )
    until(lambda: task(job).not_saved, "a reason")
    assert "keeps 'model.pt' in 'ckpt' open for writing" in site.cluster.cli("status", job.id).stdout
    assert task(job).checkpoint is None
    gate.touch()
    save = saved(job)
    assert task(job).not_saved is None
    gate.unlink()
    assert job.wait(PATIENCE_S).state == "succeeded"
    assert task(job).checkpoint.save == save.save
    assert site.results(job) == {"0/ckpt/model.pt": "half\n"}


def test_each_task_of_a_sweep_has_its_own_which_replaces_an_input_and_counts_as_output(site):
    job = site.submit(
        "echo found $(cat c{{x}}/*); [ $BIDWIRE_ATTEMPT = 1 ] || exit 0;"
        " rm c{{x}}/seed; echo {{x}} > c{{x}}/own; trap 'exit 0' TERM; sleep 600 & wait",
        matrix={"x": ("p", "q")},
        count=2,
        checkpoint="c{{x}}",
        outputs=("c{{x}}",),
        inputs=(Input(f"file://{seed_folder(site)}", "c{{x}}"),),
        timeout_s=2,
        retries=1,
    )
    assert (finds(job, 0), finds(job, 1)) == (["seed", "p"], ["seed", "q"])
    assert job.status().state == "succeeded"
    assert site.results(job) == {"0/cp/own": "p\n", "1/cq/own": "q\n"}


def seed_folder(site):
    (folder := site.shared / "seed").mkdir()
    (folder / "seed").write_text("seed\n")
    return folder


def test_a_task_that_ends_with_no_save_is_told_so_and_not_of_its_missing_outputs(site):
    job = site.submit("exec 3> ckpt/model; sleep 600", outputs=("out",), timeout_s=0.5)
    assert site.end(job).error.startswith("timed out") and "output" not in site.end(job).error
    assert "a next attempt starts afresh" in task(job).not_saved


def test_a_service_goes_on_from_its_last_run(site):
    job = site.submit(STEP, type="service")
    until(lambda: (found := task(job)).checkpoint and found.checkpoint.attempt >= 2, "two runs")
    job.cancel()
    assert finds(job)[:2] == ["", "1"]


def test_in_the_callers_folder_what_a_crash_left_is_moved_aside(site):
    (here := site.cluster.work / "here/ckpt").mkdir(parents=True)
    (here / "step").write_text("older")
    script = "echo found $(cat ckpt/step); echo torn > ckpt/step; [ $BIDWIRE_ATTEMPT != 1 ] || kill -9 $$"
    said = site.cluster.cli("submit", "--checkpoint=ckpt", "--retries=1", "--shell", script, cwd=here.parent)
    assert "the task starts with the files that 'ckpt' has now" in said.stderr
    job = site.client.job(said.stdout.strip())
    assert finds(job) == ["older", "older"]
    assert (here.with_name(f"ckpt.replaced-{job.id}-0-2") / "step").read_text() == "torn\n"


def test_a_new_agent_goes_on_saving(site):
    gate = site.cluster.work / "restarted"
    job = site.submit(
        f"{STEP}; until [ -e {gate} ]; do sleep 0.1; done; echo later > ckpt/step; {FIRST_WAITS}", **OFTEN
    )
    first = saved(job)
    site.cluster.nodes[task(job).attempts[0].node].restart()
    gate.touch()
    saved(job, after=first)
    assert site.results(job) == {"0/ckpt/step": "later\n"}
    job.cancel()
    job.wait(PATIENCE_S)


@pytest.mark.parametrize("publisher", ["cluster", "local"])
def test_a_node_that_was_cut_off_cannot_save_over_a_later_attempt(site, s3_server, publisher):  # noqa: F811
    job = site.submit(
        f"{STEP}; trap 'echo stale $BIDWIRE_ATTEMPT > ckpt/step; exit 0' TERM; sleep 600 & wait",
        publish="cluster" if publisher == "cluster" else f"file://{site.shared}",
        **OFTEN,
    )
    saved(job)
    node = task(job).attempts[0].node
    with paused(site.cluster.nodes[node]):
        current = saved(job, attempt=2)
    until(lambda: not list(site.state(node).glob("checkpoints-1/*")), "the old attempt's last save")
    assert task(job).checkpoint.save == current.save
    assert site.results(job) == {"0/ckpt/step": "2\n"}
    if publisher == "local":
        assert stored_saves(site, s3_server, job, publisher) == [f"2-{current.save}"]
    job.cancel()
    job.wait(PATIENCE_S)


def test_a_save_that_has_lost_a_file_fails_the_task_and_does_not_start_it_afresh(site):
    job = site.submit(f"{STEP}; sleep 600", publish=f"file://{site.shared}", **OFTEN)
    saved(job)
    job.cancel()
    job.wait(PATIENCE_S)
    find(site.shared / job.id, "step")[0].unlink()
    forget_caches(site)
    job.retry()
    assert job.wait(PATIENCE_S).state == "failed"
    later = task(job).attempts[1:]
    assert {(a.started_at, a.error) for a in later} == {
        (None, "cannot restore the checkpoint: the save is incomplete: it lacks 'step'")
    }


def test_a_last_save_that_cannot_be_sent_stays_on_the_node(site):
    (in_the_way := site.shared / "a-file").touch()
    job = site.submit(STEP, publish=f"file://{in_the_way}")
    attempt = site.end(job)
    kept = site.state(attempt.node) / f"unpublished/{job.id}-0-1-checkpoint/task"
    assert (attempt.state, task(job).checkpoint) == ("succeeded", None)
    assert task(job).not_saved.startswith("cannot save the checkpoint: ")
    assert f"it stays on the node, in {kept}" in printed(job, 0, 1)
    assert (kept / "step").read_text() == "1\n"


def refuge(site, job, node):
    """The job's kept folder, once the node has tidied up."""
    site.wait_until_tidy(node)
    return site.state(node) / f"unpublished/{job.id}-0-1-checkpoint/task"


def test_a_last_save_that_can_be_neither_copied_nor_sent_stays_on_the_node(site):
    (in_the_way := site.shared / "a-file").touch()
    too_large = f"truncate -s {shutil.disk_usage(site.shared).total} ckpt/9/sparse"
    job = site.submit(f"mkdir ckpt/9; echo last > ckpt/9/model; {too_large}", publish=f"file://{in_the_way}")
    kept = refuge(site, job, site.end(job).node)
    assert [path.read_text() for path in find(kept, "model")] == ["last\n"]
    assert f"it stays on the node, in {kept}" in task(job).not_saved


@pytest.mark.parametrize("outputs", ["published", "published late"])
def test_a_folder_that_has_the_only_last_save_outlasts_a_restart_of_the_agent(site, outputs):
    publish = site.shared / os.urandom(4).hex()
    if outputs == "published late":
        publish.touch()
    script = "echo last > out; mv ckpt real; cp out real; ln -s real ckpt"
    job = site.submit(script, outputs=("out",), publish=f"file://{publish}")
    kept = refuge(site, job, node := site.end(job).node)
    site.cluster.nodes[node].kill()
    if outputs == "published late":
        publish.unlink()
    site.cluster.nodes[node].start()
    until(lambda: not find(kept.parents[1], f"{job.id}*/private/identity-1"), "the outputs to be dealt with")
    assert (kept / "real/out").read_text() == "last\n"
    assert site.results(job) == {"0/out": "last\n"}


def test_a_finished_ranks_folder_stays_if_another_node_is_lost_before_the_last_save(site):
    gate = site.cluster.work / "ranks"
    script = f"echo ready; until [ -e {gate} ]; do sleep 0.1; done; echo last > ckpt/model"
    job = site.client.job(
        site.cluster.submit("--nodes=2", "--only-rank-0", "--checkpoint=ckpt", "--shell", script)
    )
    until(lambda: "ready" in printed(job, 0, 1), "the start")
    first, other = (member.node for member in task(job).attempts[0].members)
    with paused(site.cluster.nodes[other]):
        gate.touch()
        assert job.wait(PATIENCE_S).state == "succeeded"
        until(lambda: not list(site.state(first).glob("checkpoints-1/*")), "the last save to be given up")
    kept = refuge(site, job, first)
    assert (kept / "ckpt/model").read_text() == "last\n"
    assert f"it stays on the node, in {kept}" in task(job).not_saved

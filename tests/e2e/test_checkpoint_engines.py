"""Checkpoints of containers, modules and invited clients' tasks, and on a disk with no room for a copy."""

import os
import sys

import pytest

from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.e2e.lab import IS_ROOT, Lab
from tests.e2e.long_runs import STEP, finds, saved, task
from tests.podman import IMAGE, podman  # noqa: F401
from tests.small_disk import free_bytes, mounted_tmpfs

AS_NOBODY = ["--run-as=nobody"] if IS_ROOT else []


def test_a_container_resumes_from_what_it_saved_on_the_signal(podman, errands):  # noqa: F811
    errands.cluster.env |= podman.env
    agent = errands.add_node("boxes", *AS_NOBODY, engines=["container"])
    job = errands.submit(
        "cd /data; echo found $(cat ckpt/step); [ $BIDWIRE_ATTEMPT = 1 ] || exit 0; echo early > ckpt/step;"
        " trap 'echo late > ckpt/step; exit 143' TERM; sleep 600 & wait",
        engine="container",
        image=IMAGE,
        checkpoint="/data/ckpt",
        checkpoint_every_s=0.2,
    )
    saved(job)
    job.cancel()
    job.wait(PATIENCE_S)
    job.retry()
    assert finds(job) == ["", "late"]
    assert errands.results(job) == {"0/data/ckpt/step": "late\n"}
    errands.wait_until_tidy("boxes")
    agent.stop()


def test_a_module_has_its_checkpoint_saved(errands):  # noqa: F811
    from tests.e2e.test_wasm import module

    agent = errands.add_node("modules", *AS_NOBODY, engines=["wasm"])
    body = """(drop (call $open (i32.const 1024) (i32.const 3) (i32.const 1) (i64.const 64)))
        (call $write (i32.load (i32.const 16)) (i32.const 1027) (i32.const 4))"""
    job = errands.submit(
        engine="wasm", module="m.wasm", inputs=(inline("m.wasm", module(body, "c/fstep")),), checkpoint="c"
    )
    assert errands.end(job).state == "succeeded"
    assert errands.results(job) == {"0/c/f": "step"}
    agent.stop()


def test_with_no_room_for_a_copy_it_is_sent_from_the_tasks_folder(errands):  # noqa: F811
    with mounted_tmpfs(errands.state("tight")):
        agent = errands.add_node("tight", engines=["process"])
        job = errands.submit(
            "head -c 36000000 /dev/zero > ckpt/model; sleep 600", checkpoint="ckpt", checkpoint_every_s=0.2
        )
        assert saved(job).size_bytes == 36_000_000
        job.cancel()
        job.wait(PATIENCE_S)
        assert task(job).not_saved is None
        [folder] = job.get(errands.cluster.work / "tight")
        assert (folder / "ckpt/model").read_bytes() == bytes(36_000_000)
        agent.stop()


@pytest.mark.slow
@pytest.mark.skipif(not IS_ROOT, reason="only root can run a task as another user")
def test_with_no_room_for_a_copy_a_task_with_fewer_rights_keeps_its_finished_work(errands):  # noqa: F811
    cluster, ada = (
        errands.cluster,
        {"env": {"BIDWIRE_TOKEN": errands.cluster.token("client", "ada").encode()}},
    )
    flags = "--checkpoint=ckpt", "--input=seed=data:,x", "--shell", "head -c 55000000 /dev/zero > ckpt/model"
    with mounted_tmpfs(state := errands.state("small")):
        agent = errands.add_node("small", *AS_NOBODY, engines=["process"])
        cluster.cli("run", "--name=confined", *flags, **ada)
        cluster.cli("get", "confined", "-o", "confined", **ada)
        assert (cluster.work / "confined/0/ckpt/model").read_bytes() == bytes(55_000_000)
        until(lambda: free_bytes(state) > 50_000_000, "its folder to go")

        assert "it stays on the node" in cluster.cli("run", *flags).stderr
        [kept] = until(lambda: list(state.glob("unpublished/*/task")), "the folder to be kept")
        assert (kept / "ckpt/model").read_bytes() == bytes(55_000_000)
        agent.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="confinement takes Linux")
def test_an_invited_clients_checkpoint_has_nothing_that_its_task_could_not_read():
    lab = Lab("root" if IS_ROOT else "user")
    try:
        lab.start()
        key = lab.user_home / ".ssh/id_decoy"
        links = f"ln -s {key} ckpt/key; ln -s step ckpt/last"
        script = f"{STEP}; [ $BIDWIRE_ATTEMPT = 1 ] || exit 0; {links}; sleep 600"
        folder, publish = lab.project, f"file://{lab.project}/runs"
        flags = "--checkpoint=ckpt", "--checkpoint-every=0.2s", "--publish", publish
        job = lab.as_client("ada", "submit", *flags, "--shell", script, cwd=folder).stdout.strip()
        until(lambda: lab.json("status", job)["tasks"][0]["checkpoint"], "a save", 4 * PATIENCE_S)
        for command, code in ("cancel", 0), ("wait", None), ("retry", 0), ("wait", 0):
            lab.as_client("ada", command, job, code=code)
        assert lab.as_client("ada", "logs", job, "--attempt=2").stdout.split() == ["found", "1"]
        lab.as_client("ada", "get", job, "-o", lab.outside / job)
        got = lab.outside / job / "0/ckpt"
        assert sorted(os.listdir(got)) == ["last", "step"]
        assert (got / "last").read_text() == "2\n"
    finally:
        lab.close()

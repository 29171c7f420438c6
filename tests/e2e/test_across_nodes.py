"""Tasks across nodes on one machine: what each rank is told, and its logs, outputs and checkpoint."""

import json
import os
import re
import signal
import socket
from pathlib import Path
from unittest import mock

import pytest

import bidwire
from tests.cluster import PATIENCE_S, until
from tests.e2e.long_runs import saved, task
from tests.e2e.scene import start

RANK = "$BIDWIRE_NODE_RANK"
# Each rank says what it finds. Rank 0 writes `model`, and each its own shard and its own `rng`.
STEP = f"""echo found $(cd ckpt; grep -rs . | sort); n=$BIDWIRE_ATTEMPT
save() {{ [ {RANK} = 0 ] && echo $1 > ckpt/model; echo $1 > ckpt/shard{RANK}; echo $1@{RANK} > ckpt/rng; }}
"""


@pytest.fixture(scope="module")
def cluster(module_cluster):
    shared = f"--cpu 4 --gpus 2xT4:16GiB --allow-path {module_cluster.work}"
    return start(module_cluster, a=shared, b=shared)


@pytest.fixture
def client(cluster):
    with mock.patch.dict(os.environ, cluster.env), bidwire.Client(patience_s=PATIENCE_S) as made:
        yield made


def submit(cluster, client, script, *flags):
    return client.job(cluster.submit("--nodes=2", *flags, "--shell", script))


def printed(job, rank, attempt=None):
    return b"".join(piece.data for piece in job.logs(rank=rank, attempt=attempt)).decode()


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".bidwire.json")
    return {str(path.relative_to(folder)): path.read_text().strip() for path in found}


def test_each_rank_is_told_of_the_others_and_its_output_is_told_apart(cluster, client):
    script = 'env; cat "$BIDWIRE_HOSTFILE"; seq 5000; echo last $BIDWIRE_NODE'
    job = submit(cluster, client, script, "--gpu=2", "--cpu=4", "--env=GLOO_SOCKET_IFNAME=mine")
    members = job.wait(PATIENCE_S).tasks[0].attempts[0].members
    envs = [dict(re.findall(r"^(\w+)=(.*)", printed(job, rank), re.M)) for rank in range(2)]
    port = envs[0]["MASTER_PORT"]
    for rank, env in enumerate(envs):
        assert {env[name] for name in ("BIDWIRE_NODE_RANK", "NODE_RANK", "PET_NODE_RANK")} == {str(rank)}
        assert {env[name] for name in ("BIDWIRE_NODE_COUNT", "PET_NNODES", "PET_NPROC_PER_NODE")} == {"2"}
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("127.0.0.1", port)
        assert (env["PET_MASTER_ADDR"], env["PET_MASTER_PORT"]) == ("127.0.0.1", port)
        assert env["JAX_COORDINATOR_ADDRESS"] == f"127.0.0.1:{port}"
        assert (env["NCCL_SOCKET_IFNAME"], env["GLOO_SOCKET_IFNAME"]) == ("lo", "mine")
        assert env["OMP_NUM_THREADS"] == "2"
        assert not {"LOCAL_RANK", "RANK"} & env.keys()
        assert printed(job, rank).count("127.0.0.1 slots=2\n") == 2
    # Not even a closed connection of the check still has the port.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", int(port)))
    labelled = cluster.cli("logs", job.id, "--tag-lines", "--tail=1").stdout
    assert labelled == "".join(f"[rank {each.rank}] last {each.node}\n" for each in members)
    line = json.loads(cluster.cli("logs", job.id, "--json", "--rank=1", "--tail=1").stdout)
    assert (line["rank"], line["text"]) == (1, f"last {members[1].node}\n")
    assert job.stdout().decode() == printed(job, 0)
    with pytest.raises(bidwire.InputError, match=r"no rank 2: .* 2 nodes"):
        list(job.logs(rank=2))


@pytest.mark.parametrize("publish", ["cluster", pytest.param("folder", marks=pytest.mark.slow)])
def test_the_ranks_outputs_come_as_one_folder_and_none_is_lost(cluster, client, publish):
    script = f"""mkdir out; echo {RANK} > out/shard{RANK}; echo {RANK} > out/log; echo same > out/config
        [ {RANK} = 1 ] || echo weights > model"""
    flags = [f"--publish={cluster.work}/published"] * (publish == "folder")
    job = submit(cluster, client, script, "--output=out", "--output=model", *flags)
    inputs = f"--input=all=job:{job.id}", f"--input=one=job:{job.id}/out/shard1"
    reader = client.job(cluster.submit(*inputs, "--shell", "grep -rs . all one | sort"))
    assert job.wait(PATIENCE_S).state == "succeeded"
    expected = {
        "model": "weights",
        "out/config": "same",
        "out/log": "0",
        "out/shard0": "0",
        "out/shard1": "1",
    }
    expected["rank-1/out/log"] = "1"
    assert files(job.get(cluster.work / job.id)[0]) == expected
    assert all(member.fetched for member in task(job).attempts[0].members)
    assert reader.wait(PATIENCE_S).state == "succeeded", task(reader)
    assert reader.stdout().decode().split() == [*(f"all/{n}:{text}" for n, text in expected.items()), "one:1"]


@pytest.mark.parametrize("publish", ["cluster", pytest.param("folder", marks=pytest.mark.slow)])
def test_every_rank_resumes_from_all_ranks_files_and_never_from_a_step_that_one_lacks(
    cluster, client, publish
):
    gate = cluster.work / f"gate-{publish}"
    script = f"""{STEP}
        case $n in
          1) save 1; until [ -e {gate} ]; do sleep 0.1; done
             if [ {RANK} = 0 ]; then save torn; exec sleep 600; else sleep 2; exit 1; fi ;;
          2) trap 'save 2; exit 0' TERM; echo ready; sleep 600 & wait ;;
          3) [ {RANK} = 1 ] || echo 3 > ckpt/model ;;
        esac"""
    flags = "--checkpoint=ckpt", "--checkpoint-every=0.1s", "--retries=1", "--output=ckpt"
    job = submit(
        cluster, client, script, *flags, *[f"--publish={cluster.work}/saves"] * (publish == "folder")
    )
    saved(job)
    gate.touch()
    until(lambda: all("ready" in printed(job, rank, 2) for rank in range(2)), "the second attempt")
    job.cancel()
    job.wait(PATIENCE_S)
    job.retry()
    assert job.wait(PATIENCE_S).state == "succeeded"
    for rank in range(2):
        assert re.findall(r"found ?(.*)", printed(job, rank)) == [
            "",
            *(f"model:{step} rng:{step}@{rank} shard0:{step} shard1:{step}" for step in (1, 2)),
        ]
    assert "may be of different steps, and are left out" in printed(job, 0, 1)
    last = {"ckpt/model": "3", "ckpt/rng": "2@0", "ckpt/shard0": "2", "ckpt/shard1": "2"}
    got = files(job.get(cluster.work / job.id)[0])
    assert got == last | {"ckpt/rank-1/rng": "2@1", "rank-1/ckpt/rng": "2@1"}
    if publish == "folder":
        save = task(job).checkpoint.save
        kept = sorted(path.name for path in (cluster.work / f"saves/{job.id}/0/checkpoints").iterdir())
        assert kept == [f"3-{save}", f"3-{save}-rank-1"]


@pytest.mark.parametrize("away", ["briefly", pytest.param("for long", marks=pytest.mark.slow)])
def test_the_last_save_outlasts_a_restart_of_the_agent_whose_rank_has_ended_first(cluster, client, away):
    gate = cluster.work / f"finish-{len(away)}"
    script = f"echo ready; until [ -e {gate} ]; do sleep 0.1; done; echo last > ckpt/model"
    job = submit(cluster, client, script, "--only-rank-0", "--checkpoint=ckpt")
    until(lambda: "ready" in printed(job, 0), "the start")
    first, other = (cluster.nodes[member.node] for member in task(job).attempts[0].members)
    # No save is made until this one has offered its part.
    other.process.send_signal(signal.SIGSTOP)
    try:
        gate.touch()
        until(lambda: task(job).attempts[0].members[0].state == "succeeded", "rank 0's end")
        first.stop()
    finally:
        other.process.send_signal(signal.SIGCONT)
    if away == "for long":
        job.wait(PATIENCE_S)
    first.start()
    assert job.wait(PATIENCE_S).state == "succeeded"
    if away == "briefly":
        assert files(job.get(cluster.work / job.id)[0]) == {"ckpt/model": "last"}
    else:
        kept = until(lambda: re.search(r"stays on the node, in (.*)\)", task(job).not_saved or ""))[1]
        until(lambda: files(Path(kept, "ckpt")) == {"model": "last"}, "the folder to be kept")
    until(lambda: not list(cluster.folder.glob("state-*/checkpoints-1/*")), "the nodes to tidy up")


def test_ranks_cannot_keep_their_files_in_one_folder(cluster):
    (cluster.work / "train.py").touch()
    refused = cluster.cli("submit", "--nodes=2", "--output=out", "--", "python", "train.py", code=2).stderr
    assert "--output needs a folder of its own on each node: bring your files with --upload ." in refused


def test_the_other_ranks_run_what_rank_0_asks(cluster, client):
    script = """mkdir sub; "$BIDWIRE_RSH" 1 'mkdir sub; echo $BIDWIRE_NODE_RANK $CUDA_VISIBLE_DEVICES; exit 7'
        echo code $?; (cd sub; bidwire-rsh 1 touch here); bidwire-rsh elsewhere true; echo code $?"""
    job = submit(cluster, client, script, "--only-rank-0", "--gpu=1", "--output=sub")
    assert job.wait(PATIENCE_S).state == "succeeded", task(job)
    assert re.fullmatch(r"1 \S+\ncode 7\ncode 255\n", job.stdout().decode())
    assert "'elsewhere' is none of this task's nodes" in printed(job, 0)
    assert files(job.get(cluster.work / job.id)[0]) == {"sub/here": ""}

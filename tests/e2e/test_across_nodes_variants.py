"""Tasks across nodes in containers, sandboxes and environments, and their checkpoints under faults."""

import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import bidwire
from tests.cluster import PATIENCE_S, until
from tests.e2e.lab import Lab
from tests.e2e.long_runs import saved, task
from tests.e2e.scene import start
from tests.file_servers import s3_server  # noqa: F401
from tests.package_index import PackageIndex, wheel, write_files
from tests.places import ROOT
from tests.podman import IMAGE, busybox_tree, podman, python_files  # noqa: F401

pytestmark = pytest.mark.slow

# Ranks in step, each of which writes its shard late by up to a fifth of a step, and one in two files.
SHARDS = """#!/usr/bin/env python3
import os, pathlib, random, signal, socket, time
rank = int(os.environ["BIDWIRE_NODE_RANK"])
first = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
found = {path.name: int(path.read_text()) for path in pathlib.Path("ckpt").iterdir()}
print("found", *(f"{name}={step}" for name, step in sorted(found.items())))
step, stop = max(found.values(), default=0), []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
link = None if rank else socket.create_server(first).accept()[0]
while not link:
    try:
        link = socket.create_connection(first)
    except OSError:
        time.sleep(0.02)
while True:
    time.sleep(0.4)
    own = b"s" if stop else b"g"
    link.sendall(own)
    other, step = link.recv(1) or exit(1), step + 1
    time.sleep(random.uniform(0, 0.1))
    for name in [f"shard{rank}"] + ["index"] * (not rank):
        pathlib.Path("ckpt", name).write_text(str(step))
    print("pid", os.getpid(), "step", step)
    if b"s" in (own, other):
        print("stopped", step)
        break
    link.sendall(b"w")
    link.recv(1) or exit(1)
"""


@contextlib.contextmanager
def client_of(cluster):
    with mock.patch.dict(os.environ, cluster.env), bidwire.Client(patience_s=PATIENCE_S) as client:
        yield client


def printed(job, rank, attempt):
    return b"".join(piece.data for piece in job.logs(rank=rank, attempt=attempt)).decode()


@pytest.mark.parametrize("seed", range(max(int(os.environ.get("CHECKPOINT_KILLS", "0")) // 25, 1)))
def test_no_fault_tears_a_checkpoint_between_ranks(cluster, seed):
    """`make test-kills` has more seeds. One job takes few faults, since its pause grows with each."""
    start(cluster, **dict.fromkeys("abc", "--cpu 1"))
    rng = random.Random(seed)
    flags = "--nodes=2", "--checkpoint=ckpt", "--checkpoint-every=0.1s", "--retries=1000"
    with client_of(cluster) as client:
        job, resumed = client.job(cluster.submit(*flags, "--shell", SHARDS)), []
        for fault in range(5):
            number = fault + 1
            save = saved(job, number)
            members = task(job).attempts[-1].members
            if fault in (1, 3):
                (cluster.requester if fault == 1 else cluster.nodes[rng.choice(members).node]).restart()
                saved(job, number, after=task(job).checkpoint or save)
            victim, evicts = rng.choice(members), rng.random() < 0.3
            if evicts:
                client.drain(victim.node, evict=True)
            else:
                pid = re.search(r"pid (\d+) ", printed(job, victim.rank, number))[1]
                subprocess.run(f"sleep {rng.uniform(0, 0.6)}; kill -9 {pid}", shell=True, check=True)
            logs = until(
                lambda n=number: (
                    all(both := [re.search("found.*(?=\\n)", printed(job, rank, n + 1)) for rank in (0, 1)])
                    and both
                )
            )
            client.resume(victim.node)
            step = re.search(r"\d+", logs[0][0])[0]
            assert [line[0] for line in logs] == [f"found index={step} shard0={step} shard1={step}"] * 2
            if evicts:
                assert f"stopped {step}\n" in printed(job, 0, number)
            resumed.append(int(step))
    assert resumed == sorted(set(resumed))


def test_s3_keeps_each_ranks_part_and_a_link_may_lead_into_anothers(cluster, s3_server):  # noqa: F811
    cluster.env |= s3_server.env
    start(cluster, **dict.fromkeys("ab", "--allow-url=s3://bucket/"))
    script = """n=$BIDWIRE_ATTEMPT; echo found $(cat ckpt/latest/*); trap 'exit 0' TERM
        mkdir ckpt/$n; echo $n@$BIDWIRE_NODE_RANK | tee ckpt/$n/$BIDWIRE_NODE_RANK > out
        [ $BIDWIRE_NODE_RANK = 1 ] || ln -sfn $n ckpt/latest; [ $n = 2 ] || { sleep 600 & wait; }"""
    flags = (
        "--nodes=2",
        "--checkpoint=ckpt",
        "--checkpoint-every=1s",
        "--output=out",
        "--publish=s3://bucket/runs",
    )
    with client_of(cluster) as client:
        job = client.job(cluster.submit(*flags, "--shell", script))
        saved(job)
        job.cancel()
        job.wait(PATIENCE_S)
        job.retry()
        assert job.wait(PATIENCE_S).state == "succeeded"
        assert [printed(job, rank, 2) for rank in (0, 1)] == ["found 1@0 1@1\n"] * 2
        [folder], save = job.get(cluster.work), task(job).checkpoint.save
    names = "ckpt/latest/0", "ckpt/latest/1", "out", "rank-1/out"
    assert [(folder / name).read_text() for name in names] == ["2@0\n", "2@1\n"] * 2

    def stored():
        found = s3_server.client.list_objects_v2(Bucket="bucket", Prefix=f"runs/{job.id}/0/checkpoints/")
        return {each["Key"].split("/")[4].removesuffix(".complete") for each in found["Contents"]}

    until(lambda: stored() == {f"2-{save}", f"2-{save}-rank-1"}, "the older saves to go")


def test_containers_reach_each_other_over_the_hosts_network(cluster, podman):  # noqa: F811
    cluster.env |= podman.env
    start(cluster, a="--engine container", b="--engine container")
    # A plain `nc -l` hangs up at the end of its stdin, which may be before the other has spoken.
    script = """if [ $BIDWIRE_NODE_RANK = 0 ]; then
            nc -l -p $MASTER_PORT -e sh -c 'cat > ckpt/heard'; cat ckpt/heard $BIDWIRE_HOSTFILE
        else until echo hello | nc $MASTER_ADDR $MASTER_PORT; do sleep 0.1; done; echo 1 > ckpt/own; fi"""
    flags = "--nodes=2", f"--image={IMAGE}", "--checkpoint=ckpt", "--name=both"
    assert cluster.cli("run", *flags, "--shell", script).stdout == "hello\n" + "127.0.0.1 slots=1\n" * 2
    cluster.cli("get", "both")
    assert {p.name: p.read_text() for p in (cluster.work / "results/0/ckpt").iterdir()} == {
        "heard": "hello\n",
        "own": "1\n",
    }
    refused = cluster.cli("run", *flags[:2], "--only-rank-0", "--", "sleep", "60", code=127).stderr
    assert "--only-rank-0 needs python3" in refused


@pytest.mark.skipif(not os.path.exists("/usr/bin/python3"), reason="the image is made of the system's Python")
def test_a_command_that_rank_0_sends_runs_in_the_other_ranks_container(cluster, podman):  # noqa: F811
    tree = busybox_tree(files=python_files())
    podman("import", "--change=ENV PATH=/bin:/usr/bin", "-", "localhost/python", stdin=tree)
    cluster.env |= podman.env
    start(cluster, a="--engine container", b="--engine container")
    script = """echo piped | "$BIDWIRE_RSH" --stdin 1 'cat; echo $BIDWIRE_NODE_RANK; readlink /bin/sh; exit 7'
        echo code $?"""
    done = cluster.cli("run", "--nodes=2", "--only-rank-0", "--image=localhost/python", "--shell", script)
    assert done.stdout == "piped\n1\nbusybox\ncode 7\n"


def test_each_task_of_a_sweep_has_its_own_members_in_their_environment(cluster):
    with contextlib.closing(PackageIndex()) as index:
        index.add(wheel("alpha"))
        config = write_files(cluster.folder / "config", {"uv/uv.toml": 'python-downloads = "never"\n'})
        cluster.env |= {"UV_DEFAULT_INDEX": index.url_with_login, "XDG_CONFIG_HOME": str(config)}
        start(cluster, a="--cpu 2", b="--cpu 2")
        write_files(cluster.work, {"requirements.txt": "alpha\n"})
        there = 'python -c "import alpha" && echo {{lr}} $BIDWIRE_TASK_INDEX $BIDWIRE_NODE_RANK'
        script = f"bidwire-rsh 1 '{there}'"
        flags = "--nodes=2", "--only-rank-0", "--matrix=lr=x,y", "--requirements=requirements.txt"
        assert sorted(cluster.cli("run", *flags, "--shell", script).stdout.splitlines()) == ["x 0 1", "y 1 1"]


@pytest.mark.skipif(not shutil.which("mpicc"), reason="needs Open MPI")
@pytest.mark.parametrize("owner", ["user", "root"])
def test_a_colleagues_ranks_are_confined_and_run_mpi(owner):
    with contextlib.closing(Lab(owner)) as lab:
        lab.start()
        lab.popen("node", "--name=second", "--cpu=2", "--gpus=none", stderr=subprocess.DEVNULL)
        until(lambda: len(lab.json("nodes")) == 2, "the second node")
        subprocess.run(["mpicc", "-o", lab.work / "ring", ROOT / "examples/across-nodes/ring.c"], check=True)
        script = f"mpirun ./ring; bidwire-rsh 1 'cat {lab.outside}/file; echo 1 > ckpt/own; id -u'"
        flags = "--nodes=2", "--cpu=2", "--upload=.", "--only-rank-0", "--checkpoint=ckpt", "--name=ring"
        ran = lab.as_client("ada", "run", *flags, "--shell", script)
        assert sorted(re.findall(r"of 4 runs on (\w+)", ran.stdout)) == [
            "head",
            "head",
            "second",
            "second",
        ], ran.stderr
        assert ran.stdout.splitlines()[-1] != "0"
        assert "No such file" in ran.stderr
        lab.as_client("ada", "get", "ring")
        assert (lab.work / "results/0/ckpt/own").read_text() == "1\n"


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("slow_rank", ["0", "1"])
def test_a_stop_reaches_the_programs_below_mpirun_on_every_node(cluster, slow_rank):
    start(cluster, a="--cpu 1", b="--cpu 1")
    program = """import os, signal, sys, time
def save(*_):
    time.sleep(1)
    open("ckpt/shard" + os.environ["BIDWIRE_NODE_RANK"], "w").close()
    time.sleep(5 if os.environ["BIDWIRE_NODE_RANK"] == sys.argv[1] else 1)
    os._exit(0)
signal.signal(signal.SIGTERM, save)
os.write(1, b"ready\\n")
time.sleep(600)"""
    command = "mpirun", "--allow-run-as-root", sys.executable, "-c", program, slow_rank
    with client_of(cluster) as client:
        job = client.job(cluster.submit("--nodes=2", "--checkpoint=ckpt", "--", *command))
        until(lambda: printed(job, 0, 1).count("ready") == 2, "both programs")
        job.cancel()
        job.wait(PATIENCE_S)
        assert sorted(os.listdir(Path(job.get(cluster.work)[0], "ckpt"))) == ["shard0", "shard1"]

"""`--disk` on each engine, and a one-machine cluster whose disk a task fills."""

import contextlib
import os

import pytest

from bidwire_shared.model.job import Input
from bidwire_shared.model.resources import Resources
from tests.cluster import Cluster, until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.podman import IMAGE, podman  # noqa: F401
from tests.small_disk import fill, free_bytes, mounted_tmpfs

MIB = 2**20
LIMIT = Resources(disk_bytes=4 * MIB)
PAST_THE_LIMIT = "its limit is 4MiB; raise it with --disk"


def test_inputs_do_not_count_and_a_stopped_tasks_outputs_are_published(errands):  # noqa: F811
    data = errands.cluster.work / "data"
    data.write_bytes(bytes(9 * MIB))
    errands.add_node("p", f"--allow-path={data.parent}")
    fields = {"resources": LIMIT, "select": "name=p", "inputs": (Input(data.as_uri(), "data"),)}
    within = errands.submit("chmod 600 data; mv data moved; head -c 3M moved > part", **fields)
    past = errands.submit("echo best > model; cp data copy; sleep 60", outputs=("model",), **fields)
    assert (errands.end(within).exit_code, errands.end(within).error) == (0, None)
    assert PAST_THE_LIMIT in errands.end(past).error
    assert errands.results(past)["0/model"] == "best\n"


def test_a_containers_layer_and_mounts_count_and_it_dies_before_a_daemon(podman, errands):  # noqa: F811
    errands.cluster.env |= podman.env
    errands.add_node("c", engines=["container"])
    fields = {"engine": "container", "image": IMAGE, "resources": LIMIT, "inputs": (inline("a"),)}
    within = errands.submit("head -c 1048576 /dev/zero > /big; cat /proc/self/oom_score_adj", **fields)
    assert (errands.end(within).error, within.stdout()) == (None, b"1000\n")
    for path in "/big", "big":
        job = errands.submit(f"head -c 9000000 /dev/zero > {path}; sleep 60", **fields)
        assert PAST_THE_LIMIT in errands.end(job).error
    assert podman.containers() == []


def test_a_module_that_writes_past_its_limit_is_stopped(errands):  # noqa: F811
    pytest.importorskip("wasmtime")
    from tests.e2e.test_wasm import module

    errands.add_node("w", engines=["wasm"])
    write = "(call $write (i32.load (i32.const 16)) (i32.const 0) (i32.const 6000000))"
    create = "(drop (call $open (i32.const 1024) (i32.const 1) (i32.const 1) (i64.const 64)))"
    body = f"{create} {write} (loop (br 0))"
    job = errands.submit(
        engine="wasm", resources=LIMIT, module="m", inputs=(inline("m", module(body, "a", pages=100)),)
    )
    assert PAST_THE_LIMIT in errands.end(job).error


@pytest.fixture
def one_machine(tmp_path):
    with mounted_tmpfs(tmp_path / "disk") as disk, contextlib.closing(Cluster(disk)) as cluster:
        cluster.cli("up", "--detach", "--port=0")
        yield cluster


def test_a_one_machine_cluster_survives_tasks_that_fill_its_disk(one_machine):
    cli, disk = one_machine.cli, one_machine.folder
    (one_machine.work / "script").write_text("exec cat /dev/zero > big")
    for flags in ["--disk=10MiB"], []:
        ran = cli("run", "--upload=.", *flags, "--", "sh", "script", code=137)
        assert "out of disk" in ran.stderr
        until(lambda: free_bytes(disk) > 32 * MIB, "the task's folder to go")
    # What it leaves in its caller's folder is not Bidwire's to remove.
    assert "out of disk" in cli("run", "--", "sh", "script", code=137).stderr
    cli("down")
    cli("up", "--detach", "--port=0")
    (one_machine.work / "big").unlink()
    assert cli("run", "--", "echo", "again").stdout == "again\n"


def test_the_input_cache_gives_way_and_the_cluster_restarts_on_a_full_disk(one_machine, tmp_path):
    cli, disk = one_machine.cli, one_machine.folder
    (tmp_path / "project").mkdir()
    (tmp_path / "project/data").write_bytes(os.urandom(9 * MIB))
    cli("run", "--upload=.", "--", "true", cwd=tmp_path / "project")
    assert list(disk.glob("home/nodes/*/cache-1/*"))
    fill(disk / "other")
    until(lambda: not list(disk.glob("home/nodes/*/cache-1/*")), "the cache to be emptied")
    fill(disk / "other")
    cli("down")
    cli("up", "--detach", "--port=0")
    (disk / "other").unlink()
    assert cli("run", "--", "echo", "again").stdout == "again\n"

"""Local volumes on each engine, through a real cluster."""

import os

import pytest

from bidwire.jobfile.job import make_job
from bidwire_node.keeper.link import stop_keeper
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.volumes import VolumeRequest
from tests.cluster import until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.e2e.scene import Held, attempts, finish
from tests.podman import IMAGE, podman  # noqa: F401

MIB = 2**20
PAST_THE_LIMIT = "to its volume v, and its limit is 2MiB; raise it with --volume"


def add_node(site, name, *flags, **options):
    """It has a shared volume and a whole disk, each with a file of its owner's."""
    disks = [site.cluster.folder / f"{name}-{kind}" for kind in ("shared", "ssd")]
    for disk in disks:
        disk.mkdir()
        (disk / "mine").touch()
    volumes = f"--volume=shared={disks[0]}:16MiB", f"--volume=ssd={disks[1]}:8MiB"
    return site.add_node(name, *volumes, *flags, **options), disks


def are_as_before(disks):
    return all(os.listdir(disk) == ["mine"] for disk in disks)


@pytest.fixture(scope="module")
def site(errands):  # noqa: F811
    errands.node, errands.disks = add_node(errands, "p")
    return errands


def test_each_volume_has_its_own_limit_apart_from_the_disks(site):
    def run(script):
        volumes = ["v=2MiB", "whole=1MiB:ssd"]
        return site.client.submit(make_job(command=script, disk="1MiB", volumes=volumes, select="name=p"))

    within = run(
        "exec 3> $BIDWIRE_VOLUME_WHOLE/a; head -c 6M /dev/zero >&3; stat -c %a $BIDWIRE_VOLUME_V; sleep 0.6"
    )
    past = run("exec 3> $BIDWIRE_VOLUME_V/a; rm $BIDWIRE_VOLUME_V/a; head -c 3M /dev/zero >&3; sleep 60")
    brief = run("head -c 3M /dev/zero > $BIDWIRE_VOLUME_V/a")
    assert (site.end(within).error, within.stdout()) == (None, b"700\n")
    assert all(PAST_THE_LIMIT in site.end(job).error for job in (past, brief))
    assert are_as_before(site.disks)


def test_a_disk_outlasts_its_agent_and_is_emptied_before_the_next_task(site):
    cluster = site.cluster
    first = Held(cluster, "--volume=d=1MiB:ssd", "--select=name=p").started()
    [folder] = site.disks[1].glob("bidwire-*/d")
    (folder / "left").touch()
    second = cluster.submit(
        "--volume=d=1MiB:ssd", "--select=name=p", "--", "find", site.disks[1], "-name", "left"
    )
    site.node.restart()
    assert ((folder / "left").exists(), attempts(cluster, second)) == (True, [])
    first.release()
    assert finish(cluster, second) == [("p", "succeeded")]
    assert site.client.job(second).stdout() == b""
    until(lambda: are_as_before(site.disks), "the volumes to be emptied")


def test_a_node_that_is_stopped_with_its_tasks_leaves_nothing(site):
    """The last to use this node."""
    Held(site.cluster, "--volume=d=1MiB", "--select=name=p").started()
    site.node.stop()
    assert not are_as_before(site.disks)
    stop_keeper(site.state("p"))
    assert are_as_before(site.disks)


@pytest.mark.slow
def test_a_container_has_its_volumes_mounted(podman, site):  # noqa: F811
    site.cluster.env |= podman.env
    _, disks = add_node(site, "c", engines=["container"])
    need = Resources(volumes=(VolumeRequest("v", 2 * MIB), VolumeRequest("w", MIB, "ssd", "/scratch")))
    fields = {"select": "name=c", "engine": "container", "image": IMAGE, "resources": need}
    script = "echo $BIDWIRE_VOLUME_V > /scratch/a; cp $BIDWIRE_VOLUME_W/a /scratch/deep/out/a"
    within = site.submit(script, outputs=("/scratch/deep/out",), **fields)
    past = site.submit("head -c 3000000 /dev/zero > /bidwire-volumes/v/a; sleep 60", **fields)
    assert site.end(within).error is None
    assert list(site.results(within).values()) == ["/bidwire-volumes/v\n"]
    assert PAST_THE_LIMIT in site.end(past).error
    assert are_as_before(disks)


@pytest.mark.slow
def test_a_module_has_its_volumes(site):
    wasmtime = pytest.importorskip("wasmtime")
    from tests.e2e.test_wasm import _MODULE

    _, disks = add_node(site, "w", engines=["wasm"])
    create = "(drop (call $open (i32.const 1024) (i32.const 1) (i32.const 1) (i64.const 64)))"
    body = f"{create} (call $write (i32.load (i32.const 16)) (i32.const 0) (i32.const 3000000))"
    # The first volume follows the two names of the task's folder.
    text = _MODULE.format(body=body, text="a", pages=100).replace(
        "path_open (i32.const 3)", "path_open (i32.const 5)"
    )
    need, code = Resources(volumes=(VolumeRequest("v", 2 * MIB),)), bytes(wasmtime.wat2wasm(text))
    job = site.submit(engine="wasm", resources=need, module="m", inputs=(inline("m", code),))
    assert PAST_THE_LIMIT in site.end(job).error
    assert are_as_before(disks)

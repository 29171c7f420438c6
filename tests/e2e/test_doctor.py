"""`bidwire doctor` on a sound cluster, and on one with each kind of trouble."""

from unittest import mock

from tests.cluster import until
from tests.compute_node.hardware.fake_nvml import Card, Driver
from tests.e2e.scene import look, start
from tests.small_disk import fill, mounted_tmpfs

CHECKS = ["server", "disks", "clocks", "versions", "nodes", "gpus", "confinement"]
# A machine whose clock is ten minutes ahead, with another release.
ELSEWHERE = """
import time, bidwire_shared.version
bidwire_shared.version.VERSION, real = "0.9.0", time.time
time.time = lambda: real() + 600
"""


def troubles(cluster):
    found = [each for each in look(cluster, "doctor") if each["level"] == "trouble"]
    assert all(each["fix"] for each in found)
    return {(each["check"], *each["nodes"]) for each in found if each["check"] != "confinement"}


def test_no_cluster_is_trouble_with_a_fix(cluster):
    (found,) = cluster.json("doctor", code=1)
    assert found["check"] == "server" and "bidwire up" in found["fix"]


def test_each_trouble_is_named_with_its_node(cluster):
    start(cluster, 'lost_after = "6s"', a="--trust *")
    assert [each["check"] for each in cluster.json("doctor") if each["level"] == "ok"] == CHECKS

    (cluster.folder / "sitecustomize.py").write_text(ELSEWHERE)
    elsewhere = {"PYTHONPATH": str(cluster.folder)}
    shown = cluster.cli("doctor", env=elsewhere, code=1).stdout
    assert "this machine runs 0.9.0" in shown and "this machine's clock is 10m" in shown
    with mock.patch.dict(cluster.env, elsewhere):
        cluster.add_node("b")
    driver = Driver(cluster.folder / "driver", [card := Card("GPU-1")])
    with mock.patch.dict(cluster.env, driver.env):
        agent = cluster.add_node("c")
    until(lambda: driver.is_heard_by(agent.process.pid))
    card.xid(79)
    driver.save()
    cluster.nodes["a"].stop()
    expected = {("nodes", "a"), ("clocks", "b"), ("versions", "b"), ("gpus", "c")}
    until(lambda: troubles(cluster) == expected, "each trouble")


def test_a_nodes_full_disk_is_trouble_until_it_has_room(cluster):
    with mounted_tmpfs(cluster.folder / "disk", "size=16m") as disk:
        start(cluster, 'lost_after = "6s"', a=f"--state-dir {disk}/a")
        fill(disk / "filler")
        until(lambda: troubles(cluster) == {("disks", "a")}, "the full disk")
        (disk / "filler").unlink()
        until(lambda: not troubles(cluster), "the room")

"""Local volumes in open-simulator's forms."""

import json

import pytest

from bidwire.simulator import inputs
from bidwire.simulator.policies import POLICIES
from bidwire.simulator.replay import VolumeUse, replay
from bidwire_shared.errors import InputError
from tests.places import DATA

GIB = 2**30
EXAMPLES = DATA / "open-simulator"
STORAGE = {
    "vgs": [{"name": "wide", "capacity": "100"}, {"name": "tight", "capacity": "100", "requested": "60"}],
    "devices": [
        {"device": "big", "capacity": "300", "mediaType": "ssd", "isAllocated": "false"},
        {"device": "used", "capacity": "100", "mediaType": "ssd", "isAllocated": "true"},
        {"device": "small", "capacity": 200, "mediaType": "SSD"},
    ],
}
POD = {"containers": [{"name": "c"}]}


def node(**annotations):
    metadata = {"name": "n", "annotations": annotations}
    return {"kind": "Node", "metadata": metadata, "status": {"capacity": {"cpu": 8, "memory": "8Gi"}}}


def annotated_pod(name, *volumes):
    note = json.dumps({"volumes": [{"size": str(size), "kind": kind} for size, kind in volumes]})
    metadata = {"name": name, "annotations": {"simon/pod-local-storage": note}}
    return {"kind": "Pod", "metadata": metadata, "spec": POD}


def run(folder, *objects, policy="auto"):
    (folder / "all.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
    nodes = inputs.read_nodes(folder)
    return replay(nodes, inputs.read_jobs(folder, nodes), policy)


def volumes_of(found):
    return [place and place.volume_ids for _, place in found.placements]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pod_takes_the_tightest_group_and_the_smallest_disk_until_they_run_out(tmp_path, policy):
    pods = [annotated_pod(name, (30, "LVM"), (50, "SSD")) for name in "abc"]
    found = run(tmp_path, node(**{"simon/node-local-storage": json.dumps(STORAGE)}), *pods, policy=policy)
    assert volumes_of(found) == [("tight", "small"), ("wide", "big"), None]
    assert found.summary.volumes == {"shared": VolumeUse(2, 140, 60), "ssd": VolumeUse(2, 500, 500)}


def test_a_nodes_file_and_a_stateful_sets_claims_are_read(tmp_path):
    (tmp_path / "n.json").write_text(json.dumps(STORAGE))
    claims = [
        {"spec": {"storageClassName": name, "resources": {"requests": {"storage": size}}}}
        for name, size in (("open-local-lvm", 50), ("nfs", "1Ti"), ("yoda-mountpoint-ssd", 250))
    ]
    spec = {"replicas": 2, "volumeClaimTemplates": claims, "template": {"spec": POD}}
    found = run(tmp_path, node(), {"kind": "StatefulSet", "metadata": {"name": "s"}, "spec": spec})
    assert volumes_of(found) == [("wide", "big"), None]
    claims[0]["spec"]["storageClassName"] = "open-local-lmv"
    with pytest.raises(InputError, match="names no kind"):
        run(tmp_path, node(), {"kind": "StatefulSet", "metadata": {"name": "s"}, "spec": spec})
    (tmp_path / "n.json").write_text("")
    with pytest.raises(InputError, match=r"n\.json is empty"):
        run(tmp_path, node())


@pytest.mark.parametrize(
    ("note", "said"),
    [
        ('{"vgs": [{"name": "a"}]}', "needs a size"),
        ('{"devices": [{"capacity": "1", "mediaType": "tape"}]}', "write ssd or hdd"),
        ('{"vg": []}', "unknown key 'vg'"),
        ('{"vgs": [', "not valid"),
    ],
)
def test_a_mistake_names_its_annotation(tmp_path, note, said):
    with pytest.raises(InputError, match=f"node-local-storage.*{said}"):
        run(tmp_path, node(**{"simon/node-local-storage": note}))


@pytest.mark.skipif(not EXAMPLES.is_dir(), reason="needs open-simulator's examples")
def test_open_simulators_own_example_gets_one_replica_for_each_disk_that_it_may_use():
    nodes = inputs.read_nodes(EXAMPLES / "cluster/demo_1") + inputs.read_nodes(EXAMPLES / "newnode/demo_1")
    found = replay(nodes, inputs.read_jobs(EXAMPLES / "application/open_local", nodes), "auto")
    # The third disk is on a tainted node.
    assert [(place.node, *place.volume_ids) for _, place in found.placements if place] == [
        ("worker-1", "yoda-pool0", "yoda-pool0", "/dev/vdd"),
        ("node-1", "yoda-pool", "yoda-pool", "/dev/vdd"),
    ]
    assert found.summary.rejected == 2
    assert found.summary.volumes["hdd"] == VolumeUse(3, 300 * GIB, 200 * GIB)

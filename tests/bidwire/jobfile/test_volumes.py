"""A job's volumes, and a node's, as people write them."""

import json
from pathlib import Path

import pytest

from bidwire.jobfile.job import job_document, load_job, make_job
from bidwire_node.settings import node_settings
from bidwire_requester.config.node_template import read_node
from bidwire_shared.errors import InputError
from bidwire_shared.model.volumes import Volume, VolumeRequest

GIB = 2**30


@pytest.mark.parametrize(
    "typed", [["a=1GiB", " my-b = 2 gib : SSD:/b"], {"a": "1Gi:shared", "my-b": "2Gi:ssd:/b"}]
)
def test_volumes_are_a_list_or_a_map_and_are_written_back(typed):
    spec = make_job(image="i", volumes=typed, env={"CACHE": "$BIDWIRE_VOLUME_MY_B/hf"})
    assert spec.resources.volumes == (VolumeRequest("a", GIB), VolumeRequest("my-b", 2 * GIB, "ssd", "/b"))
    assert spec.env_templates == ("CACHE",)
    assert make_job(**job_document(spec)) == spec


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"volumes": "10GiB"}, "write NAME=SIZE"),
        ({"volumes": "/data:/data"}, "use --mount"),
        ({"volumes": "a=10"}, "has no unit"),
        ({"volumes": "a=0"}, "size of 0"),
        ({"volumes": "a=1G:nvme"}, "'nvme' is not supported"),
        ({"volumes": "../a=1G"}, "cannot name a volume"),
        ({"volumes": ["a-b=1G", "A_B=1G"]}, "give each its own name"),
        ({"volumes": [f"v{n}=1G" for n in range(65)]}, "limit of 64"),
        ({"volumes": "a=1G:/a"}, "only a container or a module"),
        ({"volumes": "a=1G:/", "image": "i"}, "/"),
        ({"volumes": "a=1G:/out", "image": "i", "outputs": "/out"}, "move one"),
        ({"volumes": "a=1G", "env": {"BIDWIRE_VOLUME_A": "x"}}, "the node sets BIDWIRE_VOLUME_A"),
        ({"volumes": "a=1G", "env": {"X": "$BIDWIRE_VOLUME_B/x"}}, "no such volume"),
    ],
)
def test_a_mistake_in_a_jobs_volume_is_refused(fields, said):
    with pytest.raises(InputError, match=said):
        make_job(command=["true"], **fields)


def test_a_pods_ephemeral_claim_of_a_local_class_is_a_volume(tmp_path):
    def claim(name, kind):
        spec = {"storageClassName": kind, "resources": {"requests": {"storage": "2Gi"}}}
        return {"name": name, "ephemeral": {"volumeClaimTemplate": {"spec": spec}}}

    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("fast", "plain")]
    spec = {
        "containers": [{"name": "c", "image": "i", "volumeMounts": mounts}],
        "volumes": [claim("fast", "open-local-device-ssd"), claim("plain", "standard")],
    }
    file = tmp_path / "pod.yaml"
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}))
    job = load_job(file, warn=lambda _: None)
    assert job.resources.volumes == (VolumeRequest("fast", 2 * GIB, "ssd", "/fast"),)
    assert [item.target.rstrip("/") for item in job.inputs] == ["/plain"]


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (["/mnt/a"], "write KIND=DIR"),
        (["nvme=/mnt/a"], "shared, ssd, hdd"),
        (["ssd=/mnt/a:10"], "has no unit"),
        (["ssd=/mnt/a", "hdd=/mnt//a/"], "given twice"),
        (["shared=/usr"], "name a folder inside it"),
    ],
)
def test_a_mistake_in_a_nodes_volume_is_refused(typed, said):
    with pytest.raises(InputError, match=f"--volume: .*{said}"):
        node_settings(Path("/state"), volumes=typed, shared_paths="/usr")


def test_a_pools_nodes_have_the_volumes_of_its_table():
    info, flags = read_node({"volumes": ["ssd=/mnt/a:1GiB"]}, "cloud", None)
    assert (info.hardware.volumes, flags[-1]) == ((Volume("ssd", GIB),), "--volume=ssd=/mnt/a:1GiB")
    with pytest.raises(InputError, match="a full path and a size"):
        read_node({"volumes": ["ssd=/mnt/a"]}, "cloud", None)

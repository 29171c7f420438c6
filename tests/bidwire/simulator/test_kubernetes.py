import json

import pytest

from bidwire.simulator import inputs
from bidwire.simulator.replay import replay
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Device, Resources

NODES = """
kind: NodeList
items:
- metadata: {name: a, labels: {zone: NO, nvidia.com/gpu.product: Tesla-T4, rack: "1"}}
  status: {capacity: {cpu: 9, memory: 9Gi}, allocatable: {cpu: 7500m, memory: 8Gi, nvidia.com/gpu: 2}}
- metadata: {name: b, labels: {zone: eu, rack: "7"}}
  status: {capacity: &size {cpu: 8, memory: 8G}}
- metadata: {name: c, labels: {zone: eu}}
  spec: {taints: [{key: team, value: ml, effect: NoSchedule}]}
  status: {capacity: {<<: *size, cpu: 4}}
- metadata: {name: d}
  spec: {unschedulable: true}
  status: {capacity: *size}
"""
CONTAINERS = [{"resources": {"requests": {"cpu": "1"}}}]
TEMPLATE = {"template": {"spec": {"containers": CONTAINERS}}}


def item(kind, spec, **metadata):
    return {"kind": kind, "metadata": {"name": "w", **metadata}, "spec": spec}


def pod(**spec):
    return item("Pod", {"containers": CONTAINERS, **spec})


@pytest.fixture
def read(tmp_path):
    def read(*objects):
        (tmp_path / "nodes.yaml").write_text(NODES)
        (tmp_path / "apps").mkdir(exist_ok=True)
        text = "\n---\n".join(one if isinstance(one, str) else json.dumps(one) for one in objects)
        (tmp_path / "apps" / "jobs.YML").write_text(text)
        nodes = inputs.read_nodes(tmp_path)
        return nodes, inputs.read_jobs(tmp_path, nodes)

    return read


def test_a_node_offers_what_is_allocatable(read):
    nodes, _ = read(pod())
    sizes = [(node.hardware.cpu_milli, node.hardware.memory_bytes) for node in nodes[:3]]
    assert sizes == [(7500, 8 * 2**30), (8000, 8 * 10**9), (4000, 8 * 10**9)]
    assert nodes[0].hardware.gpus == (Device("Tesla-T4"),) * 2


@pytest.mark.parametrize(
    ("kind", "spec", "pods"),
    [
        ("Deployment", TEMPLATE, 1),
        ("ReplicaSet", TEMPLATE | {"replicas": 2}, 2),
        ("ReplicationController", TEMPLATE | {"replicas": 3}, 3),
        ("StatefulSet", TEMPLATE | {"replicas": 4}, 4),
        ("Job", TEMPLATE | {"parallelism": 5, "completions": 3}, 3),
        ("CronJob", {"jobTemplate": {"spec": TEMPLATE | {"parallelism": 2}}}, 2),
        ("DaemonSet", TEMPLATE, 3),
    ],
)
def test_a_workload_gives_the_pods_that_run_at_once(read, kind, spec, pods):
    _, jobs = read(item(kind, spec), {"kind": "Service"}, "- no manifest", "")
    assert [job.need for job in jobs] == [Resources()] * pods
    assert len({job.name for job in jobs}) == pods


def test_a_kind_counts_in_any_letter_case_and_other_kinds_are_passed_over(read):
    others = "DeploymentConfig", "JobSet", "CSINode", "PodTemplate", "CronTab", "ControllerRevision"
    _, jobs = read(item("deployment", TEMPLATE), "replicas: 3", *(item(kind, TEMPLATE) for kind in others))
    assert [job.name for job in jobs] == ["w-0"]


def test_a_dump_counts_each_pod_once_and_no_ended_one(read):
    owned = item(
        "Pod", {"containers": CONTAINERS}, name="w-x", ownerReferences=[{"kind": "Job", "name": "w"}]
    )
    ended = pod() | {"status": {"phase": "Succeeded"}}
    _, jobs = read({"kind": "List", "items": [item("Job", TEMPLATE), owned, ended]})
    assert [job.name for job in jobs] == ["w-0"]


def test_requests_add_up_as_in_kubernetes(read):
    gpu = {
        "resources": {"limits": {"nvidia.com/gpu": 2, "memory": "1Gi", "cpu": 9}, "requests": {"cpu": 0.5}}
    }
    sidecar = {"restartPolicy": "Always", "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}}}
    setup = {"resources": {"requests": {"cpu": 3}}}
    notes = {"alibabacloud.com/gpu-milli": "460", "alibabacloud.com/gpu-card-model": "T4"}
    _, jobs = read(
        pod(containers=[gpu, *CONTAINERS], initContainers=[sidecar, setup]),
        item("Pod", {"containers": CONTAINERS}, annotations=notes),
    )
    assert [job.need for job in jobs] == [
        Resources(3100, 2 * 2**30, gpu_milli=2000),
        Resources(gpu_milli=460, gpu_models=("T4",)),
    ]


def affinity(*expressions):
    terms = [
        {"matchExpressions": [dict(zip(("key", "operator", "values"), one, strict=True))]}
        for one in expressions
    ]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [
        ({}, "ab"),
        ({"nodeSelector": {"zone": "NO"}}, "a"),
        ({"nodeSelector": {"zone": "mars"}}, ""),
        ({"nodeSelector": {"zone": "eu"}, "tolerations": [{"key": "team", "value": "ml"}]}, "bc"),
        ({"affinity": affinity(("rack", "Gt", ["3"]))}, "b"),
        ({"affinity": affinity(("rack", "Gt", ["3"]), ("zone", "NotIn", ["eu"]))}, "ab"),
        ({"tolerations": [{"operator": "Exists"}]}, "abcd"),
        ({"nodeName": "c"}, "c"),
    ],
)
@pytest.mark.parametrize("bidders", [None, 2])
def test_pods_fill_exactly_the_nodes_that_they_may_run_on(read, spec, allowed, bidders):
    nodes, jobs = read(item("Deployment", {"replicas": 40, "template": pod(**spec)}))
    run = replay(nodes, jobs, "auto", bidders=bidders)
    assert {place.node for _, place in run.placements if place} == set(allowed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "kind: Pod\nmetadata: {name: p}\nspec:\n  containers:\n  - resources: {requests: {memory: 8GB}}",
            r"jobs.YML, line 5, column 36 \(spec.containers\[0\].resources.requests.memory\): '8GB' is not",
        ),
        ("kind: Pod\nmetadata: {name: p}\nspec: {containers: 3}", "line 3, column 20 .* expected a list"),
        ("kind: Pod\nkind: Job", "line 2, column 1: a key is repeated"),
        ("kind: Pod\nspec: [", "not valid YAML"),
        ("kind: Pod", "the name is missing"),
        ("[" * 500, "nest deeper than the limit"),
        ("kind: Service", "has no jobs"),
        (item("Deployment", TEMPLATE | {"replicas": 10**9}), "above the limit of 1,000,000"),
        (item("Deploymnet", TEMPLATE), "no kind 'Deploymnet': did you mean 'Deployment'"),
        (item("Jobs", TEMPLATE), "did you mean 'Job'"),
        (item("", TEMPLATE), "the kind is missing"),
    ],
    ids=range(11),
)
def test_a_bad_manifest_names_the_place_and_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_pods_that_ask_for_gpu_memory_share_a_card(read):
    room = {"cpu": 8, "memory": "8Gi", "alibabacloud.com/gpu-count": 2, "alibabacloud.com/gpu-mem": "32Gi"}
    node = {"kind": "Node", "metadata": {"name": "shared"}, "status": {"allocatable": room}}
    notes = {"alibabacloud.com/gpu-count": "1", "alibabacloud.com/gpu-mem": "8192Mi"}
    pods = [item("Pod", {"containers": CONTAINERS}, name=f"p{n}", annotations=notes) for n in range(5)]
    nodes, jobs = read(node, *pods)
    assert {job.gpu_demand for job in jobs} == {500}
    run = replay([node for node in nodes if node.name == "shared"], jobs, "auto", 0)
    assert (run.summary.placed, run.summary.allocation_at_100) == (4, 100)

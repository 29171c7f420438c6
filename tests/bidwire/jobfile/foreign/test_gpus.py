"""A GPU that a pod asks for is given or refused, however it is spelt."""

import pytest
import yaml

from bidwire_shared.errors import InputError
from tests.bidwire.jobfile.foreign.test_kubernetes import manifest, pod

ONE = {"nvidia.com/gpu": 1}
GKE = "cloud.google.com/gke-accelerator"
PRODUCT = "nvidia.com/gpu.product"


def limits(amounts, spec=()):
    return pod(spec, resources={"limits": amounts})


def noted(notes, document=None):
    return (document or pod()) | {"metadata": {"name": "a", "annotations": notes}}


def terms(*terms):
    listed = [
        {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
        for key, operator, *values in terms
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": listed}}
    return {"affinity": {"nodeAffinity": required}}


def on(key, value):
    return limits(ONE, {"nodeSelector": {key: value}})


def models(*names):
    return {"gpu": 1, "gpu_model": list(names)}


@pytest.mark.parametrize(
    ("document", "need"),
    [
        (noted({"gpu-fraction": "0.5"}), {"gpu": 0.5}),
        (noted({"gpu-fraction": "0.5"}, manifest("Job")), {"gpu": 0.5}),
        (noted({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}), {"gpu": 2}),
        (noted({"gpu-memory": "2048"}), {"gpu_memory": "2GiB"}),
        (
            noted({"alibabacloud.com/gpu-mem": "1024Mi", "alibabacloud.com/gpu-count": 1}),
            {"gpu_memory": "1GiB"},
        ),
        (noted({"nvidia.com/use-gputype": "A100,V100"}, limits(ONE)), models("A100", "V100")),
        (limits({"aliyun.com/gpu-mem": 3}), {"gpu_memory": "3GiB"}),
        (limits({"nvidia.com/mig-1g.5gb": 1}), {"gpu_memory": "5GB"}),
        (limits({"nvidia.com/mig-3g.20gb": 2}), {"gpu": 2, "gpu_memory": "20GB"}),
        (limits({"nvidia.com/gpu.shared": 1}), {"gpu": 1}),
        (
            limits(ONE | {"nvidia.com/gpumem": 1024, "nvidia.com/gpucores": 30}),
            {"gpu": 0.3, "gpu_memory": "1GiB"},
        ),
        (limits(ONE | {"nvidia.com/gpucores": 30}), {"gpu": 1}),
        (limits(ONE | {"nvidia.com/gpumem-percentage": 50}), {"gpu": 0.5}),
        (
            limits({"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory": 1024}),
            {"gpu": 2, "gpu_memory": "1GiB"},
        ),
        (limits({"koordinator.sh/gpu": 200}), {"gpu": 2}),
        (limits({"nvidia.com/rtxa6000": 1}), models("RTX-A6000")),
        (limits({"amd.com/gpu": 0}), None),
        (on(GKE, "nvidia-l4"), models("L4")),
        (on(GKE, "nvidia-tesla-a100"), models("A100")),
        (on(GKE, "nvidia-a100-80gb"), models("A100-SXM4-80GB", "A100-80GB")),
        (on("karpenter.k8s.aws/instance-gpu-name", "a10g"), models("A10G")),
        (on("lab.example/gpu-type", "rtx-3090"), models("RTX-3090")),
        (on(PRODUCT, "Tesla-T4-SHARED"), models("Tesla-T4")),
        (on("nvidia.com/gpu.present", "true"), {"gpu": 1}),
        (limits(ONE, terms((PRODUCT, "In", "NVIDIA-L4", "Tesla-T4"))), models("NVIDIA-L4", "Tesla-T4")),
        (limits(ONE, terms((GKE, "In", "nvidia-l4"), (GKE, "In", "nvidia-b200"))), models("L4", "B200")),
        (limits(ONE, terms(("nvidia.com/gpu.memory", "Gt", "1023"))), {"gpu": 1, "gpu_memory": "1GiB"}),
        (pod({"nodeSelector": {GKE: "nvidia-l4"}}), models("L4")),
        (pod({"runtimeClassName": "nvidia"}), {"gpu": 1}),
        (pod(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]), {"gpu": 1}),
        (pod(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]), None),
        (pod(env=[{"name": "CUDA_VISIBLE_DEVICES", "value": "0,1"}]), {"gpu": 2}),
    ],
)
def test_each_spelling_gives_its_gpu(read, document, need):
    found = read(document)[0]
    assert found.get("resources") == need
    assert "select" not in found and "env" not in found


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (limits({"gpu.intel.com/i915": 1}), "gpu.intel.com/i915.*NVIDIA's GPUs only"),
        (limits({"example.com/vgpu": 1}), "example.com/vgpu"),
        (noted({"example.com/gpus": "2"}), "example.com/gpus.*--gpu"),
        (noted({"gpu-fraction": "half"}), "gpu-fraction.*not a quantity"),
        (noted({"gpu-fraction": "50"}), "more than one whole GPU"),
        (limits(ONE, terms((PRODUCT, "NotIn", "Tesla-T4"))), "use In or Gt"),
        (limits(ONE, terms((GKE, "In", "nvidia-l4"), ("zone", "In", "eu"))), "join the terms"),
        (
            limits(ONE, terms((GKE, "In", "nvidia-l4")) | {"nodeSelector": {PRODUCT: "Tesla-T4"}}),
            "keep one list",
        ),
        (pod({"resourceClaims": [{"name": "g", "resourceClaimName": "elsewhere"}]}), "resourceClaims"),
    ],
)
def test_what_cannot_be_given_is_refused_by_name(read, document, message):
    with pytest.raises(InputError, match=f"line .*{message}"):
        read(document)


def test_a_claim_in_the_file_counts(read):
    devices = {"requests": [{"name": "g", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2}}]}
    claim = {
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "two"},
        "spec": {"spec": {"devices": devices}},
    }
    user = pod(
        {"resourceClaims": [{"name": "g", "resourceClaimTemplateName": "two"}]},
        resources={"claims": [{"name": "g"}]},
    )
    assert read(yaml.safe_dump_all([claim, user]))[0]["resources"] == {"gpu": 2}

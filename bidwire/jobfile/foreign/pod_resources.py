"""Translates what a pod needs. Each way to ask for a GPU gives one, or is refused by name."""

import re
from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import replace

from bidwire.jobfile.foreign.gpu_models import is_about_gpus, is_model_label, models_of, names_a_model
from bidwire.jobfile.foreign.objects import Objects
from bidwire.jobfile.foreign.pod_nodes import Condition
from bidwire.jobfile.foreign.unsupported import Unsupported, refusal
from bidwire.manifests.field import Field
from bidwire.manifests.gpus import AMD, MIB, Amount, is_gpu_amount, with_gpus
from bidwire.manifests.kubernetes import requests_of
from bidwire_shared.model.resources import MAX_GPUS, WHOLE_GPU, Resources, model_matches
from bidwire_shared.model.units import quoted
from bidwire_shared.wire import MAX_AMOUNT

_PLAIN = ("cpu", "memory", "ephemeral-storage")
_WHOLE = "nvidia.com/gpu"
_MEMORY_LABELS = (
    "nvidia.com/gpu.memory",
    "karpenter.k8s.aws/instance-gpu-memory",
    "eks.amazonaws.com/instance-gpu-memory",
)
# These say only that a node has NVIDIA's GPUs, or how its cluster sets them up.
_ANY_GPU = re.compile(
    r"nvidia\.com/(?:gpu|gpu\.present|gpu\.sharing-strategy|mig\.\w+)|cloud\.google\.com/gke-(?:gpu-.+|max-shared-.+)"
    r"|feature\.node\.kubernetes\.io/pci-(?:\w+_)?10de\.present|.+/(?:instance|sku)-gpu-manufacturer"
)
_OTHER_MAKERS = re.compile(
    r"amd|radeon|intel|habana|gaudi|tpu|neuron|inferentia|trainium|ascend", re.IGNORECASE
)
_NVIDIA_ONLY = "Bidwire hands out NVIDIA's GPUs only"


class PodResources:
    """Gathers the pod's asks from each place where they may stand. `need` adds them up."""

    def __init__(self, pod: Field, unsupported: Unsupported) -> None:
        self._pod, self._unsupported = pod, unsupported
        self._amounts: list[Amount] = []
        self._models: list[str] = []
        self._least_memory = 0
        self._unknown_notes: list[Field] = []
        # What gives a pod GPUs without counting them, with how many that suggests.
        self.hints: list[tuple[Field, int]] = []

    def read_resources(self, resources: Field) -> None:
        self._unsupported.sift(resources, "requests limits claims")
        requests, limits = resources["requests"], resources["limits"]
        for key, field in dict([*requests.items(), *limits.items()]).items():
            with self._unsupported.part():
                self._read_resource(key, field)
                if requests[key] and not limits[key] and key in ("cpu", "memory"):
                    self._unsupported.change(requests[key], "it is also the task's limit")
                elif requests[key] and requests[key].quantity(MAX_AMOUNT) != field.quantity(MAX_AMOUNT):
                    self._unsupported.change(
                        requests[key], f"the task reserves its limit, {quoted(field.text())}"
                    )
                if key == "memory" and 0 < field.quantity(MAX_AMOUNT) < 1000:
                    raise field.error("this is below 1KB: write megabytes as M or Mi")

    def _read_resource(self, key: str, field: Field) -> None:
        if not (number := field.quantity(MAX_AMOUNT)) or key in _PLAIN:
            return
        maker, _, model = key.partition("/")
        if key == AMD or _OTHER_MAKERS.search(key):
            raise refusal(field, _NVIDIA_ONLY)
        if "mig-" in key and is_gpu_amount(key):
            self._unsupported.change(field, "the task takes this much memory of any GPU or MIG slice")
        elif key.endswith(".shared"):
            self._unsupported.change(field, "the task takes whole GPUs: ask for a share with --gpu 0.25")
        elif maker == "nvidia.com" and names_a_model(model):
            self._amounts.append(Amount(_WHOLE, number, field))
            self._allow(field, list(models_of(key, model)))
        elif not is_gpu_amount(key):
            raise refusal(field, f"a task has {', '.join(_PLAIN)} and GPUs, which you may write as {_WHOLE}")

    def read_notes(self, notes: Field, are_labels: bool = False) -> None:
        for key, field in notes.items():
            with self._unsupported.part():
                if key == AMD:
                    raise refusal(field, _NVIDIA_ONLY)
                if are_labels and not field.text()[:1].isdecimal():
                    continue
                if is_gpu_amount(key):
                    self._amounts.append(Amount(key, field.quantity(MAX_AMOUNT), field))
                elif are_labels:
                    continue
                elif key == "nvidia.com/use-gputype" or is_model_label(key, ()):
                    self._allow(
                        field,
                        [m for value in re.split("[,|]", field.text()) for m in models_of(key, value) if m],
                    )
                elif key in (
                    "nvidia.com/nouse-gputype",
                    "nvidia.com/use-gpuuuid",
                    "nvidia.com/nouse-gpuuuid",
                ):
                    raise refusal(field, "choose cards by listing their models in nvidia.com/use-gputype")
                elif is_about_gpus(key) and not field.is_false():
                    self._unknown_notes.append(field)
                else:
                    self._unsupported.leave_out(field.name)

    def read_claims(self, claims: Field, objects: Objects) -> None:
        counts = self._unsupported.each(claims, lambda claim: sum(_claimed(claim, objects)))
        if counts:
            self._amounts.append(Amount(_WHOLE, Decimal(sum(counts)), claims))

    def takes(self, condition: Condition) -> bool:
        """Whether a condition on a node's labels is about its GPUs, and so is now part of the need."""
        field, selector = condition
        key, operator, values = selector.key, selector.operator, selector.values
        is_model = is_model_label(key, values)
        if not (is_model or key in _MEMORY_LABELS or _ANY_GPU.fullmatch(key)):
            if is_about_gpus(key) and operator in ("in", "exists") and values != ("false",):
                self.hints += [] if selector.favoured else [(field, 1)]
            return False
        if selector.favoured or operator == "absent" or values == ("false",):
            self._unsupported.change(
                field, "it is left out, since nodes are chosen by the GPUs that a job needs"
            )
            return True
        if any(map(_OTHER_MAKERS.search, values)):
            raise refusal(field, _NVIDIA_ONLY)
        if operator in ("notin", "<"):
            raise refusal(
                field, "a job lists the GPU models that will do, or their least memory: use In or Gt"
            )
        self.hints.append((field, 1))
        if is_model and operator == "in":
            self._allow(field, [model for value in values for model in models_of(key, value)])
        elif key in _MEMORY_LABELS and values:
            if not all(value.isdecimal() and len(value) < 10 for value in values):
                raise field.error("this is not a number of MiB: write one such as 40000")
            self._least_memory = max(self._least_memory, (min(map(int, values)) + (operator == ">")) * MIB)
        elif "gke-" in key and values:
            self._unsupported.change(field, "it is left out, and the task takes whole GPUs of any setup")
        return True

    def _allow(self, field: Field, models: list[str]) -> None:
        """Each list narrows the one before it."""
        if not models:
            return
        self.hints.append((field, 1))
        if self._models:
            both = [new for new in models if any(model_matches(old, new) for old in self._models)]
            models = both + [old for old in self._models if any(model_matches(new, old) for new in models)]
            if not models:
                raise field.error("no GPU is of these models and of those named before: keep one list")
        self._models = list(dict.fromkeys(models))

    def need(self, is_gpu_given: bool) -> Resources:
        """A task has one amount, which is both reserved and its limit. The pod's limit keeps it from harm."""
        need, amounts = requests_of(self._pod, limits_first=True)
        need = with_gpus(need, amounts := amounts + self._amounts)
        is_part = need.gpu_memory_bytes or any(
            "frac" in a.key or "percent" in a.key or "milli" in a.key for a in amounts
        )
        if need.gpu_count > 1 and is_part:
            self._unsupported.change(amounts[0].field, "a task with several GPUs takes them whole")
        if not need.gpu_count and not is_gpu_given:
            if self.hints:
                field, count = max(self.hints, key=lambda hint: hint[1])
                count = min(count, MAX_GPUS)
                self._unsupported.change(
                    field, f"a task sees only GPUs that it asks for, so it takes {count}"
                )
                need = replace(need, gpu_milli=count * WHOLE_GPU)
            else:
                for field in self._unknown_notes:
                    self._unsupported.refuse(
                        field, "if it asks for a GPU, say how many with --gpu, or else --gpu 0"
                    )
        for field in self._unknown_notes:
            self._unsupported.leave_out(field.name)
        return replace(
            need,
            cpu_milli=need.cpu_milli or Resources().cpu_milli,
            gpu_memory_bytes=max(need.gpu_memory_bytes, self._least_memory),
            gpu_models=tuple(self._models),
        )


def _claimed(claim: Field, objects: Objects) -> Iterator[int]:
    """The number of GPUs in each request of a resource claim."""
    source = claim["source"] or claim
    template = objects.get("ResourceClaimTemplate", source["resourceClaimTemplateName"].text())
    found = template["spec"] if template else objects.get("ResourceClaim", source["resourceClaimName"].text())
    fix = f"write it as {_WHOLE}, unless the file has the claim and that only counts gpu.nvidia.com devices"
    if not found or not (requests := list(found["spec"]["devices"]["requests"])):
        raise refusal(claim, fix)
    for request in requests:
        wanted = request["exactly"] or request
        is_plain = wanted["selectors"].is_empty() and wanted["allocationMode"].text() != "All"
        if wanted["deviceClassName"].text() != "gpu.nvidia.com" or not is_plain:
            raise refusal(wanted, fix)
        yield wanted["count"].count(MAX_GPUS, default=1)

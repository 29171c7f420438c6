"""What Kubernetes means by a file's objects, by a pod's resources and by a node selector."""

import math
from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import replace

from bidwire.manifests.field import Field, File, documents
from bidwire.manifests.gpus import MODEL_LABELS, Amount, is_gpu_amount, noted_amounts, with_gpus
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.selectors import Operator, Selector
from bidwire_shared.model.units import quoted
from bidwire_shared.wire import MAX_AMOUNT

_OPERATORS: dict[str, Operator] = {
    "In": "in",
    "NotIn": "notin",
    "Exists": "exists",
    "DoesNotExist": "absent",
    "Gt": ">",
    "Lt": "<",
}


def objects(file: File, text: str) -> Iterator[tuple[str, Field]]:
    """Each object with its kind. What is no map, as in a Helm chart's other files, is passed over."""
    for document in filter(Field.is_map, documents(file, text)):
        kind = document["kind"].text()
        if kind.endswith("List"):
            yield from (
                (item["kind"].text() or kind.removesuffix("List"), item) for item in document["items"]
            )
        else:
            yield kind, document


def requests_of(pod: Field, limits_first: bool = False) -> tuple[Resources, list[Amount]]:
    """The pod's need apart from GPUs, and its GPU resources.

    A container's request counts, or else its limit. With `limits_first` it is the other way round.
    """
    spec = pod["spec"]
    if not list(spec["containers"]):
        raise spec["containers"].error("a pod needs at least one container")
    first, second = ("limits", "requests") if limits_first else ("requests", "limits")

    def total(resource: str, most: int) -> Decimal:
        """As Kubernetes counts it: init containers run one at a time, beside the sidecars before them."""

        def of(holder: Field) -> Decimal:
            resources = holder["resources"]
            return (resources[first][resource] or resources[second][resource]).quantity(most)

        sidecars = peak = Decimal(0)
        for container in spec["initContainers"]:
            peak = max(peak, sidecars + of(container))
            if container["restartPolicy"].text() == "Always":
                sidecars += of(container)
        running = sum(map(of, spec["containers"]), sidecars)
        amount = max(peak, running, of(spec))
        amount += spec["overhead"][resource].quantity(most)
        if amount > most:
            raise spec["containers"].error(f"the pod's {resource} is above the limit of {most:,}")
        return amount

    holders = (*spec["initContainers"], *spec["containers"], spec)
    named = {
        key: value
        for holder in holders
        for part in (second, first)
        for key, value in holder["resources"][part].items()
    }
    return Resources(
        math.ceil(total("cpu", MAX_AMOUNT // 1000) * 1000),
        math.ceil(total("memory", MAX_AMOUNT)),
        math.ceil(total("ephemeral-storage", MAX_AMOUNT)),
    ), [Amount(key, total(key, MAX_AMOUNT), value) for key, value in named.items() if is_gpu_amount(key)]


def need_of(pod: Field) -> Resources:
    """What the Kubernetes scheduler would set aside for the pod."""
    need, amounts = requests_of(pod)
    notes = pod["metadata"]["annotations"]
    need = with_gpus(need, amounts + noted_amounts(notes))
    models = notes[MODEL_LABELS[1]].text() or pod["spec"]["nodeSelector"][MODEL_LABELS[0]].text()
    return replace(need, gpu_models=model_list(models)) if models and need.gpu_count else need


def model_list(text: str) -> tuple[str, ...]:
    """Models joined by `|`, in one order, so that equal lists are one shape."""
    return tuple(sorted({model.strip() for model in text.split("|")} - {""}))


def selector_of(expression: Field) -> Selector:
    typed = expression["operator"]
    if (operator := _OPERATORS.get(typed.text())) is None:
        raise typed.error(f"{quoted(typed.text())} is not an operator: write {', '.join(_OPERATORS)}")
    values = tuple(value.text() for value in expression["values"])
    if operator in (">", "<") and not (len(values) == 1 and values[0].removeprefix("-").isdecimal()):
        raise expression["values"].error(f"{typed.text()} needs one whole number")
    return Selector(expression["key"].text(), operator, values, False, "")

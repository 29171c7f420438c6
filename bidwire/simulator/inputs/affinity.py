"""Which nodes a Kubernetes pod may run on: its node name, selector, required affinity and tolerations."""

from collections.abc import Sequence
from typing import NamedTuple

from bidwire.manifests.field import Field
from bidwire.manifests.kubernetes import selector_of
from bidwire.simulator.trace import Taint, TraceNode
from bidwire_shared.model.selectors import Selector

UNSCHEDULABLE = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")

_NAME = "metadata.name"


class Toleration(NamedTuple):
    """An empty `key` or `effect`, or no `value`, matches any."""

    key: str
    value: str | None
    effect: str

    def covers(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.value in (None, taint.value)
            and self.effect in ("", taint.effect)
        )


class Affinity(NamedTuple):
    """A node must match all selectors of any one of the `terms`."""

    terms: tuple[tuple[Selector, ...], ...]
    tolerations: tuple[Toleration, ...]

    def among(self, nodes: Sequence[TraceNode]) -> frozenset[str]:
        return frozenset(node.name for node in nodes if self._allows(node))

    def _allows(self, node: TraceNode) -> bool:
        labels = node.labels | {_NAME: node.name}
        return any(all(selector.matches(labels) for selector in term) for term in self.terms) and all(
            any(toleration.covers(taint) for toleration in self.tolerations) for taint in node.taints
        )


def affinity_of(spec: Field, daemon: bool) -> Affinity:
    common = [Selector(key, "in", (value,), False, "") for key, value in spec["nodeSelector"].texts().items()]
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = tuple(
        (*common, *map(selector_of, term["matchExpressions"]), *map(selector_of, term["matchFields"]))
        for term in required["nodeSelectorTerms"]
    )
    tolerations = [
        Toleration(
            item["key"].text(),
            None if item["operator"].text() == "Exists" else item["value"].text(),
            item["effect"].text(),
        )
        for item in spec["tolerations"]
    ]
    if daemon:
        tolerations.append(Toleration(UNSCHEDULABLE.key, None, ""))
    return Affinity(terms or (tuple(common),), tuple(tolerations))

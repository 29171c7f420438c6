"""Translates where a pod may run: its node selector and its affinities."""

from typing import NamedTuple

from msgspec.structs import replace

from bidwire.jobfile.foreign.unsupported import Unsupported, refusal, selector_text
from bidwire.manifests.field import Field
from bidwire.manifests.kubernetes import selector_of
from bidwire_shared.model.selectors import Selector

# The labels that Kubernetes gives each node, by their names here.
_LABELS = {
    "metadata.name": "name",
    "kubernetes.io/hostname": "name",
    **{f"{beta}kubernetes.io/{name}": name for beta in ("", "beta.") for name in ("os", "arch")},
}
_MUST, _SHOULD = (f"{word}DuringSchedulingIgnoredDuringExecution" for word in ("required", "preferred"))


class Condition(NamedTuple):
    field: Field
    selector: Selector


def conditions_of(spec: Field, unsupported: Unsupported) -> list[Condition]:
    def of_term(term: Field) -> list[Condition]:
        unsupported.sift(term, "matchExpressions matchFields")
        return unsupported.each(
            (*term["matchExpressions"], *term["matchFields"]),
            lambda item: Condition(item, selector_of(unsupported.sift(item, "key operator values"))),
        )

    wanted = spec["nodeSelector"].items()
    if spec["nodeName"].text():
        wanted.append(("metadata.name", spec["nodeName"]))
    found = [Condition(field, Selector(key, "in", (field.text(),), False, "")) for key, field in wanted]
    affinity = unsupported.sift(spec["affinity"]["nodeAffinity"], f"{_MUST} {_SHOULD}")
    terms = unsupported.sift(affinity[_MUST], "nodeSelectorTerms")["nodeSelectorTerms"]
    with unsupported.part():
        found += _joined(terms, list(map(of_term, terms)))
    for item in affinity[_SHOULD]:
        for field, selector in of_term(unsupported.sift(item, "preference", "weight")["preference"]):
            found.append(Condition(field, replace(selector, favoured=True)))
    return found


def _joined(field: Field, terms: list[list[Condition]]) -> list[Condition]:
    """Any one term will do. One list says the same if they differ only in the values of one label."""
    if len(terms) < 2:
        return terms[0] if terms else []
    common = set.intersection(*({item.selector for item in term} for term in terms))
    shared = [item for item in terms[0] if item.selector in common]
    rests = [[item.selector for item in term if item.selector not in common] for term in terms]
    if not all(rests):
        return shared
    first = rests[0][0]
    if any(rest[1:] or (rest[0].key, rest[0].operator) != (first.key, "in") for rest in rests):
        raise refusal(field, "all of a job's selectors must match, so join the terms into one with In")
    values = dict.fromkeys(value for rest in rests for value in rest[0].values)
    return [*shared, Condition(field, replace(first, values=tuple(values)))]


def selector_for(condition: Condition, unsupported: Unsupported) -> str:
    field, selector = condition
    key = _LABELS.get(selector.key, selector.key)
    if "/" in key and not selector.favoured and selector.operator not in ("notin", "absent"):
        unsupported.change(field, "the job waits for a node whose owner gave it this --label")
    return selector_text(field, replace(selector, key=key))


def placement_of(spec: Field, unsupported: Unsupported) -> str:
    affinity = unsupported.sift(spec["affinity"], "nodeAffinity podAffinity podAntiAffinity")
    refused = {_MUST: "a task is placed without regard to other jobs, so choose its node with nodeSelector"}
    unsupported.sift(affinity["podAffinity"], "", _SHOULD, refused)
    apart = [f for f in (affinity["podAntiAffinity"], spec["topologySpreadConstraints"]) if not f.is_empty()]
    for field in apart:
        unsupported.change(field, "the job's tasks are spread over nodes, but may still share one")
    return "spread" if apart else ""

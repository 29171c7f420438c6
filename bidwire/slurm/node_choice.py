"""Turns --partition, --constraint, --nodelist and --exclude into selectors on the nodes' labels."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.lists import hosts_in
from bidwire_shared.model.resources import model_matches
from bidwire_shared.model.selectors import Operator, Selector, write_selector
from bidwire_shared.protocol.node_views import NodeView

_ALL_POOLS = "all"
_FEATURES = re.compile(r"[^\s&|,()\[\]*!]+|\S")


def default_partition(nodes: Iterable[NodeView]) -> str:
    """A job that names none may run in any pool."""
    pools = {node.pool for node in nodes}
    return pools.pop() if len(pools) == 1 else _ALL_POOLS


def named_pools(options: Mapping[str, Option], pools: Iterable[str]) -> list[str]:
    """Those of the partitions that are pools here. Any other is another cluster's."""
    named = options["partition"].value.split(",") if "partition" in options else []
    return [pool for pool in pools if pool in named]


def selector(key: str, operator: Operator, values: Iterable[str] = ()) -> Selector:
    return Selector(key, operator, tuple(values), False, "")


def write_selectors(selectors: Iterable[Selector]) -> str:
    return ", ".join(map(write_selector, selectors))


def selectors_of(
    options: Mapping[str, Option], nodes: Sequence[NodeView], pools: Iterable[str], strict: bool
) -> Iterator[Selector]:
    """If `strict`, what none of the nodes has is refused. Otherwise the job would wait for one that has."""
    if named := named_pools(options, pools):
        yield selector("pool", "in", named)
    if (option := options.get("nodelist")) and (hosts := hosts_in(option.value)):
        if strict and (unknown := set(hosts) - {node.name for node in nodes}):
            raise option.refusal(
                f"there is no node {min(unknown)}: see `bidwire nodes`, or override it with --select"
            )
        # With more nodes than it names, Slurm takes those and any others.
        if "nodes" in options and int(options["nodes"].value.partition("-")[0]) > len(set(hosts)):
            raise option.refusal("name all of the job's nodes, or none")
        yield selector("name", "in", hosts)
    if (option := options.get("exclude")) and (hosts := hosts_in(option.value)):
        yield selector("name", "notin", hosts)
    if (option := options.get("constraint")) and option.value.strip():
        yield from _with_features(option, nodes, strict)


def _with_features(option: Option, nodes: Sequence[NodeView], strict: bool) -> Iterator[Selector]:
    words = _FEATURES.findall(option.value)
    if "*" in words or "!" in words:
        raise option.refusal("a job's nodes all meet one condition: join its features with & and |")
    choices = _choices(words[::-1], option)
    if names := [node.name for node in nodes if any(all(_has(node, it) for it in each) for each in choices)]:
        yield selector("name", "in", names)
    elif strict:
        raise option.refusal(
            f"no node has such a label or GPU model: mark those that do with `bidwire label NODE"
            f" {choices[0][0]}=yes`, or override it with `bidwire submit --select ''`"
        )
    else:
        yield from (selector(feature, "exists") for feature in choices[0])


def _choices(rest: list[str], option: Option, closing: str = "") -> list[list[str]]:
    """The sets of features that will do. As in Slurm, & and | go from left to right."""
    found: list[list[str]] = []
    operator = "|"
    while rest and len(found) < 1000 and len(rest) < 500:
        word = rest.pop()
        if word in "&|,)]":
            break
        these = _choices(rest, option, ")" if word == "(" else "]") if word in "([" else [[word]]
        found = found + these if operator == "|" else [first + second for first in found for second in these]
        if (operator := rest.pop() if rest else "") == closing:
            return found
        if operator not in ("&", "|", ","):
            break
    raise option.refusal("write features with & and | between them, as in a100|h100")


def _has(node: NodeView, feature: str) -> bool:
    is_label = feature in node.labels or feature in node.labels.values()
    return is_label or any(model_matches(feature, gpu.model) for gpu in node.gpus)

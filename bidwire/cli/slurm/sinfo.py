"""sinfo: lists the pools as partitions, with their nodes."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bidwire.cli.slurm.columns import Cell, Column, Format, lines, long_format, short_format
from bidwire.cli.slurm.session import listed, show, with_client
from bidwire.slurm.node_choice import default_partition
from bidwire.slurm.runtime.arguments import Grammar, by_name
from bidwire.slurm.runtime.lists import hosts_in
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.protocol.node_views import NodeView

USAGE = "sinfo [OPTIONS]"
GRAMMAR = Grammar("""
    -a,all -M,clusters= -e,exact -o,format= -O,Format= -R,list-reasons local -l,long -N,Node noconvert
    -h,noheader -n,nodes= -p,partition= -t,states= -s,summarize
""")
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}


class Group(NamedTuple):
    partition: str
    is_default: bool
    nodes: list[NodeView]


def node_state(node: NodeView) -> str:
    if node.state == "lost" or not node.connected:
        return "down"
    if node.state == "draining" or node.suspended:
        return "draining" if node.running else "drained"
    return "idle" if not node.running else "mixed" if node.free.cpu_milli >= 1000 else "allocated"


def node_gres(node: NodeView, *, used: bool = False) -> str:
    counts: Counter[str] = Counter()
    for gpu in node.gpus:
        counts[gpu.model.replace(" ", "_")] += not used or gpu.free_milli < 1000
    return ",".join(f"gpu:{model}:{count}" for model, count in counts.items()) or "(null)"


def node_features(node: NodeView) -> str:
    return ",".join(
        value if value not in ("", "yes", "true") else key
        for key, value in node.labels.items()
        if key not in ("name", "pool")
    )


def partitions(nodes: list[NodeView]) -> list[Group]:
    default = default_partition(nodes)
    pools = sorted({node.pool for node in nodes} - {default})
    return [
        Group(default, True, nodes),
        *(Group(pool, False, [n for n in nodes if n.pool == pool]) for pool in pools),
    ]


def _short_state(node: NodeView) -> str:
    return _SHORT_STATES.get(node_state(node), node_state(node))


def _reason(node: NodeView) -> str:
    return node.suspended or {"down": "Not responding", "drain": "drained", "drng": "drained"}.get(
        _short_state(node), "none"
    )


def _node_counts(group: Group) -> list[int]:
    states = Counter(map(node_state, group.nodes))
    busy = states["mixed"] + states["allocated"]
    return [busy, states["idle"], len(group.nodes) - busy - states["idle"], len(group.nodes)]


def _cpu_counts(group: Group) -> list[int]:
    total = sum(node.total.cpu_milli // 1000 for node in group.nodes)
    free = {node.name: max(node.free.cpu_milli, 0) // 1000 for node in group.nodes}
    idle = sum(free[node.name] for node in group.nodes if node_state(node) in ("idle", "mixed"))
    return [total - sum(free.values()), idle, sum(free.values()) - idle, total]


def _joined(counts: Iterable[int]) -> str:
    return "/".join(map(str, counts))


def _of_each(value: Callable[[NodeView], object]) -> Callable[[Group], object]:
    return lambda group: value(group.nodes[0]) if group.nodes else "n/a"


# Nodes share a line if they agree in those of these that are shown.
_OF_A_NODE = [
    Column("c", "CPUs", "CPUS", _of_each(lambda node: node.total.cpu_milli // 1000)),
    Column("d", "Disk", "TMP_DISK", _of_each(lambda node: node.total.disk_bytes >> 20)),
    Column("e", "FreeMem", "FREE_MEM", _of_each(lambda node: node.free.memory_bytes >> 20)),
    Column("E", "Reason", "REASON", _of_each(_reason)),
    Column("f", "Features", "AVAIL_FEATURES", _of_each(node_features)),
    Column("G", "Gres", "GRES", _of_each(node_gres)),
    Column("", "GresUsed", "GRES_USED", _of_each(lambda node: node_gres(node, used=True))),
    Column("m", "Memory", "MEMORY", _of_each(lambda node: node.total.memory_bytes >> 20)),
    Column("n", "NodeHost", "HOSTNAMES", _of_each(lambda node: node.name)),
    Column("t", "StateCompact", "STATE", _of_each(_short_state)),
    Column("T", "StateLong", "STATE", _of_each(node_state)),
]
_COLUMNS: list[Column[Group]] = [
    *_OF_A_NODE,
    Column("a", "Available", "AVAIL", lambda _: "up"),
    Column("A", "NodeAI", "NODES(A/I)", lambda group: _joined(_node_counts(group)[:2])),
    Column("C", "CPUsState", "CPUS(A/I/O/T)", lambda group: _joined(_cpu_counts(group))),
    Column("D", "Nodes", "NODES", lambda group: len(group.nodes)),
    Column("F", "NodeAIOT", "NODES(A/I/O/T)", lambda group: _joined(_node_counts(group))),
    Column("l", "Time", "TIMELIMIT", lambda _: "infinite"),
    Column("N", "NodeList", "NODELIST", lambda group: ",".join(node.name for node in group.nodes)),
    Column("P", "Partition", "PARTITION", lambda group: group.partition + "*" * group.is_default),
    Column("R", "PartitionName", "PARTITION", lambda group: group.partition),
]


def main(arguments: list[str]) -> int:
    given, others = GRAMMAR.read_argv(arguments, anywhere=True)
    if others:
        raise Refusal(f"{others[0]!r} is not an option: name nodes with -n")
    options, nodes = by_name(given), with_client(lambda client: client.nodes())
    if "Format" in options:
        form = long_format(options["Format"].value, _COLUMNS)
    else:
        form = short_format(
            options["format"].value if "format" in options else _usual(options, nodes), _COLUMNS
        )
    names = hosts_in(options["nodes"].value) if "nodes" in options else None
    states, wanted = set(map(str.lower, listed(given, "states"))), listed(given, "partition")
    groups = [group for group in partitions(nodes) if not wanted or group.partition in wanted]
    if not wanted and not any(isinstance(part, Cell) and part.column.title == "PARTITION" for part in form):
        groups = groups[:1]

    def is_shown(node: NodeView) -> bool:
        in_state = (
            not states or "all" in states or not states.isdisjoint((node_state(node), _short_state(node)))
        )
        return (
            in_state
            and (names is None or node.name in names)
            and ("list-reasons" not in options or _reason(node) != "none")
        )

    rows = [row for group in groups for row in _split(group, is_shown, form, "Node" in options)]
    if "Node" in options:
        rows.sort(key=lambda row: [node.name for node in row.nodes])
    with_header = "noheader" not in options
    show([time.ctime()] * (with_header and "long" in options) + list(lines(form, rows, with_header)))
    return 0


def _usual(options: Iterable[str], nodes: list[NodeView]) -> str:
    name = f"%{max([8, *(len(node.name) for node in nodes)])}N"
    partition = f"%{max([9, *(len(node.pool) + 1 for node in nodes)])}P"
    if "list-reasons" in options:
        return "%20E %N"
    if "summarize" in options:
        return f"{partition} %.5a %.10l %.16F %N"
    if "Node" in options:
        return f"{name} %.6D {partition} " + ("%.11T %.4c %.8m %.8d %20E" if "long" in options else "%6t")
    return (
        os.environ.get("SINFO_FORMAT")
        or f"{partition} %.5a %.10l %.6D {'%.11T' if 'long' in options else '%.6t'} %N"
    )


def _split(
    group: Group, is_shown: Callable[[NodeView], bool], form: Format[Group], by_node: bool
) -> list[Group]:
    shown = [part.column for part in form if isinstance(part, Cell) and part.column in _OF_A_NODE]
    alike: dict[object, list[NodeView]] = {}
    for node in filter(is_shown, group.nodes):
        alone = group._replace(nodes=[node])
        alike.setdefault(node.name if by_node else tuple(each.value(alone) for each in shown), []).append(
            node
        )
    # A cluster that has no node yet still has its default partition.
    return [group._replace(nodes=nodes) for nodes in alike.values()] if group.nodes else [group]

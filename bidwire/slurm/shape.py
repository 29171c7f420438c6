"""Works out how many nodes a script's job has, and what it takes of each. All of them get the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bidwire.slurm.runtime import values
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.lists import hosts_in, spread
from bidwire.slurm.units import mebibytes
from bidwire_shared.model.job import MAX_TASK_NODES
from bidwire_shared.model.resources import WHOLE_GPU, model_matches
from bidwire_shared.protocol.node_views import NodeView

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


class Shape(NamedTuple):
    """`tasks` is 0 unless it was asked for. The amounts are each node's, and no `memory_mib` is no limit."""

    nodes: int
    tasks: int
    tasks_by_node: list[int]
    cpus: int
    memory_mib: int
    gpus: int
    gpu_model: str

    def fits(self, node: NodeView) -> bool:
        suitable = sum(not self.gpu_model or model_matches(self.gpu_model, gpu.model) for gpu in node.gpus)
        has_room = (
            self.cpus * 1000 <= node.total.cpu_milli and self.memory_mib << 20 <= node.total.memory_bytes
        )
        return has_room and self.gpus <= suitable


def shape_of(options: Mapping[str, Option], nodes: Sequence[NodeView]) -> Shape:
    """On the fewest nodes that the options allow and that `nodes` can hold. Without any, on the fewest."""
    least, most = _node_range(options)
    shapes = (_on(count, options) for count in range(least, min(most, len(nodes)) + 1))
    return next((each for each in shapes if sum(map(each.fits, nodes)) >= each.nodes), None) or _on(
        least, options
    )


def whole_nodes(shape: Shape, nodes: Sequence[NodeView]) -> tuple[Shape, list[NodeView]]:
    """For --exclusive: the shape that fills the commonest kind of node that will do, and those nodes."""
    kinds: dict[tuple[int, int], list[NodeView]] = {}
    for node in filter(shape.fits, nodes):
        kinds.setdefault((node.total.gpu_milli // WHOLE_GPU, node.total.cpu_milli // 1000), []).append(node)
    if not kinds:
        return shape, []
    gpus, cpus = min(kinds, key=lambda kind: (-len(kinds[kind]), kind))
    return shape._replace(cpus=cpus, gpus=gpus), kinds[gpus, cpus]


def _number(options: Mapping[str, Option], name: str) -> int:
    return options[name].number(1, 10**6) if name in options else 0


def _asked_tasks(options: Mapping[str, Option]) -> int:
    asked = values.gpu_request(options)
    by_gpus = asked.in_all.number // asked.per_task.number if asked.per_task.number else 0
    return _number(options, "ntasks") or by_gpus or _number(options, "ntasks-per-gpu") * asked.in_all.number


def _node_range(options: Mapping[str, Option]) -> tuple[int, int]:
    asked, tasks = values.gpu_request(options), _asked_tasks(options)
    per_node = _number(options, "ntasks-per-node")
    needed = -(-tasks // per_node) if per_node else 1
    if asked.per_node.number:
        needed = max(needed, -(-asked.in_all.number // asked.per_node.number))
    if "nodes" in options:
        least, most = values.node_range(options["nodes"])
        if needed > most:
            raise options["nodes"].refusal(f"what the other options ask for takes {needed} nodes")
        least, most = min(max(least, needed), tasks or most), min(most, tasks or most)
    elif "nodelist" in options:
        least = most = max(
            min(len(set(hosts_in(options["nodelist"].value))), tasks or MAX_TASK_NODES), needed, 1
        )
    else:
        least = max(needed, 1)
        most = least if per_node or asked.per_node.number else max(tasks or asked.in_all.number, 1)
    if least > MAX_TASK_NODES:
        cause = next(options[name] for name in ("nodes", "nodelist", "ntasks", "gpus") if name in options)
        raise cause.refusal(f"a job has at most {MAX_TASK_NODES} nodes")
    return least, min(most, MAX_TASK_NODES)


def _on(nodes: int, options: Mapping[str, Option]) -> Shape:
    asked = values.gpu_request(options)
    per_node, per_gpu = _number(options, "ntasks-per-node"), _number(options, "ntasks-per-gpu")
    tasks = _asked_tasks(options) or per_node * nodes or per_gpu * asked.per_node.number * nodes
    by_node = [per_node] * nodes if per_node else spread(tasks or nodes, nodes)
    gpus = max(
        asked.per_node.number,
        -(-asked.in_all.number // nodes),
        asked.per_task.number * by_node[0],
        -(-by_node[0] // per_gpu) if per_gpu else 0,
    )
    if "cpus-per-gpu" in options and "cpus-per-task" in options:
        raise options["cpus-per-gpu"].refusal("it cannot go with --cpus-per-task: keep one")
    cpus = max(
        (1 if "overcommit" in options else by_node[0]) * (values.cpus_per_task(options) or 1),
        _number(options, "cpus-per-gpu") * gpus,
        _number(options, "mincpus"),
    )
    sizes = zip(MEMORY_OPTIONS, (1, cpus, gpus), strict=True)
    memory = sum(mebibytes(options[name]) * times for name, times in sizes if name in options)
    model = next((each.model for each in asked if each.model), "") if gpus else ""
    return Shape(nodes, tasks, by_node, cpus, memory, gpus, model)

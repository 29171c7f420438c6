"""What a script's job needs of which nodes, given what is known of the cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from bidwire.jobfile.fields import Settings
from bidwire.slurm.job_options import Options, text
from bidwire.slurm.node_choice import default_partition, named_pools, selector, selectors_of, write_selectors
from bidwire.slurm.runtime.options import IDLE
from bidwire.slurm.shape import Shape, shape_of, whole_nodes
from bidwire_shared.protocol.node_views import NodeView


class Cluster(NamedTuple):
    """What is known of it. A dry run may know nothing, and is not `binding`."""

    nodes: Sequence[NodeView] = ()
    pools: Sequence[str] = ()
    binding: bool = False


def needs(options: Options, flags: Settings, cluster: Cluster, notes: list[str]) -> tuple[Shape, Settings]:
    is_overridden = "select" in flags
    shape = shape_of(options, ())
    strict = cluster.binding and bool(cluster.nodes)
    selectors = [] if is_overridden else list(selectors_of(options, cluster.nodes, cluster.pools, strict))
    nodes = [node for node in cluster.nodes if all(each.matches(node.labels) for each in selectors)]
    if not flags.get("resources"):
        shape = shape_of(options, nodes)
    if "exclusive" in options and not text(options, "exclusive").startswith(("user", "mcs")):
        shape, whole = whole_nodes(shape, nodes)
        if cluster.binding and not cluster.nodes:
            raise options["exclusive"].refusal("the cluster has no node yet: ask for CPUs and GPUs by number")
        if not whole:
            notes.append("--exclusive takes all of a node that fits the job, and none is known yet")
        elif len(whole) < len(nodes):
            selectors.append(selector("name", "in", [node.name for node in whole]))
    resources = {"cpu_milli": shape.cpus * 1000, "memory_bytes": shape.memory_mib << 20}
    resources |= {"gpu_milli": shape.gpus * 1000} | flags.get("resources", {})
    models = {"gpu_models": (shape.gpu_model,)} if shape.gpu_model and resources["gpu_milli"] else {}
    settings = {"resources": models | resources, "select": write_selectors(selectors), "nodes": shape.nodes}
    return shape, settings | {"only_rank_0": shape.nodes > 1 or None}


def idle_options(options: Options, cluster: Cluster) -> list[str]:
    """Those that change nothing on this cluster."""
    idle = [f"--{name}" for name in options if name in IDLE]
    if text(options, "exclusive").startswith(("user", "mcs")):
        idle.append(f"--exclusive={text(options, 'exclusive')}")
    partition = text(options, "partition")
    if (
        partition
        and partition != default_partition(cluster.nodes)
        and not named_pools(options, cluster.pools)
    ):
        idle.append(
            f"--partition (no pool is named {partition})"
            if cluster.pools
            else "--partition (unless it is a pool)"
        )
    return idle

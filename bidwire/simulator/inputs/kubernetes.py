"""Turns Kubernetes objects into nodes, and into a job for each pod that they would run."""

import difflib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from bidwire.manifests.field import Field, File
from bidwire.manifests.gpus import MODEL_LABELS, devices_of
from bidwire.manifests.kubernetes import need_of, objects
from bidwire.simulator.inputs.affinity import UNSCHEDULABLE, Affinity, affinity_of
from bidwire.simulator.inputs.local_storage import node_volumes, pod_volumes
from bidwire.simulator.trace import MAX_JOBS, MAX_NODES, Taint, TraceJob, TraceNode, read_text
from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Resources, share_of
from bidwire_shared.model.units import quoted
from bidwire_shared.wire import MAX_AMOUNT

SUFFIXES = (".yaml", ".yml", ".json")
REPLICATED = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")
WORKLOADS = ("Pod", "Job", "CronJob", *REPLICATED, "DaemonSet")
_KINDS = {kind.lower(): kind for kind in ("Node", *WORKLOADS)}
# How alike a word has to be to count as a slip. Real kinds, such as DeploymentConfig, are less so.
_SLIP = 0.85


def read_nodes(path: Path) -> list[TraceNode]:
    nodes: dict[str, TraceNode] = {}
    for kind, item, file in _read_objects(path):
        if kind != "Node":
            continue
        node = _node(item, file.parent)
        if node.name in nodes:
            raise item["metadata"]["name"].error(f"there is already a node {quoted(node.name)}")
        if len(nodes) == MAX_NODES:
            raise item.error(f"there are more nodes than the limit of {MAX_NODES:,}")
        nodes[node.name] = node
    return list(nodes.values())


def _name(item: Field) -> str:
    metadata = item["metadata"]
    if not (name := metadata["name"].text() or metadata["generateName"].text()):
        raise metadata["name"].error("the name is missing: give one")
    return name


def _node(item: Field, folder: Path) -> TraceNode:
    room = item["status"]["allocatable"] or item["status"]["capacity"]
    for resource in ("cpu", "memory"):
        if not room[resource]:
            raise room[resource].error("a Node needs cpu and memory in status.allocatable or status.capacity")
    labels = item["metadata"]["labels"].texts()
    model = next((labels[label] for label in MODEL_LABELS if label in labels), "")
    disk = room["ephemeral-storage"]
    volumes = node_volumes(item, _name(item), folder)
    hardware = Hardware(
        int(room["cpu"].quantity(MAX_AMOUNT // 1000) * 1000),
        int(room["memory"].quantity(MAX_AMOUNT)),
        int(disk.quantity(MAX_AMOUNT)) if disk else MAX_AMOUNT,
        devices_of(room, item["metadata"]["labels"], model),
        tuple(volumes.values()),
    )
    taints = [Taint(t["key"].text(), t["value"].text(), t["effect"].text()) for t in item["spec"]["taints"]]
    if item["spec"]["unschedulable"].flag():
        taints.append(UNSCHEDULABLE)
    firm = tuple(taint for taint in taints if taint.effect != "PreferNoSchedule")
    return TraceNode(_name(item), hardware, labels, firm, volume_ids=tuple(volumes))


def read_jobs(path: Path, nodes: Sequence[TraceNode]) -> list[TraceJob]:
    """Pods that have their node, as a DaemonSet's do, come first. The others keep their order."""

    @cache
    def allowed(affinity: Affinity) -> frozenset[str]:
        return affinity.among(nodes)

    @cache
    def estimate(need: Resources) -> int:
        """What the job would take of the cluster's average card."""
        if not need.gpu_memory_bytes or need.gpu_milli >= WHOLE_GPU:
            return 0
        shares = [share for node in nodes for gpu in node.hardware.gpus if (share := share_of(gpu, need))]
        return sum(shares) // len(shares) if shares else WHOLE_GPU

    names = {node.name for node in nodes}
    bound: list[TraceJob] = []
    free: list[TraceJob] = []
    for kind, item in _workloads(path):
        spec = item["spec"]["jobTemplate"]["spec"] if kind == "CronJob" else item["spec"]
        pod = item if kind == "Pod" else spec["template"]
        name = "/".join(filter(None, (item["metadata"]["namespace"].text(), _name(item))))
        need = replace(need_of(pod), volumes=pod_volumes(pod, spec["volumeClaimTemplates"]))
        suited = allowed(affinity_of(pod["spec"], daemon=kind == "DaemonSet"))
        if kind == "DaemonSet":
            bound += [
                TraceJob(f"{name}-{n.name}", need, frozenset({n.name}), gpu_estimate=estimate(need))
                for n in nodes
                if n.name in suited
            ]
        else:
            # A dump of one cluster may be tried on another, whose nodes have other names.
            home = pod["spec"]["nodeName"].text()
            group = "" if kind == "Pod" else f"{kind}/{name}"
            job = TraceJob(
                name,
                need,
                None if len(suited) == len(nodes) else suited,
                group=group,
                gpu_estimate=estimate(need),
            )
            jobs, job = (bound, replace(job, nodes=frozenset({home}))) if home in names else (free, job)
            jobs += (
                [job]
                if kind == "Pod"
                else [replace(job, name=f"{name}-{i}") for i in range(_pods(kind, spec))]
            )
        if len(bound) + len(free) > MAX_JOBS:
            raise item.error(f"there are more pods than the limit of {MAX_JOBS:,}")
    return bound + free


def _workloads(path: Path) -> Iterator[tuple[str, Field]]:
    """Those that run now. One whose owner is there too is counted through its owner."""
    found = [(kind, item) for kind, item, _ in _read_objects(path) if kind in WORKLOADS]
    present = {(kind, item["metadata"]["namespace"].text(), _name(item)) for kind, item in found}
    for kind, item in found:
        metadata, status = item["metadata"], item["status"]
        owners = (
            (owner["kind"].text(), metadata["namespace"].text(), owner["name"].text())
            for owner in metadata["ownerReferences"]
        )
        ended = status["phase"].text() in ("Succeeded", "Failed") or status["completionTime"]
        if present.isdisjoint(owners) and not ended and not item["spec"]["suspend"].flag():
            yield kind, item


def _pods(kind: str, spec: Field) -> int:
    if kind in REPLICATED:
        return spec["replicas"].count(MAX_JOBS, default=1)
    at_once = spec["parallelism"].count(MAX_JOBS, default=1)
    return min(at_once, spec["completions"].count(MAX_AMOUNT, default=at_once))


def _read_objects(path: Path) -> Iterator[tuple[str, Field, Path]]:
    """Each object, with its kind and its file, of a file or of all manifests in a folder and below it."""
    files = [path]
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in SUFFIXES
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
    for file in files:
        for kind, item in objects(File(str(file)), read_text(file)):
            yield _known_kind(kind, item), item, file


def _known_kind(typed: str, item: Field) -> str:
    """Other kinds are passed over, so a slip in one of ours would leave its pods or its node out unseen."""
    if not typed and item["metadata"] and (item["spec"] or item["status"]):
        raise item.error("the kind is missing: add one, such as `kind: Deployment`")
    if known := _KINDS.get(typed.lower()):
        return known
    if close := difflib.get_close_matches(typed[:100].lower(), _KINDS, 1, _SLIP):
        raise item["kind"].error(f"there is no kind {quoted(typed)}: did you mean {_KINDS[close[0]]!r}?")
    return typed

"""What `bidwire doctor` finds on the nodes. Nodes with the same trouble share a finding."""

from collections.abc import Iterator
from typing import Literal

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.node_info import BEING_EMPTIED
from bidwire_shared.model.units import format_duration, plural
from bidwire_shared.protocol.admin_views import MAX_CLOCK_OFFSET_S, SET_CLOCK, Check, Finding
from bidwire_shared.version import VERSION

_NAMED_NODES = 5
_UPGRADE = "install the same version everywhere, the head first, and run `bidwire restart` on each machine"
_Found = tuple[Check, Literal["note", "trouble"], str, str]


def node_findings(cluster: SchedulerState) -> list[Finding]:
    if not cluster.nodes:
        fix = "start one with `bidwire node`, or `bidwire invite node NAME` for another machine"
        return [Finding("nodes", "note" if cluster.config.pools else "trouble", "no node has joined", fix)]
    names: dict[_Found, list[str]] = {}
    for name in sorted(cluster.nodes):
        for found in _of_node(cluster, cluster.nodes[name]):
            names.setdefault(found, []).append(name)
    findings = [
        Finding(check, level, f"{_some(those)}: {text}", fix, those)
        for (check, level, text, fix), those in names.items()
    ]
    there = [node for node in cluster.nodes.values() if node.connected]
    gpus = sum(len(node.info.gpu_ids) - len(node.info.withheld_gpus) for node in there)
    sound: dict[Check, str] = {
        "nodes": f"{plural(len(there), 'node')} connected",
        "gpus": f"{plural(gpus, 'GPU')} on offer",
        "confinement": f"others' tasks are confined on {plural(sum(n.info.confines for n in there), 'node')}",
    }
    return findings + [Finding(check, "ok", text) for check, text in sound.items()]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_NODES:,} more" if len(names) > _NAMED_NODES else ""
    return ", ".join(names[:_NAMED_NODES]) + more


def _of_node(cluster: SchedulerState, node: NodeState) -> Iterator[_Found]:
    stored, info, own = cluster.stored(node), node.info, node.self_check
    if not node.connected:
        state = "lost" if stored.lost_at is not None else "its agent stopped" if stored.stopped else "silent"
        fix = "start `bidwire node` there and read its log, or remove it with `bidwire forget NODE`"
        yield "nodes", "note" if stored.draining else "trouble", state, fix
        return
    if stored.draining:
        yield "nodes", "note", "drained", "`bidwire resume NODE` gives it tasks again"
    if why := cluster.suspensions.describe(node):
        yield "nodes", "trouble", f"suspended {why}", "see what failed there with `bidwire status JOB`"
    if info.version != VERSION:
        yield "versions", "trouble", f"runs {info.version}, and the head {VERSION}", _UPGRADE
    if own and abs(offset_s := node.clock_offset_s) > MAX_CLOCK_OFFSET_S:
        offset = f"{format_duration(round(abs(offset_s)))} {'ahead of' if offset_s > 0 else 'behind'}"
        yield "clocks", "trouble", f"its clock is {offset} the head's", SET_CLOCK
    if own and own.disk:
        yield "disks", "trouble", own.disk, "free or mend the disk of its state folder"
    for at, why in info.withheld_volumes.items():
        text = f"the volume {info.volume_ids[at]} is not on offer: {why}"
        if why == BEING_EMPTIED:
            yield "disks", "note", text, ""
        else:
            yield "disks", "trouble", text, "mount or mend its disk, or start the node without that --volume"
    if own and own.gpus:
        yield "gpus", "trouble", own.gpus, "run nvidia-smi there. With no GPU to offer, use --gpus none"
    else:
        for reason in set(info.withheld_gpus.values()):
            yield "gpus", "note", f"a GPU is not on offer: {reason}", ""
    if info.trusts:
        trusted = "everyone" if "*" in info.trusts else ", ".join(info.trusts)
        yield "confinement", "note", f"runs the tasks of {trusted} unconfined (--trust)", ""
    elif not info.confines and "process" in (info.features.engines or ()):
        fix = "mend that, or start the node with --trust NAME to run that client's tasks unconfined"
        yield "confinement", "trouble", info.cannot_confine or "it is too old to confine tasks", fix

"""Ranks a node by whether its volumes, all empty, could hold those of one task."""

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, SUITED, Demand, History, RankerResult
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.units import exact_size, format_size
from bidwire_shared.model.volumes import VolumeKind, lacking_kinds


def rank_volumes(demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    requests, volumes = demand.resources.volumes, info.hardware.volumes
    if not requests:
        return RankerResult(NEUTRAL, "the job asks for no volume")
    lacks = [
        _lack(
            kind,
            [request.size_bytes for request in requests if request.kind == kind],
            [volume.size_bytes for volume in volumes if volume.kind == kind],
        )
        for kind in lacking_kinds(volumes, requests)
    ]
    if lacks:
        return RankerResult(EXCLUDED, " and ".join(lacks), "ask for less, or give a node one with --volume")
    return RankerResult(SUITED, "the node's volumes can hold a task's")


def _lack(kind: VolumeKind, wanted: list[int], held: list[int]) -> str:
    # Never "needs 1GiB, has 1GiB".
    is_clear = len(sizes := {*wanted, *held}) == len(set(map(format_size, sizes)))
    write = format_size if is_clear else exact_size
    needs, has = (" + ".join(map(write, sorted(each, reverse=True))) for each in (wanted, held))
    what = f"{kind} volumes" if len(wanted) > 1 else f"{'a' if kind == 'shared' else 'an'} {kind} volume"
    return f"a task needs {what} of {needs} but the node has {has or 'none'}"

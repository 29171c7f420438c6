"""Reads the machines that could be bought: a nodes file that may have prices."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from bidwire.simulator import inputs
from bidwire.simulator.inputs.table_file import Row, read_rows
from bidwire.simulator.inputs.trace_csv import MIB
from bidwire.simulator.trace import TraceNode
from bidwire_shared.errors import InputError
from bidwire_shared.model.node_description import parse_labels
from bidwire_shared.model.resources import Device, model_matches
from bidwire_shared.model.units import parse_size, quoted
from bidwire_shared.model.volumes import KINDS, MAX_VOLUMES, Volume
from bidwire_shared.wire import MAX_AMOUNT

Value = TypeVar("Value")

MAX_CANDIDATES = 100
_MAX_PRICE = 10**12
# A machine that joins a cluster is taken to have these as all of its nodes do.
_USUAL_LABELS = ("pool", "os", "arch")


class Candidate(NamedTuple):
    node: TraceNode
    price: Decimal | None = None

    def cost(self, number: int) -> int | float | None:
        if self.price is None:
            return None
        return int(total) if (total := self.price * number) == int(total) else float(total)

    def added_to(self, nodes: Sequence[TraceNode], number: int) -> list[TraceNode]:
        taken, names = {node.name for node in nodes}, (f"{self.node.name}-{n}" for n in count(1))
        free = (name for name in names if name not in taken)
        return [*nodes, *(replace(self.node, name=name) for name in islice(free, number))]


def read_candidates(path: Path, cluster: Sequence[TraceNode]) -> list[Candidate]:
    nodes = inputs.read_nodes(path)
    if len(nodes) > MAX_CANDIDATES:
        raise InputError(
            f"{path} has more candidates than the limit of {MAX_CANDIDATES}: keep one of each kind"
        )
    if inputs.has_manifests(path):
        found = [Candidate(node, _labelled_price(path, node)) for node in nodes]
    else:
        rows = read_rows(path, ("sn", "cpu_milli", "memory_mib", "gpu"), MAX_CANDIDATES)
        found = [_from_row(node, row) for node, row in zip(nodes, rows, strict=True)]
    return [Candidate(_like(cluster, node), price) for node, price in found]


def _labelled_price(path: Path, node: TraceNode) -> Decimal | None:
    if (text := node.labels.get("price")) is None:
        return None
    if not text.replace(".", "", 1).isdecimal() or Decimal(text) > _MAX_PRICE:
        raise InputError(f"{path}: the price of {quoted(node.name)} is {quoted(text)}: write a plain number")
    return Decimal(text)


def _from_row(node: TraceNode, row: Row) -> Candidate:
    def size(column: str, otherwise: int) -> int:
        return row.count(column, MAX_AMOUNT // MIB) * MIB if row.given(column) else otherwise

    gpus = tuple(
        replace(gpu, memory_bytes=size("gpu_memory_mib", gpu.memory_bytes)) for gpu in node.hardware.gpus
    )
    volumes = _cell(row, "volumes", _volumes)
    hardware = replace(node.hardware, disk_bytes=size("disk_mib", 0), gpus=gpus, volumes=volumes)
    labels = _cell(row, "labels", parse_labels)
    labels |= {"pool": row.text("pool")} if row.given("pool") else {}
    price = row.amount("price", _MAX_PRICE) if row.given("price") else None
    return Candidate(replace(node, hardware=hardware, labels=labels), price)


def _cell(row: Row, column: str, parse: Callable[[list[str]], Value]) -> Value:
    """One that has a list."""
    items = re.split("[,;|]", row.text(column)) if row.given(column) else []
    try:
        return parse([item.strip() for item in items if item.strip()])
    except InputError as error:
        raise row.error(column, str(error)) from None


def _volumes(items: list[str]) -> tuple[Volume, ...]:
    if len(items) > MAX_VOLUMES:
        raise InputError(f"there are more volumes than the limit of {MAX_VOLUMES}")
    volumes = []
    for item in items:
        typed, _, size = item.partition("=")
        if not (kind := next((kind for kind in KINDS if kind == typed.strip().lower()), None)):
            raise InputError(f"{quoted(item)} is not a volume: write shared=2TB, ssd=1TB or hdd=8TB")
        volumes.append(Volume(kind, parse_size(size)))
    return tuple(volumes)


def _like(cluster: Sequence[TraceNode], node: TraceNode) -> TraceNode:
    """What the file leaves unsaid is as in the cluster, or no job that asks for disk would fit."""
    cards = {gpu for each in cluster for gpu in each.hardware.gpus if gpu.memory_bytes}

    def with_memory(gpu: Device) -> Device:
        alike = (card.memory_bytes for card in cards if gpu.model and model_matches(gpu.model, card.model))
        return gpu if gpu.memory_bytes else replace(gpu, memory_bytes=min(alike, default=0))

    disk_bytes = node.hardware.disk_bytes or max(each.hardware.disk_bytes for each in cluster)
    hardware = replace(node.hardware, disk_bytes=disk_bytes, gpus=tuple(map(with_memory, node.hardware.gpus)))
    usual = {
        key: value
        for key, value in cluster[0].labels.items()
        if key in _USUAL_LABELS and all(each.labels.get(key) == value for each in cluster)
    }
    labels = usual | node.labels
    return replace(node, hardware=hardware, labels=labels, pool=labels.get("pool", node.pool))

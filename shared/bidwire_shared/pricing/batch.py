"""Many nodes at once, as arrays: where a task could go on each, and what the mix could then do there.

Every sum runs along one row, so a node's price is the same whatever other nodes are in the batch.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidwire_shared.model.resources import WHOLE_GPU, Device, Resources, share_of
from bidwire_shared.pricing.quote import Quote, State, gpu_part, tightest_first

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]

_MAX_STATES = 20_000
# Bounds the arrays of one step, and keeps them in the processor's cache.
_DEVICES_AT_ONCE = 2048
_LEVELS = WHOLE_GPU + 1


class Nodes(NamedTuple):
    """A row a node. `host` is free CPU, memory and disk. `free` and `kinds` have a column a device.

    Kind 0 pads the rows of smaller nodes, and has nothing free.
    """

    host: Ints
    free: Ints
    kinds: Ints

    @property
    def levels(self) -> Ints:
        """Each device's row in a table that has one for every kind and free amount."""
        return self.kinds * _LEVELS + self.free


class Moves(NamedTuple):
    """A row for each way to place the task: the node before and after, and the fall in its value."""

    before: Nodes
    after: Nodes
    loss: Floats


class BatchPolicy(ABC):
    """A policy that gives each node a value, and prices a task by the value that it takes away."""

    def __init__(self) -> None:
        self._devices: dict[Device, int] = {}
        self._rows: dict[State, bytes] = {}
        self._shares: dict[Resources, Ints] = {}

    @abstractmethod
    def meet(self, device: Device) -> None:
        """Learn of a device. It is the next kind, counting from 1."""

    @abstractmethod
    def values(self, nodes: Nodes) -> Floats:
        """What each node's room is worth."""

    @abstractmethod
    def prices(self, moves: Moves) -> Floats:
        """What each move costs. A node's cheapest wins, and of equal ones the tightest."""

    def quotes(self, need: Resources, states: Sequence[State]) -> list[Quote | None]:
        known = self._rows.get
        rows = [known(state) or self._row(state) for state in states]
        lengths = set(map(len, rows))
        if len(lengths) == 1:
            return self._quote_rows(need, rows)
        parts = {n: iter(self._quote_rows(need, [row for row in rows if len(row) == n])) for n in lengths}
        return [next(parts[len(row)]) for row in rows]

    def _row(self, state: State) -> bytes:
        """The host's room, then by device, tightest first: free, kind, index, and equal ones from here."""
        hardware, room = state
        for device in hardware.gpus:
            if device not in self._devices:
                self._devices[device] = len(self._devices) + 1
                self._shares.clear()
                self.meet(device)
        order = tightest_first(hardware, room.gpu_milli)
        free = [min(max(room.gpu_milli[i], 0), WHOLE_GPU) for i in order]
        kinds = [self._devices[hardware.gpus[i]] for i in order]
        runs, start = [0] * len(order), 0
        for place in range(len(order)):
            if free[place] != free[start] or kinds[place] != kinds[start]:
                start = place
            runs[start] += 1
        width = max(8, 1 << (len(order) - 1).bit_length())
        pad = [0] * (width - len(order))
        host = (room.cpu_milli, room.memory_bytes, room.disk_bytes)
        if len(self._rows) >= _MAX_STATES:
            self._rows.clear()
        row = struct.pack(f"{3 + 4 * width}q", *host, *free, *pad, *kinds, *pad, *order, *pad, *runs, *pad)
        self._rows[state] = row
        return row

    def _shares_by_kind(self, need: Resources) -> Ints:
        """What the task takes of each kind of device. Of one that does not suit it, more than there is."""
        if need not in self._shares:
            if len(self._shares) >= _MAX_STATES:
                self._shares.clear()
            part = gpu_part(need)
            self._shares[need] = np.array([_LEVELS, *(share_of(d, part) or _LEVELS for d in self._devices)])
        return self._shares[need]

    def _quote_rows(self, need: Resources, rows: list[bytes]) -> list[Quote | None]:
        table = np.frombuffer(b"".join(rows), dtype=np.int64).reshape(len(rows), -1)
        step = _DEVICES_AT_ONCE * 4 // table.shape[1]
        return [q for at in range(0, len(rows), step) for q in self._quote_table(need, table[at : at + step])]

    def _quote_table(self, need: Resources, table: Ints) -> list[Quote | None]:
        host = table[:, :3]
        free, kinds, order, runs = table[:, 3:].reshape(len(table), 4, -1).transpose(1, 0, 2)
        wanted = np.array((need.cpu_milli, need.memory_bytes, need.disk_bytes))
        shares = self._shares_by_kind(need)[kinds]
        node, start, taken = _choices(need.gpu_count, (host - wanted).min(axis=1) >= 0, free, shares, runs)
        quotes: list[Quote | None] = [None] * len(table)
        if not len(node):
            return quotes

        before = Nodes(host[node], free[node], kinds[node])
        after = Nodes(before.host - wanted, before.free - taken, before.kinds)
        is_first = np.ones(len(node), dtype=bool)
        is_first[1:] = node[1:] != node[:-1]
        fitting = node[is_first]
        both = (np.concatenate((new, old[is_first])) for new, old in zip(after, before, strict=True))
        values = self.values(Nodes(*both))
        loss = values[len(node) :][is_first.cumsum() - 1] - values[: len(node)]
        prices = self.prices(Moves(before, after, loss)).round(2)

        best = np.lexsort((prices, node))[is_first]
        picks: list[tuple[tuple[int, int], ...]]
        if need.gpu_count == 1:
            at = (fitting, start[best])
            picks = list(zip(zip(order[at].tolist(), shares[at].tolist(), strict=True), strict=True))
        elif need.gpu_count:
            indices = np.sort(order[fitting][taken[best] > 0].reshape(len(best), -1)).tolist()
            picks = [tuple((index, WHOLE_GPU) for index in row) for row in indices]
        else:
            picks = [()] * len(best)
        found = map(Quote, prices[best].tolist(), picks)
        for place, quote in zip(fitting.tolist(), found, strict=True):
            quotes[place] = quote
        return quotes


def _choices(
    count: int, covered: NDArray[np.bool_], free: Ints, shares: Ints, runs: Ints
) -> tuple[Ints, Ints, Ints]:
    """`device_choices` for all nodes: each choice's node, its first device, and what it takes of each."""
    if not count:
        [node] = covered.nonzero()
        return node, np.zeros_like(node), np.zeros_like(free[node])
    usable = (shares <= free) & covered[:, None]
    starts = usable & (runs >= count)
    columns = np.arange(free.shape[1])
    if count == 1:
        node, start = starts.nonzero()
        return node, start, shares[node] * (columns == start[:, None])
    starts[:, 0] |= ~starts.any(axis=1) & (usable.sum(axis=1) >= count)
    node, start = starts.nonzero()
    onward = usable[node] & (columns >= start[:, None])
    return node, start, shares[node] * (onward & (onward.cumsum(axis=1) <= count))

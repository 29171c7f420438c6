"""For many nodes at once: how many tasks of each shape would fit, and how much GPU each could use."""

from collections.abc import Sequence

import numpy as np

from bidwire_shared.model.resources import WHOLE_GPU, Device, Resources, share_of
from bidwire_shared.pricing.batch import Floats, Nodes
from bidwire_shared.pricing.quote import gpu_part

_FREE = np.arange(WHOLE_GPU + 1, dtype=np.int32)[:, None]


class Prospects:
    """Takes shapes that need GPUs. Those that want the same of GPUs share a column of the device table."""

    def __init__(self, needs: Sequence[Resources]) -> None:
        parts = {part: column for column, part in enumerate(dict.fromkeys(map(gpu_part, needs)))}
        self._parts = list(parts)
        self._columns = np.array([parts[gpu_part(need)] for need in needs], dtype=np.int64)
        self._counts = np.array([part.gpu_count for part in parts], dtype=np.float32)
        amounts = [
            [n.cpu_milli for n in needs],
            [n.memory_bytes for n in needs],
            [n.disk_bytes for n in needs],
        ]
        # A shape that needs none of something gets a speck, of which half a unit holds any number.
        self._amounts = [
            (resource, np.maximum(np.array(row, dtype=np.float32), 1e-7))
            for resource, row in enumerate(amounts)
            if any(row) or not resource
        ]
        self._table = np.zeros((WHOLE_GPU + 1, 2 * len(parts)), dtype=np.int16)

    def meet(self, device: Device) -> None:
        """Add a row for each free amount: how many of each share it holds, then itself if it holds any."""
        shares = np.array([share_of(device, part) or WHOLE_GPU + 1 for part in self._parts], dtype=np.int32)
        slots = _FREE // shares
        rows = np.hstack((slots, (slots > 0) * _FREE)).astype(np.int16)
        self._table = np.vstack((self._table, rows))

    def of(self, nodes: Nodes) -> tuple[Floats, Floats]:
        """A row a node and a column a shape: the tasks that fit together, and the free GPU open to one."""
        levels = nodes.levels.T
        # Sums over as many as 32 devices fit 16 bits, which is several times faster.
        sums = self._table.take(levels, axis=0).sum(axis=0, dtype=np.int16 if len(levels) <= 32 else np.int32)
        parts = len(self._parts)
        tasks: Floats = (sums[:, :parts].astype(np.float32) / self._counts).take(self._columns, axis=1)
        host = (nodes.host + 0.5).astype(np.float32)
        for resource, amounts in self._amounts:
            np.minimum(tasks, host[:, resource, None] / amounts, out=tasks)
        np.floor(tasks, out=tasks)
        usable: Floats = sums[:, parts:].astype(np.float32).take(self._columns, axis=1)
        usable *= tasks > 0
        return tasks, usable

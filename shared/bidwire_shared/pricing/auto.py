"""The default price on a GPU node: how much less the node is worth to the mix's tasks after this one.

Worth is in thousandths of a GPU, and has five parts: what can be packed into the gaps, how much of that
the free CPU and memory can feed, how many shapes could start at once, room for shapes that few nodes
can take, and free GPUs that are together. docs/reference/pricing.md explains each.
"""

import numpy as np

from bidwire_shared.model.resources import WHOLE_GPU, Device, Resources, share_of
from bidwire_shared.pricing.batch import BatchPolicy, Floats, Moves, Nodes
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.prospects import Prospects
from bidwire_shared.pricing.share_costs import best_fillings

# Weights of the parts, beside 1 for the gaps. They were searched for on traces and generated clusters
# together, and the optimum is flat.
FED = 2.5
OPEN = 0.3
SCARCE = 0.8
# Tasks that fill a gap tend to be the thriftier ones, so a CPU feeds a little more than the mean.
THRIFT = 1.2
SCARCITY_POWER = 1.5
LEAST_REACH = 0.005
# A gap that nothing in the mix fits keeps some worth, since the mix is only a forecast.
DOUBT = 0.1
# For each GPU of a node that has them all free.
UNTOUCHED = 10.0
# Of two nodes the emptier costs more, by this much a GPU over the cluster's GPUs. The smaller the cluster,
# the likelier that its emptiest node is the only hope of a large task.
ROOMY = 2000.0
# Once tasks want several GPUs, a node gains this much times the square of its free ones, over the cluster's
# GPUs. Small tasks then keep to the nodes that are broken already, where a small cluster has few to spare.
TOGETHER = 5000.0
SMALLEST_CLUSTER = 50
# A share that exactly fills a used GPU pays only this part, so that it does not break a free one.
EXACT_FILL = 0.1


class Auto(BatchPolicy):
    def __init__(self, mix: Mix) -> None:
        super().__init__()
        shapes = [shape for shape in mix.shapes if shape.need.gpu_count and shape.weight]
        self._prospects = Prospects([shape.need for shape in shapes])
        self._costs = {tariff.device: tariff.costs for tariff in mix.tariffs}
        gpus = max(mix.gpu_count, SMALLEST_CLUSTER)
        self._roomy = ROOMY / gpus
        self._together = TOGETHER / gpus if any(shape.need.gpu_count > 1 for shape in shapes) else 0.0
        self._largest = (max(mix.largest_cpu_milli, 1), mix.largest_gpu_count)
        self._gaps = np.zeros(WHOLE_GPU + 1, dtype=np.float32)

        weights = np.array([shape.weight for shape in shapes])
        weights /= weights.sum()
        sizes = np.array([self._size(shape.need) for shape in shapes])
        reach = np.maximum([shape.reach for shape in shapes], LEAST_REACH)
        demand = weights * sizes
        self._open = (OPEN * weights).astype(np.float32)
        self._scarce = (SCARCE * demand / demand.sum() * (reach**-SCARCITY_POWER - 1) * sizes).astype(
            np.float32
        )
        hosts = [(shape.need.cpu_milli, shape.need.memory_bytes, shape.need.disk_bytes) for shape in shapes]
        appetite = (weights[:, None] * np.array(hosts).reshape(-1, 3)).sum(axis=0)
        [self._wanted] = appetite.nonzero()
        self._feeds = THRIFT * demand.sum() / appetite[self._wanted]

    def _size(self, need: Resources) -> int:
        """A task's GPU in all. What is asked as memory is measured on the commonest device that has it."""
        shares = (share_of(device, need) for device in self._costs)
        return need.gpu_count * next(filter(None, shares), min(need.gpu_milli, WHOLE_GPU) or WHOLE_GPU)

    def meet(self, device: Device) -> None:
        self._prospects.meet(device)
        gaps = np.arange(WHOLE_GPU + 1.0)
        if costs := self._costs.get(device):
            gaps = DOUBT * gaps + (1 - DOUBT) * WHOLE_GPU * best_fillings([*costs, (WHOLE_GPU, 1)])[0]
        self._gaps = np.concatenate((self._gaps, gaps.astype(np.float32)))

    def values(self, nodes: Nodes) -> Floats:
        gaps = self._gaps[nodes.levels].sum(axis=1)
        feedable = (nodes.host[:, self._wanted] * self._feeds).min(axis=1, initial=1e12)
        # A smooth minimum: CPU has some worth even while there is enough of it for the mean task.
        fed = gaps * feedable / np.sqrt(gaps * gaps + feedable * feedable + 1e-9)
        tasks, usable = self._prospects.of(nodes)
        usable *= self._open
        tasks *= self._scarce
        usable += tasks
        whole = (nodes.free == WHOLE_GPU).sum(axis=1)
        each = UNTOUCHED * (whole == (nodes.kinds > 0).sum(axis=1)) + self._together * whole
        values: Floats = gaps + FED * fed + usable.sum(axis=1) + each * whole
        return values

    def prices(self, moves: Moves) -> Floats:
        before, after = moves.before.free, moves.after.free
        fills = ((after == 0) & (before > 0) & (before < WHOLE_GPU)).any(axis=1)
        gpus = before.sum(axis=1) / WHOLE_GPU
        most_cpu, most_gpus = self._largest
        room = gpus + most_gpus * np.minimum(moves.before.host[:, 0] / most_cpu, 1)
        # Each free GPU adds 1 in any case, so that near-ties go to the fuller node.
        prices: Floats = np.where(fills, EXACT_FILL, 1) * (moves.loss + self._roomy * room + gpus)
        return prices

"""The default price on a GPU node: how much less the node is worth to the mix's tasks after this one.

Worth is in thousandths of a GPU, and has six parts: what can be packed into the gaps, how much of that
the free CPU and memory can feed, how many shapes could start at once, room for shapes that few nodes
can take, free GPUs that are together, and untouched nodes. docs/reference/pricing.md explains each.

A small cluster is full before the mix has seen its rarer tasks, and has no second node for them. So rare
devices and large nodes have a worth before any task has asked for them.
"""

import numpy as np

from bidwire_shared.model.resources import WHOLE_GPU, Device, Resources, Room, share_of
from bidwire_shared.pricing.batch import BatchPolicy, Floats, Moves, Nodes
from bidwire_shared.pricing.mix import Mix, Tariff
from bidwire_shared.pricing.prospects import Prospects
from bidwire_shared.pricing.share_costs import best_fillings

# Weights of the parts, beside 1 for the gaps. They were searched for on traces and random clusters together,
# and the optimum is flat. Each `SMALL_` weight is added in full up to this many GPUs, and ever less above.
SMALL_CLUSTER = 64
FED, SMALL_FED = 2.5, 2.0
OPEN, SMALL_OPEN = 0.3, 0.6
SCARCE = 0.8
# Tasks that fill a gap tend to be the thriftier ones, so a CPU feeds a little more than the mean.
THRIFT = 1.2
SCARCITY_POWER = 1.5
LEAST_REACH = 0.005
# A gap that nothing in the mix fits keeps some worth, since the mix is only a forecast.
DOUBT = 0.1
# Unseen tasks may insist on any one kind of device. That is likelier the more of the demand names models, and
# likelier still for the models that it names. All three fade, since `SCARCE` speaks for those seen.
RARE, RARE_IF_ANY_NAMED, RARE_IF_NAMED = 1.1, 6.0, 10.0
# For each GPU of a node that has them all free. The second goes by the node's free CPU, steeply, since the
# largest node is the only hope of the largest task.
UNTOUCHED, SMALL_UNTOUCHED = 10.0, 350.0
UNTOUCHED_POWER = 4
# Times the square of a node's free GPUs, so that small tasks keep to the nodes that are broken already. The
# first is for as long as a task may want several, and the second goes by such tasks' part of the demand.
SMALL_TOGETHER, SMALL_TOGETHER_IF_WANTED = 150.0, 850.0
# A share that exactly fills a used GPU pays only this part, so that it does not break a free one.
EXACT_FILL = 0.1


def _rarities(mix: Mix, named: list[tuple[Resources, float]]) -> dict[Device, float]:
    """What each kind of device is worth to unseen tasks. `named` has shapes and their parts of demand."""

    def rarity(tariffs: list[Tariff]) -> float:
        return 1 / max(sum(tariff.reach for tariff in tariffs), LEAST_REACH) - 1

    any_kind = (RARE + RARE_IF_ANY_NAMED * sum(part for _, part in named)) / max(len(mix.tariffs), 1)
    worths = {tariff.device: any_kind * rarity([tariff]) for tariff in mix.tariffs}
    for need, part in named:
        suitable = [tariff for tariff in mix.tariffs if share_of(tariff.device, need)]
        worth = RARE_IF_NAMED * part * rarity(suitable)
        for tariff in suitable:
            worths[tariff.device] += worth
    return {device: mix.unseen * worth for device, worth in worths.items()}


class Auto(BatchPolicy):
    def __init__(self, mix: Mix) -> None:
        super().__init__()
        shapes = [shape for shape in mix.shapes if shape.need.gpu_count and shape.weight]
        self._prospects = Prospects([shape.need for shape in shapes])
        self._tariffs = {tariff.device: tariff for tariff in mix.tariffs}
        # A row for each kind of device and free amount. `meet` names the columns.
        self._table = np.zeros((WHOLE_GPU + 1, 4), dtype=np.float32)
        small = SMALL_CLUSTER / max(mix.gpu_count, SMALL_CLUSTER)

        weights = np.array([shape.weight for shape in shapes])
        weights /= weights.sum()
        sizes = np.array([self._size(shape.need) for shape in shapes])
        reach = np.maximum([shape.reach for shape in shapes], LEAST_REACH)
        demand = weights * sizes
        self._open = ((OPEN + small * SMALL_OPEN) * weights).astype(np.float32)
        self._scarce = (SCARCE * demand / demand.sum() * (reach**-SCARCITY_POWER - 1) * sizes).astype(
            np.float32
        )
        hosts = [(shape.need.cpu_milli, shape.need.memory_bytes, shape.need.disk_bytes) for shape in shapes]
        appetite = (weights[:, None] * np.array(hosts).reshape(-1, 3)).sum(axis=0)
        [self._wanted] = appetite.nonzero()
        self._feeds = THRIFT * demand.sum() / appetite[self._wanted]

        parts = list(zip(shapes, (demand / demand.sum()).tolist(), strict=True))
        named = [(shape.need, part) for shape, part in parts if shape.need.gpu_models]
        several = sum(part for shape, part in parts if shape.need.gpu_count > 1)
        self._doubt = DOUBT + (1 - DOUBT) * mix.unseen
        self._fed = FED + small * SMALL_FED
        self._rare = _rarities(mix, named)
        self._together = small * (
            SMALL_TOGETHER * (1 if several else mix.unseen) + SMALL_TOGETHER_IF_WANTED * several
        )
        self._most_cpu = float(max(mix.largest_gpu_node_cpu_milli, 1))
        self._untouched = small * SMALL_UNTOUCHED / self._most_cpu**UNTOUCHED_POWER

    def _size(self, need: Resources) -> int:
        """A task's GPU in all. What is asked as memory is measured on the commonest device that has it."""
        shares = (share_of(device, need) for device in self._tariffs)
        return need.gpu_count * next(filter(None, shares), min(need.gpu_milli, WHOLE_GPU) or WHOLE_GPU)

    def meet(self, device: Device) -> None:
        self._prospects.meet(device)
        tariff = self._tariffs.get(device, Tariff(device))
        gaps = free = np.arange(WHOLE_GPU + 1.0)
        if tariff.costs:
            filled = WHOLE_GPU * best_fillings([*tariff.costs, (WHOLE_GPU, 1)])[0]
            gaps = self._doubt * free + (1 - self._doubt) * filled
        if_fed = gaps * (self._fed + self._rare.get(device, 0.0))
        is_whole, is_used = free == WHOLE_GPU, free < WHOLE_GPU
        rows = np.column_stack((gaps, if_fed, is_whole, is_used)).astype(np.float32)
        self._table = np.vstack((self._table, rows))

    def values(self, nodes: Nodes) -> Floats:
        gaps, if_fed, whole, used = self._table.take(nodes.levels.T, axis=0).sum(axis=0, dtype=np.float64).T
        feedable = (nodes.host[:, self._wanted] * self._feeds).min(axis=1, initial=1e12)
        # A smooth minimum: CPU has some worth even while there is enough of it for the mean task.
        fed = if_fed * feedable / np.sqrt(gaps * gaps + feedable * feedable + 1e-9)
        tasks, usable = self._prospects.of(nodes)
        usable *= self._open
        tasks *= self._scarce
        usable += tasks
        large = self._untouched * np.minimum(nodes.host[:, 0], self._most_cpu) ** UNTOUCHED_POWER
        each = (UNTOUCHED + large) * (used == 0) + self._together * whole
        values: Floats = gaps + fed + usable.sum(axis=1) + each * whole
        return values

    def kept_whole(self, room: Room) -> float:
        """What a small cluster adds to the worth of an untouched node, in case a large task comes."""
        if any(free < WHOLE_GPU for free in room.gpu_milli):
            return 0.0
        return self._untouched * min(room.cpu_milli, self._most_cpu) ** UNTOUCHED_POWER * len(room.gpu_milli)

    def prices(self, moves: Moves) -> Floats:
        before, after = moves.before.free, moves.after.free
        fills = ((after == 0) & (before > 0) & (before < WHOLE_GPU)).any(axis=1)
        # Each free GPU adds 1 in any case, so that near-ties go to the fuller node.
        prices: Floats = np.where(fills, EXACT_FILL, 1) * (moves.loss + before.sum(axis=1) / WHOLE_GPU)
        return prices

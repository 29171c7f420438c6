"""What each owner holds now and has held lately, as a share of the cluster. The least goes first."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bidwire_requester.clock import Clock
from bidwire_requester.config.settings import Config
from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.state.hours import Span
from bidwire_shared.model.resources import WHOLE_GPU, Resources

# Recent use is a mean over time in which a day ago counts half. It only decides near-ties: history alone
# would let a newcomer take everything.
HALF_LIFE_S = 86400.0
_RECENT_PART = 0.1


class Use(NamedTuple):
    cpu_milli: float = 0
    memory_bytes: float = 0
    gpu_milli: float = 0

    def plus(self, other: "Use", times: float = 1) -> "Use":
        cpu, memory, gpu = other
        return Use(self[0] + cpu * times, self[1] + memory * times, self[2] + gpu * times)


@dataclass(slots=True, eq=False)
class Owner:
    """`held` counts attempts and planned tasks, but not those that are being preempted."""

    name: str
    weight: float
    # The most that `firm_gpu_milli`, the GPU of its tasks that cannot be preempted, may reach.
    gpu_limit_milli: float
    firm_gpu_milli: float = 0
    held: Use = field(default_factory=Use)
    recent: Use = field(default_factory=Use)
    recent_at: float = 0.0


class Shares:
    def __init__(self, config: Config, node_index: NodeIndex, clock: Clock) -> None:
        self._config, self._node_index, self._clock = config, node_index, clock
        self.owners: dict[str, Owner] = {}
        self._capacity, self._card_bytes, self._counted_at = Use(1, 1, 1), 0, -1

    def owner(self, name: str) -> Owner:
        if not (owner := self.owners.get(name)):
            user = self._config.user(name)
            limit = math.inf if user.gpu_milli is None else user.gpu_milli
            owner = self.owners[name] = Owner(name, user.weight, limit, recent_at=self._clock.mono)
        return owner

    @property
    def capacity(self) -> Use:
        """Of the nodes that are not lost. No part is below 1, so that it can divide."""
        if self._counted_at != self._node_index.membership:
            self._counted_at, total, cards = self._node_index.membership, Use(), Counter[int]()
            for hardware, count in self._node_index.supply.items():
                its = Use(hardware.cpu_milli, hardware.memory_bytes, len(hardware.gpus) * WHOLE_GPU)
                total = total.plus(its, count)
                for device in hardware.gpus:
                    cards[device.memory_bytes] += count
            self._capacity = Use(*(max(amount, 1) for amount in total))
            self._card_bytes = max(cards, key=cards.__getitem__, default=0)
        return self._capacity

    def use_of(self, need: Resources) -> Use:
        """A task that asks for GPU memory counts with the share that this is of the commonest card."""
        gpu_milli = need.gpu_milli
        if need.gpu_memory_bytes and gpu_milli < WHOLE_GPU and self.capacity:
            of_card = WHOLE_GPU * need.gpu_memory_bytes // max(self._card_bytes, need.gpu_memory_bytes)
            gpu_milli = max(gpu_milli, of_card, 1)
        return Use(need.cpu_milli, need.memory_bytes, gpu_milli)

    def charge(self, owner: Owner, use: Use, tasks: int) -> None:
        owner.recent, owner.recent_at = self.recent(owner), self._clock.mono
        owner.held = owner.held.plus(use, tasks)

    def recall(self, spans: Iterable[tuple[str, Span]]) -> None:
        """Give a new leader the owners' recent use, out of what each has held."""
        now, rate = self._clock.wall, math.log(2) / HALF_LIFE_S
        for name, span in spans:
            owner, seconds = self.owner(name), span.end - span.start
            counts = math.exp(-rate * max(now - span.end, 0)) * -math.expm1(-rate * seconds)
            used = Use(span.cpu_milli_s, span.memory_byte_s, span.gpu_milli_s)
            owner.recent = owner.recent.plus(used, counts / seconds)

    def recent(self, owner: Owner) -> Use:
        if (elapsed_s := self._clock.mono - owner.recent_at) <= 0:
            return owner.recent
        gone = -math.expm1(-elapsed_s * math.log(2) / HALF_LIFE_S)
        return owner.recent.plus(owner.held.plus(owner.recent, -1), gone)

    def share(self, owner: Owner, use: Use, of_gpus: bool) -> float:
        """Of the GPUs, or else of the resource of which it is most, over the owner's weight."""
        cpu, memory, gpu = self.capacity
        part = use[2] / gpu if of_gpus else max(use[0] / cpu, use[1] / memory, use[2] / gpu)
        return part / owner.weight

    def score(self, owner: Owner, of_gpus: bool) -> float:
        """Where the owner's GPU work, or their other work, stands in the order."""
        return self.share(owner, owner.held.plus(self.recent(owner), _RECENT_PART), of_gpus)

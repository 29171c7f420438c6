"""The requester's node index, with another policy's prices or with a few random bidders."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pkgutil import resolve_name

from bidwire.simulator.policies import RIVALS
from bidwire_requester.nodes.node_index import Candidate, NodeGroup, NodeIndex, PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_shared.model.job import JobSpec, Placement
from bidwire_shared.model.resources import Hardware, Resources
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.placement import Lead
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.pricing.quote import Quote, State, device_choices, gpu_part
from bidwire_shared.pricing.volume_fit import with_volumes


class RivalPricer(Pricer):
    def __init__(self, mix: Mix, policy: str) -> None:
        super().__init__(mix)
        self._rival = resolve_name(f"{__package__}.{RIVALS[policy]}")(mix)

    def quotes(
        self,
        need: Resources,
        states: Sequence[State],
        placement: Placement = "auto",
        lead: Lead = "cpu",
        siblings: int = 0,
    ) -> list[Quote | None]:
        quotes = list(self._rival.quotes(need, states))
        if need.volumes:
            # A rival has no price for volumes, so for it their fit only breaks ties.
            pairs = zip(quotes, states, strict=True)
            return [with_volumes(quote, need, state, "binpack") for quote, state in pairs]
        return quotes

    def counts_siblings(self, placement: Placement, hardware: Hardware) -> bool:
        return False


class SimulatedNodeIndex(NodeIndex):
    """With `bidders`, a job goes to the cheapest of so many random nodes with room, not of them all."""

    def __init__(self, rng: random.Random, policy: str, bidders: int | None) -> None:
        super().__init__(rng)
        self._policy, self.bidders = policy, bidders
        self._joined: dict[NodeState, int] = {}
        self._pool: list[NodeState] = []

    def observe(self, spec: JobSpec) -> None:
        """A rival knows the whole trace beforehand, as in the paper, so it learns no mix."""
        if self._policy not in RIVALS:
            super().observe(spec)

    def enter(self, node: NodeState) -> None:
        self._joined[node] = len(self._pool)
        self._pool.append(node)
        super().enter(node)

    def _draw_tiebreak(self, node: NodeState) -> int:
        """The paper's ties go by one fixed order of nodes."""
        return -self._joined[node] if self._policy == "fgd" else super()._draw_tiebreak(node)

    def _lazy_listing(self, request: PlacementRequest, groups: list[NodeGroup]) -> list[Candidate] | None:
        return None if self._policy in RIVALS else super()._lazy_listing(request, groups)

    def listing(self, request: PlacementRequest) -> list[Candidate]:
        if not self.bidders:
            return super().listing(request)
        rest = self._draws(request)
        return [first._replace(rest=rest) for first in islice(rest, 1)]

    def _draws(self, request: PlacementRequest) -> Iterator[Candidate]:
        """Each draw, cheapest first. A later one counts only if all nodes before it are reserved."""
        nodes = self._shuffled(request)
        while drawn := list(islice(nodes, self.bidders)):
            yield from sorted(
                Candidate(-self.rank(request, node), quote.price, self.offered[node][1], False, quote, None)
                for node in drawn
                if (quote := self.quote(request, node, node.room, 0))
            )

    def _shuffled(self, request: PlacementRequest) -> Iterator[NodeState]:
        """The nodes with room. It shuffles the pool only as far as it has to look."""
        pool, need, part = self._pool, request.need, gpu_part(request.need)
        for place in range(len(pool)):
            drawn = place + int(self._rng.random() * (len(pool) - place))
            pool[drawn], pool[place] = pool[place], (node := pool[drawn])
            if (
                node.room.covers(need)
                and device_choices(node.info.hardware, node.room.gpu_milli, part)
                and self.rank(request, node) >= 0
            ):
                yield node

"""The one way to a price: a mix goes in, and quotes come out."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from bidwire_shared.model.job import Placement
from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Resources, Room
from bidwire_shared.pricing.fragmentation import Classifier
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.placement import Lead, placement_price
from bidwire_shared.pricing.quote import Quote, State, each_choice
from bidwire_shared.pricing.volume_fit import with_volumes

if TYPE_CHECKING:
    from bidwire_shared.pricing.auto import Auto

__all__ = ["Pricer", "Quote"]


class Pricer:
    """Prices depend on the arguments alone, so the requester's estimate is the node's bid."""

    def __init__(self, mix: Mix) -> None:
        self.mix = mix
        self._classifier = Classifier(mix.shapes)
        self._one = lru_cache(maxsize=4096)(self._quote_one)
        self._fragmentation = lru_cache(maxsize=4096)(self._classifier.fragmentation)

    def quotes(
        self,
        need: Resources,
        states: Sequence[State],
        placement: Placement = "auto",
        lead: Lead = "cpu",
        siblings: int = 0,
    ) -> list[Quote | None]:
        """A quote for one task in each state, or None where it does not fit."""
        if need.volumes:
            plain = self.quotes(replace(need, volumes=()), states, placement, lead, siblings)
            pairs = zip(plain, states, strict=True)
            return [with_volumes(quote, need, state, placement) for quote, state in pairs]
        if placement != "auto":
            return _by_idleness(placement, lead, states, need, siblings)
        with_gpus = [state for state in states if state[0].gpus]
        priced = self._by_policy(need, with_gpus) if with_gpus else []
        if not need.gpu_count:
            # Balanced prices are below 1, so a task without GPUs goes to a node without them if it can.
            priced = [quote and Quote(1 + max(quote.price, 0)) for quote in priced]
        if len(with_gpus) == len(states):
            return priced
        without = [state for state in states if not state[0].gpus]
        sources = (iter(_by_idleness("balanced", lead, without, need, siblings)), iter(priced))
        return [next(sources[bool(hardware.gpus)]) for hardware, _ in states]

    def counts_siblings(self, placement: Placement, hardware: Hardware) -> bool:
        """Whether a price on such a node depends on `siblings` and `lead`."""
        return placement != "auto" or not hardware.gpus

    def kept_whole(self, room: Room) -> float:
        """The part of `auto`'s price for a GPU task that keeps a small cluster's large nodes untouched."""
        return self._policy.kept_whole(room)

    def fragmentation(self, hardware: Hardware, room: Room) -> float:
        """The thousandths of a GPU that are free, but of no use to a task drawn from the mix."""
        return self._fragmentation(hardware, room)

    def classes(self, hardware: Hardware, room: Room) -> dict[str, float]:
        """The node's free GPU in the seven classes."""
        return self._classifier.classes(hardware, room)

    def _by_policy(self, need: Resources, states: Sequence[State]) -> list[Quote | None]:
        # A node that gets through short tasks is asked about the same few states again and again.
        return [self._one(need, states[0])] if len(states) == 1 else self._policy.quotes(need, states)

    def _quote_one(self, need: Resources, state: State) -> Quote | None:
        return self._policy.quotes(need, [state])[0]

    @cached_property
    def _policy(self) -> "Auto":
        # It needs numpy, which a cluster without GPUs never has to load.
        from bidwire_shared.pricing.auto import Auto

        return Auto(self.mix)


def _by_idleness(
    placement: Placement, lead: Lead, states: Sequence[State], need: Resources, siblings: int
) -> list[Quote | None]:
    # A share that is to be spread gets the emptiest device, and any other task the fullest.
    pick = -1 if placement == "spread" and need.gpu_milli < WHOLE_GPU else 0
    return [
        Quote(placement_price(placement, lead, hardware, room, need, choices[pick], siblings), choices[pick])
        if choices
        else None
        for hardware, room, choices in each_choice(need, states)
    ]

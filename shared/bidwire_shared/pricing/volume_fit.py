"""Gives a quote its volumes. The closer they fit, the lower the price."""

from bidwire_shared.model.job import Placement
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.volumes import looseness, pick_volumes
from bidwire_shared.pricing.quote import Quote, State

# What the loosest fit adds for a GPU task, against 1,000 for a whole GPU left unusable.
_GPU_WEIGHT = 100.0
# It must not undo a placement that the job chose.
_TIE_BREAK = 1e-6


def with_volumes(quote: Quote | None, need: Resources, state: State, placement: Placement) -> Quote | None:
    hardware, room = state
    if quote is None or (picks := pick_volumes(room.volumes, need.volumes)) is None:
        return None
    loose = looseness(room.volumes, need.volumes, picks)
    if placement != "auto":
        price = quote.price + _TIE_BREAK * loose
    elif hardware.gpus:
        price = quote.price + (_GPU_WEIGHT if need.gpu_count else 1) * loose
    else:
        # It stays below 1, and so below that of every node with GPUs.
        price = (quote.price + loose) / 2
    return Quote(price, quote.shares, picks)

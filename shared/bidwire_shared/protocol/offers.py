"""What the bid stream says of a node's offers."""

from collections.abc import Sequence
from typing import Any

from bidwire_shared.protocol.messages import Fragmentation, Offer
from bidwire_shared.protocol.views import GpuShare


def offer_details(offers: Sequence[Offer], follow_on: int, gpu_ids: Sequence[str]) -> dict[str, Any]:
    """The fields of a `BidEvent`: the first task's price, and the fragmentation around all of them."""
    if not offers:
        return {"tasks": follow_on, "reason": "to follow its running tasks"}
    first, last = offers[0].fragmentation, offers[-1].fragmentation
    shares = (share for offer in offers for share in offer.shares)
    return {
        "tasks": len(offers),
        "price": offers[0].price,
        "fragmentation": first and last and Fragmentation(first.before, last.after),
        "gpus": [GpuShare(gpu_ids[device], milli) for device, milli in shares if device < len(gpu_ids)],
    }

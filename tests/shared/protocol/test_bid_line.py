from datetime import datetime

from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.bid_line import bid_line
from bidwire_shared.protocol.messages import Fragmentation
from bidwire_shared.protocol.views import GpuShare

NOON = datetime(2026, 1, 2, 12, 0, 1, 500_000).astimezone()


def test_a_bid_shows_its_price_fragmentation_and_gpus():
    gpus = [GpuShare("gpu0", 500), GpuShare("gpu1", 1000)]
    event = BidEvent(NOON, "bid", "0123456789", "b", 20, -0.0001, Fragmentation(250, 0), gpus, None, 2, "fit")
    assert bid_line(event) == (
        "12:00:01.500 bid      01234567 (fit)  node=b  tasks=2  rank=20  price=0"
        "  fragmentation=250->0  gpus=gpu0:0.5,gpu1"
    )


def test_a_reason_cannot_forge_a_line():
    event = BidEvent(NOON, "declined", node="a\x1b[0m", reason="no\nawarded")
    assert bid_line(event) == r"12:00:01.500 declined node=a\x1b[0m  no\nawarded"

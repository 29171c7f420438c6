from datetime import UTC, datetime

import pytest

from bidwire.web.auction_story import auctions_in
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol.auction_views import BidEvent
from tests.faults.calm import FOREVER
from tests.faults.driving import cluster, nodes_of, submit
from tests.faults.scenario import job, node

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def event(kind, name, price=1.0, auction="1"):
    return BidEvent(NOON, kind, "job", name, 50, price, tasks=1, auction=auction)


@pytest.mark.parametrize(
    ("fields", "decider"),
    [
        ({"select": "favour_name=b"}, "rank"),
        ({"select": "name=b"}, "alone"),
        ({"resources": Resources(500, gpu_milli=500)}, "price"),
        ({"select": "name!=c"}, "tiebreak"),
        ({"count": 6, "resources": Resources(900)}, "all"),
    ],
)
def test_the_story_names_what_decided_a_real_auction(fields, decider):
    world = cluster(*(node(name, gpus=1) for name in "abc"))
    submit(world, job(FOREVER, select="name=c", resources=Resources(100, gpu_milli=500)))
    its = submit(world, job(FOREVER, **fields), wait=1)
    auction = auctions_in(world.bids)[0]
    assert (auction.job, auction.decided_by) == (its.id, decider)
    won = {bidder.node for bidder in auction.bidders if bidder.tasks_won}
    assert won == {nodes_of(its, index)[0] for index in its.tasks}


def test_auctions_that_overlap_stay_apart_and_one_without_its_asks_is_left_out():
    events = [
        event("bid", "a", auction="0"),
        event("asked", "a"),
        event("asked", "b", 2.0),
        event("asked", "a", auction="2"),
        event("bid", "a"),
        event("awarded", "a"),
        event("declined", "a", None, auction="2"),
        event("bid", "b", 3.0),
    ]
    unsold, sold = auctions_in(events)
    assert (unsold.decided_by, sold.decided_by) == ("unsold", "price")
    assert [(each.node, each.price, each.late) for each in sold.bidders] == [("a", 1, False), ("b", 3, True)]
    assert "b, was estimated at 2" in auctions_in(events[:6])[1].story
    assert auctions_in(events[:4])[0].decided_by == "open"

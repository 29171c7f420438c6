"""Auctions, and the rankers' verdicts on their nodes."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta

from bidwire.client.arguments import epoch_seconds
from bidwire.web.auction_story import Auction, auctions_in
from bidwire.web.routing import Routes
from bidwire.web.site import Site
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENDED_STATES
from bidwire_shared.protocol import api
from bidwire_shared.protocol.dashboard_views import Rankings
from bidwire_shared.protocol.views import JobStatus, View
from bidwire_shared.wire import MAX_SECONDS, Name

routes = Routes()
_EVENTS_EACH = 12
# An auction of 512 tasks has up to three events for each, and a few more.
_LARGEST_AUCTION = 2000
# The last answer to an auction comes within so long of its asks.
_ANSWERS_S = 5.0
_RANKED = 16


class AuctionPage(View):
    """`gaps` says why some events are missing."""

    auctions: list[Auction]
    gaps: list[str]


@routes.get("/auctions")
async def auctions(
    site: Site,
    job: Name | None = None,
    until: datetime | None = None,
    limit: Annotated[int, Meta(ge=1, le=1000)] = 40,
) -> AuctionPage:
    """The latest auctions, of one job or of all, newest first."""
    end = epoch_seconds("`until`", until)
    search_end = None if end is None else min(end + _ANSWERS_S, MAX_SECONDS)
    if job is not None:
        status = await site.client.status(job, limit=1)
        job, search_end = status.id, search_end or _quiet_since(status)
    wanted = limit * _EVENTS_EACH
    for last in wanted, wanted + 5 * _LARGEST_AUCTION:
        events = await site.client.find_bids(api.ReadBids(job, last=last, until=search_end))
        # The first of a full page may have lost some of its asks.
        cut = events[0].auction if len(events) == last else None
        found = [it for it in auctions_in(events) if it.id != cut and (not end or it.time.timestamp() <= end)]
        if found or len(events) < last:
            break
    gaps = dict.fromkeys(event.reason or "" for event in events if event.event == "gap")
    return AuctionPage(found[:limit], list(gaps))


def _quiet_since(job: JobStatus) -> float | None:
    """A time after the job's last auction, which spares a search through all the others' since."""
    if job.state in ENDED_STATES and job.ended_at:
        return job.ended_at.timestamp() + _ANSWERS_S
    if job.state == "running" and sum(job.counts.values()) == 1 and not job.spec.verify:
        # This is a node's time, and its clock may be behind.
        started_at = job.tasks[0].attempts[-1].started_at
        return started_at.timestamp() + 12 * _ANSWERS_S if started_at else None
    return None


@routes.get("/auctions/{auction}")
async def one_auction(site: Site, auction: str, time: datetime) -> Auction:
    """One auction. Its `time` says where in the bid stream to look."""
    start = min(epoch_seconds("`time`", time) or 0, MAX_SECONDS - _ANSWERS_S)
    request = api.ReadBids(
        last=_LARGEST_AUCTION, since=max(start - 1, 0), until=start + _ANSWERS_S, auction=auction[:32]
    )
    if found := auctions_in(await site.client.find_bids(request)):
        return found[0]
    raise InputError("the bid stream no longer has this auction: see `keep_bids_bytes`", "not_found")


@routes.get("/auctions/{auction}/rankings")
async def rankings(site: Site, auction: str, time: datetime) -> Rankings:
    """Each ranker's verdict on an auction's best nodes as they are now, and why others are excluded."""
    found = await one_auction(site, auction, time)
    nodes = [bidder.node for bidder in found.bidders[:_RANKED]]
    return await site.client.rankings(found.job, nodes, found.time.timestamp())

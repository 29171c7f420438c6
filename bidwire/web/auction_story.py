"""Puts the bid stream's events together into auctions, and says why each winner won."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from bidwire_shared.model.units import plural
from bidwire_shared.protocol.auction_views import BidEvent, StoppedTask
from bidwire_shared.protocol.messages import Fragmentation
from bidwire_shared.protocol.views import GpuShare, View

Decider = Literal["alone", "rank", "price", "tiebreak", "plan", "all", "prefetch", "open", "unsold"]


class Bidder(View):
    """A node that was asked. Nodes compare by `rank`, then `price`, then the random `tiebreak`.

    `estimate` is the price that the requester expected. One that is `late` answered after the award.
    """

    node: str
    rank: int
    tiebreak: int
    estimate: float | None
    answer: Literal["bid", "declined", "no_reply", "awaited"]
    answer_ms: float | None
    late: bool
    price: float | None
    fragmentation: Fragmentation | None
    gpus: list[GpuShare]
    stops: list[StoppedTask]
    reason: str | None
    tasks_won: int


class Auction(View):
    """`bidders` has the winners first, and then the best of the others. `story` says what decided it."""

    id: str
    job: str
    job_name: str
    time: datetime
    award_ms: float | None
    bidders: list[Bidder]
    decided_by: Decider
    story: str


def auctions_in(events: Iterable[BidEvent]) -> list[Auction]:
    """Newest first. One that began before the events do is left out."""
    grouped: dict[str, list[BidEvent]] = {}
    for event in events:
        if event.auction:
            grouped.setdefault(event.auction, []).append(event)
    return [_auction(id, its) for id, its in reversed(grouped.items()) if _is_whole(its)]


def _is_whole(events: list[BidEvent]) -> bool:
    return {event.node for event in events} == {event.node for event in events if event.event == "asked"}


def _auction(id: str, events: list[BidEvent]) -> Auction:
    first = events[0]
    closed = next((at for at, event in enumerate(events) if event.event == "awarded"), len(events))
    answers = {e.node: at for at, e in enumerate(events) if e.event in ("bid", "declined", "no_reply")}
    awards = {event.node: event for event in events if event.event == "awarded"}

    def after_ms(event: BidEvent) -> float:
        return round((event.time - first.time).total_seconds() * 1000, 3)

    def bidder(ask: BidEvent) -> Bidder:
        answer, award = events[answers[ask.node]] if ask.node in answers else None, awards.get(ask.node)
        offer = award or answer or BidEvent(ask.time, "asked")
        return Bidder(
            node=ask.node or "",
            rank=(ask.rank or 0) - ask.tiebreak,
            tiebreak=ask.tiebreak,
            estimate=ask.price,
            answer=_ANSWERS[answer.event] if answer else "awaited",
            answer_ms=after_ms(answer) if answer else None,
            late=answers.get(ask.node, 0) > closed,
            price=offer.price,
            fragmentation=offer.fragmentation,
            gpus=offer.gpus,
            stops=answer.stops if answer else [],
            reason=offer.reason,
            tasks_won=award.tasks if award else 0,
        )

    bidders = sorted((bidder(event) for event in events if event.event == "asked"), key=_standing)
    award_ms = after_ms(events[closed]) if awards else None
    return Auction(id, first.job or "", first.job_name or "", first.time, award_ms, bidders, *_story(bidders))


_ANSWERS: dict[str, Literal["bid", "declined", "no_reply"]] = {
    "bid": "bid",
    "declined": "declined",
    "no_reply": "no_reply",
}


def _price(bidder: Bidder) -> float:
    return (bidder.estimate or 0) if bidder.price is None else bidder.price


def _standing(bidder: Bidder) -> tuple[bool, bool, int, float, int]:
    is_out = bidder.answer in ("declined", "no_reply")
    return not bidder.tasks_won, is_out, -bidder.rank, _price(bidder), -bidder.tiebreak


def _story(bidders: list[Bidder]) -> tuple[Decider, str]:
    winners = [each for each in bidders if each.tasks_won]
    others = bidders[len(winners) :]
    if not winners:
        return _without_winner(bidders)
    last, rival = winners[-1], next((each for each in others if each.answer in ("bid", "awaited")), None)
    if last.estimate is None:
        return (
            "prefetch",
            "It already runs such tasks, which are short, so it got the next ones ahead of time.",
        )
    if not others and winners[1:]:
        return "all", f"The job needed all {len(winners)} nodes that were asked."
    if not rival:
        alone = "No other node that was asked made a bid." if others else "It was the only node to be asked."
        return "alone", alone
    who = "It" if len(winners) == 1 else f"Even the last of the winners, {last.node},"
    if last.rank > rival.rank:
        return "rank", (
            f"{who} ranked {last.rank}, and the next best, {rival.node}, ranked {rival.rank}."
            " Rank comes before price."
        )
    if last.rank == rival.rank and _price(last) < _price(rival):
        return "price", (
            f"{who} bid {_number(_price(last))}, and the next best, {rival.node},"
            f" {'was estimated at' if rival.price is None else 'bid'} {_number(_price(rival))}."
            f" They ranked the same, so the lower price won.{_fragments(last, rival)}"
        )
    if (last.rank, _price(last)) == (rival.rank, _price(rival)):
        how = "won the random draw" if last.tiebreak > rival.tiebreak else "came first in the plan"
        return "tiebreak", f"{who} tied with {rival.node} in rank and price, and {how}."
    return "plan", (
        f"{who} was in the requester's plan and bid no more than expected, which settles an auction."
        f" {rival.node} stood by in case it did not."
    )


def _without_winner(bidders: list[Bidder]) -> tuple[Decider, str]:
    if awaited := sum(each.answer == "awaited" for each in bidders):
        return "open", f"{plural(awaited, 'node')} of {len(bidders)} had yet to answer."
    bids = [each for each in bidders if each.answer == "bid"]
    if any(each.stops for each in bids):
        return "unsold", "The bid needs other tasks to stop first. The job gets their room once they have."
    if bids:
        return "unsold", "No bid was taken: by then the task no longer waited, or the room was gone."
    return "unsold", "No node that was asked made a bid, so the job stayed in the queue."


def _fragments(winner: Bidder, rival: Bidder) -> str:
    if not (winner.fragmentation and rival.fragmentation) or winner.tasks_won > 1:
        return ""
    ours, theirs = (each.after - each.before for each in (winner.fragmentation, rival.fragmentation))
    less = (theirs - ours) / 1000
    return (
        f" On {rival.node}, the task would have left {less:.2f} GPU more in fragments."
        if less >= 0.005
        else ""
    )


def _number(price: float) -> str:
    return f"{round(price, 3 if abs(price) < 100 else 1) + 0.0:,.12g}"

"""Agrees with the members of one attempt on which of their snapshots make its next save. Does no I/O.

Each member keeps offering the states of its part that it has a snapshot of. When a save is due and some of
them match, a round begins: each stores its own under one number, and the save counts once all have. Only
that is journalled, so a new leader starts the round afresh.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from bidwire_requester.attempts.matching_parts import LONGEST_LAG_S, matching_parts
from bidwire_requester.state.entities import Attempt
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.transfer import OfferParts, PartState, Round

_SHORTEST_TICK_S, _LONGEST_TICK_S, _IDLE_TICK_S = 0.2, 1.0, 5.0
# A member whose end is reported, and that says nothing for so long, will store nothing more.
_SILENCE_S = 30.0
_CLOCK_SAMPLES = 8
UNMATCHED = (
    "the ranks' files in the checkpoint are not of one moment, so they may be of different steps:"
    " have all ranks save at the same step"
)


@dataclass(slots=True)
class Chosen:
    """The `parts` of a save by rank, and the ranks that have `stored` theirs."""

    save: int
    parts: list[PartState]
    began: float
    stored: set[int] = field(default_factory=set)


class SaveRounds:
    """All times are monotonic. `current` is the save that this attempt last made, or 0."""

    def __init__(self, spec: JobSpec, current: int, now: float, due_at: float) -> None:
        self._spec, self._current, self._began, self._due_at = spec, current, now, due_at
        self._offers: dict[int, OfferParts] = {}
        self._heard_at: dict[int, float] = {}
        # By how much this clock was ahead of each member's. The least had the shortest way.
        self._offsets: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_CLOCK_SAMPLES))
        # Those that have offered since the last look for a match.
        self._fresh: set[int] = set()
        self._chosen: Chosen | None = None
        self._last_save = current
        self._unmatched_since: float | None = None
        self._is_over = False

    def hear(self, offer: OfferParts, members: Sequence[Attempt], now: float, wall: float) -> Chosen | None:
        """Gives the save once, when all of it is stored. Call `commit` when the journal has it."""
        rank, earlier = offer.result.rank, self._offers.get(offer.result.rank)
        self._offers[rank], self._heard_at[rank] = offer, now
        self._offsets[rank].append(now - offer.now)
        # An offer may have waited long for a new leader, and would misplace its clock.
        if earlier and offer.current == self._current:
            self._fresh.add(rank)
        if (chosen := self._chosen) and rank not in chosen.stored:
            if offer.stored == chosen.save:
                chosen.stored.add(rank)
                if len(chosen.stored) == len(members):
                    return chosen
            elif all(state.id != chosen.parts[rank].id for state in offer.states):
                self._chosen = None
        gone = {member.rank for member in members if self._is_gone(member, now)}
        if self._chosen and not gone <= self._chosen.stored:
            self._chosen = None
        if self._chosen or self._is_over:
            return None
        self._is_over = bool(gone) and not self._others_run(members)
        if not gone and len(self._fresh) == len(members) and (now >= self._due_at or self._have_all_ended):
            self._choose(now, wall)
        return None

    def commit(self, chosen: Chosen) -> None:
        self._current, self._due_at = chosen.save, chosen.began + self._spec.checkpoint_every_s
        self.abandon()

    def abandon(self) -> None:
        self._chosen = None
        self._fresh.clear()

    def answer(self, rank: int, members: Sequence[Attempt], now: float) -> Round:
        chosen, is_due, others_run = self._chosen, now >= self._due_at, self._others_run(members)
        tick_s = min(max(self._spec.checkpoint_every_s / 20, _SHORTEST_TICK_S), _LONGEST_TICK_S)
        if not others_run:
            tick_s = _SHORTEST_TICK_S
        elif not (is_due or any(offer.is_last for offer in self._offers.values())):
            tick_s = min(max(self._due_at - now, tick_s), _IDLE_TICK_S)
        return Round(
            self._current,
            chosen.save if chosen else 0,
            chosen.parts[rank].id if chosen else 0,
            # All come back at one moment, and so offer the same steps.
            tick_s - now % tick_s if is_due else tick_s,
            is_due and not chosen,
            others_run and self._stops_others(members[rank]),
            self._is_over,
        )

    def _stops_others(self, member: Attempt) -> bool:
        """Otherwise its end waits for the save, so that no silence of its node ends the round early."""
        spec, offer = self._spec, self._offers.get(member.rank)
        has_finished = offer is not None and any(state.ending == "finished" for state in offer.states)
        return not member.stop and (not has_finished or spec.is_only_rank_0 or spec.keeps_running)

    def trouble(self, now: float) -> str:
        since = self._unmatched_since
        return UNMATCHED if since is not None and now - since > 2 * LONGEST_LAG_S else ""

    @property
    def _have_all_ended(self) -> bool:
        return sum(offer.is_last for offer in self._offers.values()) == self._spec.nodes

    def _has_ended(self, member: Attempt) -> bool:
        offer = self._offers.get(member.rank)
        return member.state != "running" or (offer is not None and offer.is_last)

    def _others_run(self, members: Sequence[Attempt]) -> bool:
        return not all(map(self._has_ended, members))

    def _is_gone(self, member: Attempt, now: float) -> bool:
        if member.state == "lost" or (member.state != "running" and member.started_at is None):
            return True
        # One whose end is not reported yet will speak again, or be lost with its node.
        return member.state != "running" and now > self._heard_at.get(member.rank, self._began) + _SILENCE_S

    def _choose(self, now: float, wall: float) -> None:
        self._fresh.clear()
        ranks = [
            [_shifted(state, min(self._offsets[rank])) for state in self._offers[rank].states]
            for rank in range(self._spec.nodes)
        ]
        parts = matching_parts(ranks, self._spec.is_only_rank_0)
        if parts and not all(part.is_saved for part in parts):
            self._last_save = max(int(wall * 1000), self._last_save + 1)
            self._chosen, self._unmatched_since = Chosen(self._last_save, parts, now), None
            return
        self._is_over = self._have_all_ended
        if not any(states[-1].advanced for states in ranks if states):
            self._unmatched_since = None
        elif self._unmatched_since is None:
            self._unmatched_since = now


def _shifted(state: PartState, by_s: float) -> PartState:
    return replace(state, since=state.since + by_s, until=state.until + by_s, before=state.before + by_s)

"""Chooses the nodes of a task across nodes: all in one pool, and with one GPU model if enough have it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bidwire_requester.nodes.node_index import Candidate
from bidwire_shared.model.node_info import NodeInfo


class Team(NamedTuple):
    """Nodes that may be members together. With `models` of None, their GPUs may differ."""

    pool: str
    models: frozenset[str] | None


def teams_of(info: NodeInfo, devices: Iterable[int]) -> tuple[Team, Team]:
    models = frozenset(info.hardware.gpus[device].model for device in devices)
    return Team(info.pool, models), Team(info.pool, None)


def teams_as_quoted(candidate: Candidate) -> tuple[Team, Team]:
    return teams_of(candidate.entry.node.info, (device for device, _ in candidate.quote.shares))


def choose_members(best_first: Iterator[Candidate], count: int, spare: int) -> list[Candidate]:
    """The `count` nodes that are best together, and then up to `spare` that could stand in. Or none.

    Nodes are priced apart, so the fragmentation that they cause together is the sum of their prices.
    """
    teams: dict[Team, list[Candidate]] = {}
    best: Team | None = None
    for seen, candidate in enumerate(best_first):
        for team in teams_as_quoted(candidate):
            teams.setdefault(team, []).append(candidate)
            is_complete = len(teams[team]) == count
            if is_complete and (not best or _cost(team, teams[team]) < _cost(best, teams[best][:count])):
                best = team
        # A team that is not complete yet gets nothing better than this node.
        if best and best.models is not None and seen % count == 0:
            rivals = (
                _cost(team, its + [candidate] * (count - len(its)))
                for team, its in teams.items()
                if len(its) < count
            )
            cost = _cost(best, teams[best][:count])
            if len(teams[best]) >= count + spare and all(cost <= rival for rival in rivals):
                break
    return teams[best][: count + spare] if best else []


def _cost(team: Team, members: Iterable[Candidate]) -> tuple[bool, int, float]:
    ranks, prices = zip(*((member.minus_rank, member.price) for member in members), strict=True)
    return team.models is None, sum(ranks), sum(prices)

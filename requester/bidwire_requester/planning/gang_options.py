"""Puts together the nodes for a task across nodes, out of those that are free or could be freed."""

from collections.abc import Callable, Iterable

from bidwire_requester.planning.history import histories
from bidwire_requester.planning.members import Team, teams_as_quoted
from bidwire_requester.planning.obstacles import Obstacles
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.planning.victims import Option, Victim, fragmentation_cost
from bidwire_requester.planning.what_if import WhatIf
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState

# Whether all of these may be stopped together.
MayStop = Callable[[list[Victim]], bool]


def combinations(
    cluster: SchedulerState, queued: QueuedJob, options: Iterable[Option], may_stop: MayStop
) -> list[list[Option]]:
    """For each team that has one, an option for each member. Those on one GPU model first, then by cost."""
    if not (by_node := {each.node: each for each in options}):
        return []
    what_if, obstacles, request = WhatIf(), Obstacles(cluster, queued), queued.request
    what_if.rooms = {node: each.room for node, each in by_node.items()}
    shortlist = Shortlist(cluster.node_index, request, None, {}, obstacles.barred, obstacles.closed, what_if)
    shortlist.for_task(histories(cluster, queued, next(iter(queued.due), None)))
    teams: dict[Team, list[Option]] = {}
    for candidate in iter(shortlist.pop, None):
        node = candidate.entry.node
        its = by_node.get(node) or Option(
            fragmentation_cost(candidate.price, request.need), node, [], node.room
        )
        for team in teams_as_quoted(candidate):
            teams.setdefault(team, []).append(its)
    found = [
        (team.models is None, *cheapest)
        for team, its in teams.items()
        # A pool with one model is there twice.
        if team.models is not None or not any(its == teams[other] for other in teams if other != team)
        if (cheapest := _cheapest(its, queued.job.spec.nodes, may_stop))
    ]
    return [chosen for _, _, chosen in sorted(found, key=lambda each: each[:2])]


def _cheapest(options: list[Option], count: int, may_stop: MayStop) -> tuple[float, list[Option]] | None:
    """One by one. A victim that is across nodes itself frees its other nodes at no further cost."""
    taken: dict[tuple[str, int], Victim] = {}

    def further_cost(option: Option) -> float:
        return option.cost - sum(victim.cost for victim in option.victims if victim.task in taken)

    left, cost = sorted(options, key=further_cost, reverse=True), 0.0
    chosen: list[Option] = []
    while len(chosen) < count <= len(chosen) + len(left):
        best = left.pop()
        more = {victim.task: victim for victim in best.victims if victim.task not in taken}
        if not more or may_stop([*taken.values(), *more.values()]):
            chosen.append(best)
            cost += further_cost(best)
            taken |= more
            left.sort(key=further_cost, reverse=True)
    return (cost, chosen) if len(chosen) == count else None

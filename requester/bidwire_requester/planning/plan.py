"""Plans one job: where its waiting tasks would go, and which attempts would have to stop for that."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

from bidwire_requester.nodes.node_index import Candidate, PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.history import histories, wanted_keys
from bidwire_requester.planning.members import choose_members
from bidwire_requester.planning.obstacles import Obstacles
from bidwire_requester.planning.pool_split import split
from bidwire_requester.planning.pools import pool_terms, request_in
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.planning.what_if import WhatIf
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt
from bidwire_shared.pricing.holdings import saving
from bidwire_shared.pricing.placement import Lead
from bidwire_shared.protocol.messages import MAX_AUCTION_TASKS

_MAX_RUNNERS_UP = 16
_MAX_RERUNS = 64
# A task that runs again has an auction to itself, which costs as much as this many tasks that share one.
_RERUN_WORK = 9


class Lot(NamedTuple):
    """What one auction is for: unstarted tasks, or else the one `task`. Each has its best estimate.

    A task across `nodes` has a lot to itself, with a placement for each member.
    """

    task: int | None
    placements: list[Candidate]
    runners_up: list[Candidate]
    lead: Lead
    # What some node already holds for these tasks.
    wanted: tuple[str, ...] = ()
    nodes: int = 1

    @property
    def tasks(self) -> int:
        return len(self.placements) // self.nodes


class Plan(NamedTuple):
    lots: list[Lot]
    # What has to stop before the lots fit.
    stops: list[Attempt]
    # Tasks are left over, and no node has room for the job's shape. `Obstacles` says why, node by node.
    no_room: bool
    # Tasks to run again that passed over every node with room.
    skipped: list[int]
    # Its cost, in the unit of the budget.
    work: int

    @property
    def tasks(self) -> int:
        return sum(lot.tasks for lot in self.lots)


def plan_job(
    cluster: SchedulerState,
    queued: QueuedJob,
    among: list[NodeState] | None,
    budget: int,
    stoppable: Sequence[Attempt] = (),
    most: float = math.inf,
) -> Plan:
    """Plan about `budget` tasks, and never above the `most`, on the nodes `among` or else on all.

    It counts on the room of the `stoppable` attempts, then spares each that is not needed, in their order.
    """
    planner = _Planner(cluster, queued, among, budget, most)
    what_if, nodes = planner.what_if, cluster.nodes
    stoppable = [attempt for attempt in stoppable if attempt.seq in nodes[attempt.node].claims]
    for attempt in stoppable:
        what_if.stop(nodes[attempt.node], attempt.seq)
    no_room = planner.run()
    stops = [
        a for a in stoppable if what_if.started[nodes[a.node]] and not what_if.spare(nodes[a.node], a.seq)
    ]
    return Plan(planner.lots, stops, no_room, planner.skipped, planner.work)


class _Planner:
    def __init__(
        self,
        cluster: SchedulerState,
        queued: QueuedJob,
        among: list[NodeState] | None,
        budget: int,
        most: float,
    ) -> None:
        self._cluster, self._queued, self._among, self._budget = cluster, queued, among, budget
        self._obstacles = Obstacles(cluster, queued)
        self.what_if = WhatIf()
        self.lots: list[Lot] = []
        self.skipped: list[int] = []
        self.work = 0
        # What is still to be planned: in all, and of the unstarted tasks.
        self._wanted, self._unstarted = int(min(queued.wanted, most, queued.shape.allowed)), queued.unplanned
        self._rerun: set[int] = set()

    def run(self) -> bool:
        """Returns the plan's `no_room`, as the methods below do."""
        queued = self._queued
        if queued.pins is not None:
            self._plan_bound(queued.pins)
            return False
        if queued.job.spec.nodes > 1:
            return self._plan_gangs(queued.job.spec.nodes)
        if queued.job.spec.pools is not None:
            return self._plan_by_pool()
        return self._plan(queued.request, self._wanted)

    def _plan_bound(self, pins: dict[str, int]) -> None:
        queued, among = self._queued, self._among
        names = [queued.job.tasks[i].node for i in queued.due] if among is None else [n.name for n in among]
        for name in names:
            index, node = pins.get(name), self._cluster.nodes.get(name)
            fits = node and index in queued.due and self.what_if.room(node).covers(queued.request.need)
            if node and fits and self._wanted and self.work < self._budget:
                self._add_lot(self._shortlist(queued.request, [node], index), index, 1)

    def _plan_gangs(self, count: int) -> bool:
        """Each task by itself, since each has a lot."""
        cluster, queued, need = self._cluster, self._queued, self._queued.request.need
        spare = min(count * (cluster.config.over_ask - 1), _MAX_RUNNERS_UP)
        for index in chain(list(islice(queued.due, _MAX_RERUNS)), repeat(None, self._unstarted)):
            if not self._wanted or self.work >= self._budget:
                break
            shortlist = self._shortlist(queued.request, self._among, index)
            shortlist.for_task({} if index is None else histories(cluster, queued, index))
            if found := choose_members(iter(shortlist.pop, None), count, spare):
                for member in found[:count]:
                    self.what_if.start(member.entry.node, need, member.quote.shares, member.quote.picks)
                terms = queued.request.lead, shortlist.wanted, count
                self.lots.append(Lot(index, found[:count], found[count:], *terms))
                self._wanted -= 1
                self.work += count + _RERUN_WORK
            elif index is None or not shortlist.passed_over:
                return not shortlist.passed_over
            else:
                self.skipped.append(index)
        return False

    def _plan_by_pool(self) -> bool:
        """Give each pool its part. When one cannot hold that, split what is left over the others."""
        cluster, queued = self._cluster, self._queued
        pools, count = pool_terms(cluster, queued, queued.by_pool), queued.active + self._wanted
        full: dict[str, bool] = {}
        while self._wanted and self.work < self._budget:
            parts = split(queued.job.id, count, pools)
            pool = next((name for name, part in parts.items() if part > pools[name].current), None)
            if pool is None:
                return len(full) == len(pools) and all(full.values())
            before, current = self._wanted, pools[pool].current
            no_room = self._plan(request_in(cluster, queued.request, pool), parts[pool] - current)
            current += before - self._wanted
            pools[pool] = pools[pool]._replace(current=current)
            if current < parts[pool]:
                pools[pool], full[pool] = pools[pool]._replace(capacity=current), no_room
        return False

    def _plan(self, request: PlacementRequest, most: int) -> bool:
        """Tasks that run again go first, each by itself since each has its own history."""
        shortlist = None
        for index in list(islice((i for i in self._queued.due if i not in self._rerun), _MAX_RERUNS)):
            if not most:
                break
            shortlist = self._shortlist(request, self._among, index, shortlist)
            if self._add_lot(shortlist, index, 1):
                most -= 1
            elif shortlist.passed_over:
                self.skipped.append(index)
            else:
                return True
        most = min(most, self._unstarted)
        while most and self.work < self._budget:
            shortlist = self._shortlist(request, self._among, None, shortlist)
            wanted = min(most, MAX_AUCTION_TASKS, self._budget - self.work)
            if self._add_lot(shortlist, None, wanted) < wanted:
                return not shortlist.passed_over
            most -= wanted
        return False

    def _shortlist(
        self,
        request: PlacementRequest,
        among: list[NodeState] | None,
        index: int | None,
        last: Shortlist | None = None,
    ) -> Shortlist:
        """The `last` one serves again, unless the nodes hold something else for this task."""
        node_index, obstacles, queued = self._cluster.node_index, self._obstacles, self._queued
        wanted = wanted_keys(self._cluster, queued, index)
        if last and last.wanted == wanted:
            return last
        return Shortlist(
            node_index,
            request,
            among,
            queued.placed,
            obstacles.barred,
            obstacles.closed,
            self.what_if,
            wanted,
            partial(saving, queued.job.spec, node_index.pricer, wanted) if wanted else None,
        )

    def _add_lot(self, shortlist: Shortlist, index: int | None, most: int) -> int:
        """Returns for how many tasks there is room."""
        shortlist.for_task({} if index is None else histories(self._cluster, self._queued, index))
        placements = list(islice(iter(shortlist.take, None), most))
        if tasks := len(placements):
            planned = {each.entry.node for each in placements}
            spare = min(tasks * self._cluster.config.over_ask - len(planned), _MAX_RUNNERS_UP)
            runners_up = shortlist.peek(spare, planned)
            self.lots.append(Lot(index, placements, runners_up, shortlist.request.lead, shortlist.wanted))
            self._wanted -= tasks
            if index is None:
                self._unstarted -= tasks
                self.work += tasks
            else:
                self._rerun.add(index)
                self.work += _RERUN_WORK
        return tasks

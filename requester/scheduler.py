"""The scheduling pass: which waiting tasks go to auction now, in order of priority and age."""

import heapq
from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from requester.auction.auctions import Auctions
from requester.auction.prefetch import feed
from requester.nodes.market import PlacementRequest
from requester.nodes.node_state import NodeState
from requester.planning.history import histories
from requester.planning.pool_split import split
from requester.planning.pools import pool_terms, request_in
from requester.planning.reservations import closed_to
from requester.planning.shortlist import Shortlist
from requester.queue.openings import Openings
from requester.queue.waiting import QueuedJob, Shape, Turn
from requester.scheduler_state import SchedulerState
from shared.job import JobSpec
from shared.messages import MAX_AUCTION_TASKS
from shared.pricing.mix import MixLearner

# A pass stops at this much work, in tasks placed or their like, so that messages are not kept waiting.
_BUDGET = 512
_GROUPS_PER_WORK = 40
_MAX_OPEN_AUCTIONS = 512
# A look at one node costs as much as a look at this many groups.
_GROUPS_PER_NODE = 16
_RERUNS_PER_PASS = 64
_RERUN_WORK = _BUDGET // _RERUNS_PER_PASS + 1
_RECHECK_S = 1.0


class Scheduler:
    def __init__(self, cluster: SchedulerState, auctions: Auctions) -> None:
        self._cluster = cluster
        self._auctions = auctions
        self._learner = MixLearner()
        self._work = 0

    def observe(self, spec: JobSpec) -> None:
        self._learner.observe(spec.resources, spec.count)

    @property
    def has_work(self) -> bool:
        cluster = self._cluster
        waiting = cluster.queue.fresh or (cluster.market.opened and cluster.queue.order)
        return bool(waiting) and len(self._auctions.running) < _MAX_OPEN_AUCTIONS

    def run(self) -> None:
        market, queue = self._cluster.market, self._cluster.queue
        self._renew_mix()
        if self.has_work:
            self._place()
        if not queue.order:
            market.opened.clear()
        if queue.prefetching and not self.has_work:
            feed(self._cluster, self._auctions)

    def _renew_mix(self) -> None:
        cluster = self._cluster
        wanted = self._learner.due(cluster.now.mono) and any(
            hardware.gpus for hardware in cluster.market.supply
        )
        if wanted and (mix := self._learner.renew(cluster.market.supply, cluster.now.mono)):
            cluster.market.use_mix(replace(mix, version=cluster.first_number + mix.version))

    def _place(self) -> None:
        """Serve the first job of all shapes that could go anywhere, again and again, until none can."""
        market, queue = self._cluster.market, self._cluster.queue
        opened = Openings(market.opened, queue.least_cpu_milli)
        later: list[tuple[Turn, int, Shape]] = []
        passed: list[QueuedJob] = []
        self._work = 0
        for shape in self._in_turn(later, opened):
            if self._work >= _BUDGET or len(self._auctions.running) >= _MAX_OPEN_AUCTIONS:
                market.opened = dict.fromkeys(opened.pruned())
                break
            if not (queued := shape.head()):
                queue.relist(shape)
                continue
            breadth = market.breadth(shape.request)
            few = len(opened) <= breadth // _GROUPS_PER_NODE + len(queued.placed)
            among = opened.pruned() if few and shape not in queue.fresh else None
            work, fresh = self._work, shape in queue.fresh
            no_room = self._serve(queued, among)
            # Only a look that got somewhere counts, or a pass could stop at the same place for ever.
            if among is None and (self._work > work or (fresh and no_room)):
                self._work += 1 + breadth // _GROUPS_PER_WORK
            if no_room:
                if among is None:
                    shape.blocked = not any(other.shape is shape for other in passed)
                queue.fresh.pop(shape, None)
                continue
            if shape.head() is queued and self._work < _BUDGET:
                shape.pop()
                passed.append(queued)
                shape.blocked = False
            if head := shape.head():
                heapq.heappush(later, (head.turn, id(shape), shape))
            queue.relist(shape)
        else:
            market.opened.clear()
        for queued in passed:
            queue.put_back(queued)
            self._recheck_soon(queued)

    def _in_turn(self, later: list[tuple[Turn, int, Shape]], opened: Openings) -> Iterator[Shape]:
        """The fresh shapes, and those that an opened node may help, merged with those put into `later`."""
        queue = self._cluster.queue
        later.extend((shape.listed_at, id(shape), shape) for shape in queue.fresh if shape.listed_at)
        heapq.heapify(later)
        was_fresh = set(queue.fresh)
        for turn, shape in list(queue.order) if opened else ():
            while later and later[0][0] <= turn:
                yield heapq.heappop(later)[2]
            if shape not in was_fresh and opened.could_take(shape.request.need):
                yield shape
            elif not opened:
                break
        while later:
            yield heapq.heappop(later)[2]

    def _serve(self, queued: QueuedJob, among: list[NodeState] | None) -> bool:
        """Auction what the job has waiting. True if that stopped because no node has room for its shape."""
        if queued.pins is not None:
            self._serve_pinned(queued, queued.pins, among)
            return False
        if queued.job.spec.pools is not None:
            return self._serve_pooled(queued, among)
        return self._auction(queued, queued.request, among, queued.wanted)

    def _serve_pinned(self, queued: QueuedJob, pins: dict[str, int], among: list[NodeState] | None) -> None:
        cluster, tasks, need = self._cluster, queued.job.tasks, queued.request.need
        names = [tasks[index].node for index in queued.due] if among is None else [p.name for p in among]
        for name in names:
            index, node = pins.get(name), cluster.nodes.get(name)
            if index in queued.due and node and node.room.covers(need) and self._work < _BUDGET:
                shortlist = self._shortlist(queued, queued.request, [node])
                shortlist.for_task(histories(cluster, queued, index))
                self._work += _RERUN_WORK * self._auctions.open(queued, index, 1, shortlist)

    def _serve_pooled(self, queued: QueuedJob, among: list[NodeState] | None) -> bool:
        """Give each pool its part. When one cannot hold that, split what is left over the others."""
        cluster = self._cluster
        pools, count = pool_terms(cluster, queued, queued.by_pool), queued.active + queued.wanted
        full: dict[str, bool] = {}
        while queued.wanted and self._work < _BUDGET:
            parts = split(queued.job.id, count, pools)
            pool = next((name for name, part in parts.items() if part > pools[name].current), None)
            if pool is None:
                return len(full) == len(pools) and all(full.values())
            before, current = queued.active, pools[pool].current
            no_room = self._auction(
                queued, request_in(cluster, queued.request, pool), among, parts[pool] - current
            )
            current += queued.active - before
            pools[pool] = pools[pool]._replace(current=current)
            if current < parts[pool]:
                pools[pool], full[pool] = pools[pool]._replace(capacity=current), no_room
        return False

    def _auction(
        self, queued: QueuedJob, request: PlacementRequest, among: list[NodeState] | None, most: int
    ) -> bool:
        shortlist = self._shortlist(queued, request, among)
        for index in list(islice(queued.due, _RERUNS_PER_PASS)):
            if not most:
                break
            shortlist.for_task(histories(self._cluster, queued, index))
            if self._auctions.open(queued, index, 1, shortlist):
                self._work += _RERUN_WORK
                most -= 1
            elif not shortlist.passed_over:
                return True
            else:
                queued.due[index] = queued.due.pop(index)
        shortlist.for_task({})
        most = min(most, queued.unplanned)
        while most and self._work < _BUDGET:
            wanted = min(most, MAX_AUCTION_TASKS)
            placed = self._auctions.open(queued, None, wanted, shortlist)
            self._work += placed
            most -= placed
            if placed < wanted:
                return not shortlist.passed_over
        return False

    def _shortlist(
        self, queued: QueuedJob, request: PlacementRequest, among: list[NodeState] | None
    ) -> Shortlist:
        cluster = self._cluster
        barred, reserved = (
            queued.barred(cluster.now.mono),
            closed_to(cluster, queued) if cluster.reserved else (),
        )
        barred, closed = (
            barred + cluster.health.barred(queued),
            [*reserved, *cluster.health.closed_to(queued)],
        )
        return Shortlist(
            cluster.market, request, among, queued.placed, dict.fromkeys(barred), dict.fromkeys(closed)
        )

    def _recheck_soon(self, queued: QueuedJob) -> None:
        """A job that passed over a node with room may get it without any event, as its history changes."""
        cluster = self._cluster
        if queued.due and queued.recheck_at <= cluster.now.mono:
            queued.recheck_at = cluster.now.mono + _RECHECK_S
            cluster.after(_RECHECK_S, partial(cluster.queue.wake, queued))

"""The scheduling pass: order, plan, auction, commit."""

from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.auction.auctions import Auction, Auctions
from bidwire_requester.auction.commit import commit
from bidwire_requester.auction.preemptions import Preemptions
from bidwire_requester.auction.prefetch import offer_prefetch
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.plan import plan_job
from bidwire_requester.queue.order import Order
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.protocol.messages import Bid, Decline


class Scheduler:
    def __init__(self, cluster: SchedulerState, auctions: Auctions, delivery: Delivery) -> None:
        self._cluster, self._auctions, self._delivery = cluster, auctions, delivery
        self.preemptions = Preemptions(cluster, auctions, delivery)

    def run(self) -> None:
        cluster, auctions = self._cluster, self._auctions
        cluster.node_index.renew_mix(cluster.clock.mono, cluster.first_number)
        self.preemptions.settle()
        for bound in cluster.queue.to_bind(cluster.node_index.membership):
            self._bind(bound)
        if self.has_work:
            # 1. Order: who is next, and on which nodes anything has changed for it.
            order = Order(cluster.queue, cluster.node_index, cluster.clock)
            while auctions.may_open and (queued := order.next_job()):
                # 2. Plan: where its tasks would go. This changes nothing.
                plan = plan_job(cluster, queued, order.among, order.budget, most=order.most)
                # 3. Auction: hold that room, and ask the planned nodes and the runners-up.
                for lot in plan.lots:
                    auctions.open(queued, lot)
                order.served(queued, plan.no_room, plan.skipped, plan.work, plan.tasks)
            order.finish()
        if not cluster.queue.order:
            cluster.node_index.opened.clear()
        if cluster.queue.prefetching and not self.has_work:
            offer_prefetch(cluster, auctions)

    def answered(self, node: NodeState, answer: Bid | Decline) -> None:
        if auction := self._auctions.answered(node, answer):
            self._closed(auction)

    def expire_auctions(self) -> None:
        for auction in self._auctions.expire():
            self._closed(auction)

    def _closed(self, auction: Auction) -> None:
        # 4. Commit: one record has all of its awards. A preemption commits its own, once the room is free.
        if auction.stopping is None:
            commit(self._cluster, self._delivery, auction)

    @property
    def has_work(self) -> bool:
        queue = self._cluster.queue
        return (
            bool(queue.fresh or (self._cluster.node_index.opened and queue.order)) and self._auctions.may_open
        )

    def _bind(self, queued: QueuedJob) -> None:
        """Have a job whose tasks are bound to nodes follow those that came and went."""
        cluster, nodes = self._cluster, self._cluster.state.nodes
        suitable = [node.name for node in cluster.node_index.suitable(queued.request)]
        for record in queued.kind.bind(queued.job, suitable, nodes, cluster.clock.wall):
            cluster.record(record)
        if not queued.closed:
            queued.set_pins({name for name in suitable if not nodes[name].draining})
            cluster.queue.wake(queued)

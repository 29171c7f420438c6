"""What a pool's next node is expected to take: what its stated shape suits, less what real ones turn down.

Without the second part, a job that they decline would have them launched, idle and terminated for ever.
"""

from collections.abc import Collection

from requester.autoscale.backoff import Backoff
from requester.autoscale.packing import how_many, room_after
from requester.nodes.market import Kind, Terms
from requester.nodes.node_state import Peer
from requester.queue.waiting import Ticket
from requester.ranking.chain import Demand, cause_in, objections, rank_node
from requester.scheduler_state import Books
from shared.node_info import NodeInfo, offered_room
from shared.resources import fits, whole_room
from shared.units import format_duration

_FIRST_REFUSAL_S = 600.0
_DAY_S = 86400.0


class Prospect:
    """`room` is what the node will have left once the cluster's daemons run on it."""

    def __init__(self, books: Books, info: NodeInfo) -> None:
        self._books, self._kind = books, Kind(info)
        self.hardware, self.room = info.hardware, whole_room(info.hardware)
        self._peers: Collection[Peer] = ()
        self._now = 0.0
        self._suspended: list[Peer] = []
        # By a shape's demand, or by a job's id.
        self._refusals: dict[Demand | str, Backoff] = {}

    def refresh(self, peers: Collection[Peer], now: float) -> None:
        """`peers` are the pool's launched nodes that are connected."""
        self._peers, self._now = peers, now
        self._suspended = [peer for peer in peers if self._books.health.describe(peer)]
        self._refusals = {key: each for key, each in self._refusals.items() if now < each.until + _DAY_S}
        self.room = whole_room(self.hardware)
        for ticket in self._books.queue.on_every_node:
            if ticket.job.spec.type == "daemon" and not ticket.job.awaits and self.holds(ticket.terms):
                self.room = room_after(self.hardware, self.room, ticket.terms.need, 1)

    @property
    def has_refused(self) -> bool:
        return bool(self._refusals or self._suspended)

    def merit(self, terms: Terms) -> int:
        return self._kind.merit(terms)

    def holds(self, terms: Terms) -> int:
        """How many such tasks one node takes."""
        return how_many(self.hardware, self.room, terms.need) if self.merit(terms) >= 0 else 0

    def why_not(self, terms: Terms) -> str:
        return (
            cause_in(objections(terms.demand, self._kind.info)) or "daemon jobs would leave too little of it"
        )

    def takes_shape(self, terms: Terms) -> bool:
        if not self.holds(terms):
            return False
        if any(self._could_run(peer, terms) for peer in self._peers):
            self._refusals.pop(terms.demand, None)
        elif peer := next(iter(self._peers), None):
            withheld = f"a GPU is not on offer: {next(iter(peer.info.withheld_gpus.values()), '')}"
            cause = rank_node(terms.demand, peer.info).exclusion or withheld
            self._refuse(terms.demand, f"{peer.name} is not as its `node` table says: {cause}")
        return not self._refusal(terms.demand)

    def takes_job(self, ticket: Ticket) -> bool:
        job = ticket.job.id
        declines = (item for item in ticket.declines.items() if item[0] in self._peers and not item[1].busy)
        failing = [p for p in self._suspended if self._books.health.most_tasks(ticket, p) is not None]
        if any(peer in self._peers and peer not in failing for peer in ticket.placed):
            self._refusals.pop(job, None)
        elif first := next(declines, None):
            self._refuse(job, f"{first[0].name} declined: {first[1].reason}")
        elif failing:
            self._refuse(job, f"its tasks keep failing on {failing[0].name}")
        return not self._refusal(job)

    def refusal_of(self, ticket: Ticket) -> str | None:
        refusal = self._refusal(ticket.terms.demand) or self._refusal(ticket.job.id)
        return (
            f"for {format_duration(refusal.until - self._now)}, since {refusal.problem}" if refusal else None
        )

    def _could_run(self, peer: Peer, terms: Terms) -> bool:
        info = peer.info
        return self._books.market.merit(terms, peer) >= 0 and fits(
            info.hardware, offered_room(info), terms.need
        )

    def _refusal(self, key: Demand | str) -> Backoff | None:
        found = self._refusals.get(key)
        return found if found and self._now < found.until else None

    def _refuse(self, key: Demand | str, problem: str) -> None:
        self._refusals.setdefault(key, Backoff(_FIRST_REFUSAL_S, _DAY_S, 4.0)).fail(problem, self._now)

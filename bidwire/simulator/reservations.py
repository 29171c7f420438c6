"""Nodes held for jobs that have waited too long, by the rule and the forecasts that the requester uses."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from bidwire.simulator.cluster import Cluster, Request
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.forecast import (
    MAX_RESERVATIONS,
    Forecast,
    Occupant,
    forecast,
    outgrows,
    yields_to,
)
from bidwire_shared.model.resources import Resources
from bidwire_shared.pricing.quote import free_gpu


class Reservation(NamedTuple):
    number: int
    need: Resources


class Reservations:
    """Jobs are known by their number, which is also their order in the queue."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.held: dict[NodeState, Reservation] = {}
        # The running jobs that will end, with the time that their timeouts give.
        self.ends_by: dict[int, float] = {}
        # Jobs that never end are in the way of these on every node.
        self._hopeless: set[Request] = set()

    def review(self, starved: Iterable[tuple[int, Request]], now: float) -> None:
        """Give a node to each of these jobs, oldest first, unless one held for an older job suits it."""
        for number, request in starved:
            if len(self.held) == MAX_RESERVATIONS:
                return
            suitable, need = self._cluster.suitable(request), request.terms.need
            if request in self._hopeless or any(
                holder.number <= number and peer in suitable for peer, holder in self.held.items()
            ):
                continue
            ranks = {
                peer: (found.distance, -free_gpu(peer.room) * need.gpu_count, -peer.room.cpu_milli)
                for peer in suitable
                if peer not in self.held
                and any(outgrows(need, other) for other, _ in peer.claims.values())
                and (found := self._forecast(peer, need, now))
            }
            if ranks:
                self.held[min(ranks, key=ranks.__getitem__)] = Reservation(number, need)
            elif not any(self._forecast(peer, need, now) for peer in suitable):
                self._hopeless.add(request)

    def started(self, number: int, on: NodeState, now: float) -> list[NodeState]:
        """Give up, and return, the node that the job held, and the one that it has taken for good."""
        released = [
            peer
            for peer, holder in self.held.items()
            if holder.number == number or (peer is on and not self._forecast(peer, holder.need, now))
        ]
        for peer in released:
            del self.held[peer]
        return released

    def barred(self, number: int, need: Resources, ends_by: float, now: float) -> list[NodeState]:
        """The nodes where this job could delay one that it must yield to."""
        return [
            peer
            for peer, holder in self.held.items()
            if yields_to((0, number), need, (0, holder.number), holder.need)
            and not (ends_by < math.inf and self.window(peer, now).admits(ends_by))
        ]

    def window(self, peer: NodeState, now: float) -> Forecast:
        """When a held node will have room for its job."""
        found = self._forecast(peer, self.held[peer].need, now)
        assert found
        return found

    def idle_gpu_milli(self) -> int:
        return sum(free_gpu(peer.room) for peer in self.held)

    def _forecast(self, peer: NodeState, need: Resources, now: float) -> Forecast | None:
        tenants = (Occupant(self.ends_by[n], *claim) for n, claim in peer.claims.items() if n in self.ends_by)
        return forecast(peer.info.hardware, peer.room, need, tenants, now)

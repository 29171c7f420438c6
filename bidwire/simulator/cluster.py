"""The simulated cluster: the requester's own market, with nodes that bid exactly as it estimates."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire_requester.nodes.market import Market, PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.ranking.chain import demand_of
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Resources, Shares, fits, whole_room
from bidwire_shared.pricing.fgd import typical_demand
from bidwire_shared.pricing.mix import MixLearner, mix_of
from bidwire_shared.pricing.quote import device_choices, device_shares, gpu_part


class Place(NamedTuple):
    node: str
    shares: Shares


class Request(NamedTuple):
    """What a job asks of the market. `only` is the one node that it is bound to, if any."""

    terms: PlacementRequest
    only: NodeState | None


class Cluster:
    """With `bidders`, a job goes to the cheapest of so many random nodes with room, not of them all."""

    def __init__(
        self,
        nodes: Sequence[TraceNode],
        jobs: Sequence[TraceJob],
        policy: str,
        seed: int,
        bidders: int | None,
    ) -> None:
        self._rng = random.Random(seed)
        # The market keeps a node's random rank until its room changes, which packs better than chance does.
        self._at_random = policy == "random"
        self._bidders = 1 if self._at_random else bidders
        self._market = market = Market(self._rng, policy, fixed_order=policy == "fgd")
        # Each set of allowed nodes becomes a label, which the job selects.
        sets = dict.fromkeys(job.nodes for job in jobs if job.nodes is not None and len(job.nodes) != 1)
        self._labels = {names: f"set{number}" for number, names in enumerate(sets)}
        self.peers: dict[str, NodeState] = {}
        for node in self._rng.sample(nodes, len(nodes)):
            labels = {label: "yes" for names, label in self._labels.items() if node.name in names}
            info = NodeInfo(node.name, node.hardware, ("",) * len(node.hardware.gpus), labels=labels)
            peer = self.peers[node.name] = NodeState(info)
            market.enter(peer)
            market.offer(peer)
        self._pool = list(self.peers.values())
        self._requests: dict[tuple[Resources, frozenset[str] | None], Request] = {}
        self._suitable: dict[Request, dict[NodeState, None]] = {}
        self._siblings: defaultdict[str, Counter[NodeState]] = defaultdict(Counter)
        # Like one auction, tasks of a group that arrive in a row share a shortlist.
        self._kept: tuple[tuple[str, Request], Shortlist] | None = None
        # The other policies know the whole trace beforehand, as in the paper.
        self._learner = MixLearner() if policy == "auto" else None
        if not self._learner:
            market.use_mix(mix_of(typical_demand(job.need for job in jobs), market.supply))

    def submit(self, job: TraceJob, now: float) -> Request:
        market = self._market
        if self._learner:
            self._learner.observe(job.need, 1)
            if mix := self._learner.renew(market.supply, now):
                market.use_mix(mix)
                self._kept = None
        if (key := (job.need, job.nodes)) not in self._requests:
            select = "" if job.nodes is None else self._labels.get(job.nodes, "")
            only = self.peers[min(job.nodes)] if job.nodes and len(job.nodes) == 1 else None
            demand = demand_of(JobSpec(resources=job.need, select=select), "")
            self._requests[key] = Request(market.request(demand, "auto"), only)
        return self._requests[key]

    def suitable(self, request: Request) -> dict[NodeState, None]:
        """The nodes that could take the job if they were empty."""
        if request not in self._suitable:
            peers = [request.only] if request.only else self._market.suitable(request.terms)
            self._suitable[request] = dict.fromkeys(
                p for p in peers if fits(p.info.hardware, whole_room(p.info.hardware), request.terms.need)
            )
        return self._suitable[request]

    def start(
        self,
        number: int,
        job: TraceJob,
        request: Request,
        among: list[NodeState] | None,
        barred: Collection[NodeState],
    ) -> Place | None:
        """Give the job the best node with room, if there is one."""
        terms = request.terms
        kept, self._kept = self._kept, None
        if request.only:
            among = [request.only]
        elif self._bidders:
            pool = self._pool if among is None else among.copy()
            among = self._random_bidders(terms, pool, barred, self._bidders)
        key = (job.group, request) if job.group and among is None and not barred else None
        if kept and kept[0] == key:
            shortlist = kept[1]
        else:
            shortlist = Shortlist(self._market, terms, among, self._siblings[job.group], barred)
        self._kept = key and (key, shortlist)
        if not (best := shortlist.pop()):
            return None
        peer = best.entry.node
        shares = self._random_devices(peer, terms.need) if self._at_random else best.quote.shares
        peer.claim(number, terms.need, shares)
        self._market.moved(peer)
        if job.group:
            self._siblings[job.group][peer] += 1
        if key:
            shortlist.add(peer)
        return Place(peer.name, shares)

    def end(self, number: int, job: TraceJob, place: Place) -> NodeState:
        peer = self.peers[place.node]
        peer.release(number)
        self._market.moved(peer)
        self._kept = None
        if job.group:
            siblings = self._siblings[job.group]
            siblings[peer] -= 1
            if not siblings[peer]:
                del siblings[peer]
        return peer

    def _random_bidders(
        self, terms: PlacementRequest, pool: list[NodeState], barred: Collection[NodeState], wanted: int
    ) -> list[NodeState]:
        """Shuffles the pool only as far as it has to look."""
        found: list[NodeState] = []
        for place in range(len(pool)):
            drawn = place + int(self._rng.random() * (len(pool) - place))
            peer = pool[drawn]
            pool[drawn], pool[place] = pool[place], peer
            if has_room(peer, terms.need) and peer not in barred and self._market.rank(terms, peer) >= 0:
                found.append(peer)
                if len(found) == wanted:
                    break
        return found

    def _random_devices(self, peer: NodeState, need: Resources) -> Shares:
        shares, free = device_shares(peer.info.hardware, gpu_part(need)), peer.room.gpu_milli
        usable = [(index, share) for index, share in enumerate(shares) if 0 < share <= free[index]]
        return tuple(sorted(self._rng.sample(usable, need.gpu_count)))


def has_room(peer: NodeState, need: Resources) -> bool:
    room = peer.room
    return room.covers(need) and bool(device_choices(peer.info.hardware, room.gpu_milli, gpu_part(need)))

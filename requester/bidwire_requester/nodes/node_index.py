"""The nodes on offer, grouped by state, with their ranks and prices.

Nodes that differ only in name are one class, and those of a class with equal room are one group. Ranks
are cached on classes and prices on groups, so a shortlist prices only the states that are new to it.
"""

import random
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.ranking.chain import draw_tiebreak, rank_node, uses_node_files
from bidwire_requester.ranking.ranker import Demand
from bidwire_shared.model.job import JobSpec, Placement
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import WHOLE_GPU, Hardware, Room
from bidwire_shared.model.selectors import parse_selectors
from bidwire_shared.pricing.mix import Mix, MixLearner
from bidwire_shared.pricing.placement import Lead, lead_resource
from bidwire_shared.pricing.pricer import Pricer, Quote
from bidwire_shared.wire import encode

_MAX_REQUESTS = 20_000
_MAX_GROUP_QUOTES = 512
_MAX_LISTINGS = 512
_MAX_CHANGES = 8192
_LAZY_GROUPS = 64


class PlacementRequest:
    """What tasks ask of the index. There is one object for equal terms, so that it hashes by identity."""

    def __init__(self, demand: Demand, placement: Placement) -> None:
        self.demand = demand
        self.need = demand.resources
        self.placement = placement
        by_name = [selector for selector in parse_selectors(demand.select) if selector.key == "name"]
        self.by_name = bool(by_name)
        # The only nodes that it could use, if it lists them.
        self.names = next((s.values for s in by_name if s.operator == "in" and not s.favoured), None)
        self.lead: Lead = "cpu"
        self.lead_as_of = -1


class NodeClass:
    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.members: dict[NodeState, None] = {}
        self.ranks_by_request: dict[PlacementRequest, int] = {}

    def rank(self, request: PlacementRequest) -> int:
        rank = self.ranks_by_request.get(request)
        if rank is None:
            if len(self.ranks_by_request) >= _MAX_REQUESTS:
                self.ranks_by_request.clear()
            rank = self.ranks_by_request[request] = rank_node(request.demand, self.info).rank
        return rank


class GroupEntry(NamedTuple):
    """A node's place in its group. The random rank is drawn anew each time its room changes."""

    minus_tiebreak: int
    turn: int
    node: NodeState


class NodeGroup:
    def __init__(self, node_class: NodeClass, room: Room) -> None:
        self.node_class = node_class
        self.room = room
        self.offered: list[GroupEntry] = []
        self.quotes: dict[PlacementRequest, Quote | None] = {}


class NodeIndex:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self.pricer = Pricer(Mix())
        self._learner = MixLearner()
        self.supply: Counter[Hardware] = Counter()
        self.node_classes: dict[NodeClass, None] = {}
        self.groups: dict[tuple[NodeClass, Room], NodeGroup] = {}
        # The same groups by the bit length of their free CPU, so that full nodes cost a shortlist nothing.
        self._by_cpu: dict[int, dict[NodeGroup, None]] = {}
        self.offered: dict[NodeState, tuple[NodeGroup, GroupEntry]] = {}
        # Nodes that may take something that they could not at the last scheduling pass.
        self.opened: dict[NodeState, None] = {}
        self._known_classes: WeakValueDictionary[bytes, NodeClass] = WeakValueDictionary()
        self._members: dict[NodeState, tuple[NodeClass, NodeClass]] = {}
        self._named: dict[str, NodeState] = {}
        # The nodes that list each key among their `holds`.
        self.holders: dict[str, dict[NodeState, None]] = {}
        # The nodes that have a GPU which they do not offer.
        self.withholding: dict[NodeState, None] = {}
        self._requests: dict[tuple[Demand, Placement], PlacementRequest] = {}
        # The clients that some node has trusted by name, and what to call when there are more.
        self._trusted: set[str] = set()
        self.on_more_trusted: Callable[[], None] = lambda: None
        self._turns = count()
        # It grows whenever a node enters or leaves.
        self.membership = 0
        # The groups whose entries changed, and each kept listing with how many of those it has seen.
        self._changes: list[NodeGroup] = []
        self._listings: dict[PlacementRequest, tuple[int, list[Candidate]]] = {}

    def request(self, demand: Demand, placement: Placement) -> PlacementRequest:
        request = self._requests.get((demand, placement))
        if request is None:
            if len(self._requests) >= _MAX_REQUESTS:
                self._requests.clear()
            request = self._requests[demand, placement] = PlacementRequest(demand, placement)
        return request

    def for_untrusted(self, request: PlacementRequest, owner: str) -> PlacementRequest:
        """The same request from a client who does not own the cluster."""
        if not uses_node_files(request.demand):
            return request
        demand = replace(request.demand, untrusted=True, owner=owner if owner in self._trusted else "")
        return self.request(demand, request.placement)

    def observe(self, spec: JobSpec) -> None:
        """Count a submitted job toward the mix of demand that prices fragmentation."""
        self._learner.observe(spec.resources, spec.count)

    def renew_mix(self, now: float, first_version: int) -> None:
        wanted = self._learner.due(now) and any(hardware.gpus for hardware in self.supply)
        if wanted and (mix := self._learner.renew(self.supply, now)):
            self.use_mix(replace(mix, version=first_version + mix.version))

    def use_mix(self, mix: Mix) -> None:
        self.pricer = Pricer(mix)
        self._listings.clear()
        for group in self.groups.values():
            group.quotes.clear()

    def enter(self, node: NodeState) -> None:
        """Count a node as part of the cluster, on offer or not, under its current info."""
        self.leave(node)
        info = node.info
        labels = {key: value for key, value in sorted(info.labels.items()) if key != "name"}
        gpu_ids = ("",) * len(info.gpu_ids)
        nameless = replace(info, name="-", labels=labels, gpu_ids=gpu_ids, withheld_gpus={}, holds=())
        if info.volume_ids:
            nameless = replace(nameless, volume_ids=("",) * len(info.volume_ids), withheld_volumes={})
        node_class = self._known_classes.setdefault(encode(nameless), NodeClass(nameless))
        node_class.members[node] = self.node_classes[node_class] = None
        self._members[node] = (node_class, NodeClass(info))
        self._named[node.name] = node
        for key in info.holds:
            self.holders.setdefault(key, {})[node] = None
        if info.withheld_gpus:
            self.withholding[node] = None
        self.supply[info.hardware] += 1
        self.membership += 1
        if not self._trusted.issuperset(info.trusts):
            self._trusted.update(info.trusts)
            self.on_more_trusted()

    def leave(self, node: NodeState) -> None:
        if node in self._members:
            self.withdraw(node)
            self.withholding.pop(node, None)
            node_class, its_own = self._members.pop(node)
            for key in set(its_own.info.holds):
                del self.holders[key][node]
                if not self.holders[key]:
                    del self.holders[key]
            del node_class.members[node], self._named[node.name]
            if not node_class.members:
                del self.node_classes[node_class]
            self.supply[node_class.info.hardware] -= 1
            if not self.supply[node_class.info.hardware]:
                del self.supply[node_class.info.hardware]
            self.membership += 1

    def offer(self, node: NodeState) -> None:
        if node not in self.offered:
            self._add_entry(node)
            self.opened[node] = None

    def withdraw(self, node: NodeState) -> None:
        if node in self.offered:
            self._remove_entry(node)
            self.opened.pop(node, None)

    def moved(self, node: NodeState, gained: bool = False) -> None:
        """Call after a change to a node's room."""
        if node in self.offered and self.offered[node][0].room != node.room:
            self._remove_entry(node)
            self._add_entry(node)
        if gained and node in self.offered:
            self.opened[node] = None

    def _add_entry(self, node: NodeState) -> None:
        node_class = self.class_of(node)
        group = self.groups.get((node_class, node.room))
        if group is None:
            group = self.groups[node_class, node.room] = NodeGroup(node_class, node.room)
            self._by_cpu.setdefault(node.room.cpu_milli.bit_length(), {})[group] = None
        entry = GroupEntry(-self._draw_tiebreak(node), next(self._turns), node)
        insort(group.offered, entry)
        self.offered[node] = (group, entry)
        self._note_change(group)

    def _draw_tiebreak(self, node: NodeState) -> int:
        return draw_tiebreak(self._rng)

    def _remove_entry(self, node: NodeState) -> None:
        group, entry = self.offered.pop(node)
        del group.offered[bisect_left(group.offered, entry)]
        if not group.offered:
            del self.groups[group.node_class, group.room]
            del self._by_cpu[group.room.cpu_milli.bit_length()][group]
            group.quotes.clear()
        self._note_change(group)

    def _note_change(self, group: NodeGroup) -> None:
        if len(self._changes) >= _MAX_CHANGES:
            self._changes.clear()
            self._listings.clear()
        self._changes.append(group)

    def tiebreak(self, node: NodeState) -> int:
        return -self.offered[node][1].minus_tiebreak if node in self.offered else 0

    def rank(self, request: PlacementRequest, node: NodeState) -> int:
        """The chain's total without the random rank, for a task with no history there."""
        node_class, its_own = self._members[node]
        return (its_own if request.by_name else node_class).rank(request)

    def suitable(self, request: PlacementRequest) -> Iterator[NodeState]:
        """The nodes that could take such a task if they were empty, on offer now or not."""
        if request.by_name:
            names = self._named if request.names is None else dict.fromkeys(request.names)
            return (
                node for node in filter(None, map(self._named.get, names)) if self.rank(request, node) >= 0
            )
        return chain.from_iterable(its.members for its in self.node_classes if its.rank(request) >= 0)

    def lead(self, request: PlacementRequest) -> Lead:
        if request.lead_as_of != self.membership:
            priced, request.lead_as_of = request.lead_as_of >= 0, self.membership
            sizes = [
                (k.info.hardware, len(k.members))
                for k in self.node_classes
                if request.by_name or k.rank(request) >= 0
            ]
            lead = lead_resource(
                request.need,
                sum(hardware.cpu_milli * n for hardware, n in sizes),
                sum(hardware.memory_bytes * n for hardware, n in sizes),
                sum(len(hardware.gpus) * WHOLE_GPU * n for hardware, n in sizes),
            )
            if lead != request.lead:
                request.lead = lead
                self._listings.pop(request, None)
                for group in self.groups.values() if priced else ():
                    group.quotes.pop(request, None)
        return request.lead

    def price(self, request: PlacementRequest, groups: list[NodeGroup]) -> None:
        """Fill in `quotes` for the groups, for a job with no task there yet."""
        missing = [group for group in groups if request not in group.quotes]
        if missing:
            states = [(group.node_class.info.hardware, group.room) for group in missing]
            quotes = self.pricer.quotes(request.need, states, request.placement, request.lead)
            for group, quote in zip(missing, quotes, strict=True):
                if len(group.quotes) >= _MAX_GROUP_QUOTES:
                    group.quotes.clear()
                group.quotes[request] = quote

    def class_of(self, node: NodeState) -> NodeClass:
        return self._members[node][0]

    def quote(self, request: PlacementRequest, node: NodeState, room: Room, siblings: int) -> Quote | None:
        """If the node had this room, and so many of the job's tasks."""
        if not siblings and (group := self.groups.get((self.class_of(node), room))):
            self.price(request, [group])
            return group.quotes[request]
        states = [(node.info.hardware, room)]
        return self.pricer.quotes(request.need, states, request.placement, request.lead, siblings)[0]

    def _roomy(self, request: PlacementRequest) -> list[dict[NodeGroup, None]]:
        least = request.need.cpu_milli.bit_length()
        return [groups for bits, groups in self._by_cpu.items() if bits >= least]

    def breadth(self, request: PlacementRequest) -> int:
        """At most how many groups a listing has to look at."""
        return sum(map(len, self._roomy(request)))

    def listing(self, request: PlacementRequest) -> "list[Candidate]":
        """The first node of each group with room, best first, in a list that the caller may change."""
        seen, listed = self._listings.pop(request, (None, []))
        if seen is None or len(self._changes) - seen > self.breadth(request):
            changed, listed = dict.fromkeys(chain.from_iterable(self._roomy(request))), []
        else:
            changed = dict.fromkeys(self._changes[seen:])
        groups = [
            c
            for c in changed
            if c.offered and c.room.covers(request.need) and c.node_class.rank(request) >= 0
        ]
        if not listed and (series := self._lazy_listing(request, groups)):
            return series
        self.price(request, groups)
        listed = [candidate for candidate in listed if candidate.rest not in changed]
        listed += [
            Candidate(-group.node_class.rank(request), quote.price, group.offered[0], False, quote, group)
            for group in groups
            if (quote := group.quotes[request])
        ]
        listed.sort()
        if len(self._listings) >= _MAX_LISTINGS:
            del self._listings[next(iter(self._listings))]
        self._listings[request] = (len(self._changes), listed)
        return listed.copy()

    def _lazy_listing(self, request: PlacementRequest, groups: list[NodeGroup]) -> "list[Candidate] | None":
        """A listing that prices groups only as they are reached, where that saves much.

        On nodes of one kind without GPUs, the price follows the free amount of the lead resource, unless
        the task has volumes.
        """
        if len(groups) < _LAZY_GROUPS or request.need.volumes:
            return None
        by_class: defaultdict[NodeClass, list[NodeGroup]] = defaultdict(list)
        for group in groups:
            by_class[group.node_class].append(group)
        saved = sum(len(its) - 1 for node_class, its in by_class.items() if not node_class.info.hardware.gpus)
        if saved * 2 < len(groups):
            return None
        amount = attrgetter("room.memory_bytes" if request.lead == "memory" else "room.cpu_milli")
        listed = []
        for node_class, its in by_class.items():
            if node_class.info.hardware.gpus:
                self.price(request, its)
                series = [[group] for group in its]
            else:
                series = [sorted(its, key=amount, reverse=request.placement == "spread")]
            for run in series:
                rest = self._price_in_turn(request, run)
                listed += [first._replace(rest=rest) for first in islice(rest, 1)]
        return sorted(listed)

    def _price_in_turn(self, request: PlacementRequest, groups: list[NodeGroup]) -> "Iterator[Candidate]":
        for group in groups:
            self.price(request, [group])
            if quote := group.quotes[request]:
                for entry in group.offered.copy():
                    yield Candidate(-group.node_class.rank(request), quote.price, entry, False, quote, None)


class Candidate(NamedTuple):
    """Sorts best first: by the chain's total, then the estimated price, then the random rank."""

    minus_rank: int
    price: float
    entry: GroupEntry
    # A node may be listed both by itself and as its group's first, and the two must differ by here.
    alone: bool
    quote: Quote
    # The nodes that follow this one, such as the others of its group. They are listed only when needed.
    rest: "NodeGroup | Iterator[Candidate] | None"

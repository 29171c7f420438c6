import random

from bidwire_requester.nodes import node_index as market_module
from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.ranking.chain import demand_of
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources
from bidwire_shared.pricing.mix import mix_of


def test_a_kept_listing_always_equals_one_made_afresh(monkeypatch):
    monkeypatch.setattr(market_module, "_MAX_CHANGES", 50)
    rng = random.Random(1)
    node_index = NodeIndex(rng)
    peers = []
    for number in range(24):
        gpus = (Device("T4"),) * (number % 3)
        peers.append(NodeState(NodeInfo(f"n{number}", Hardware(8000, 0, 0, gpus), ("",) * len(gpus))))
        node_index.enter(peers[-1])
        node_index.offer(peers[-1])
    needs = [Resources(2000), Resources(gpu_milli=400), Resources(3000, gpu_milli=1000)]
    for key in range(600):
        terms = node_index.request(demand_of(JobSpec(resources=rng.choice(needs)), ""), "auto")
        listing = node_index.listing(terms)
        afresh = [
            (quote.price, cell.offered[0])
            for cell in node_index.groups.values()
            for quote in node_index.pricer.quotes(terms.need, [(cell.node_class.info.hardware, cell.room)])
            if quote
        ]
        assert [(candidate.price, candidate.entry) for candidate in listing] == sorted(afresh)
        if listing:
            best = listing.pop(0)
            best.entry.node.claim(key, terms.need, best.quote.shares)
            node_index.moved(best.entry.node)
        node_state = rng.choice(peers)
        if node_state.claims:
            node_state.release(next(iter(node_state.claims)))
            node_index.moved(node_state)
        (node_index.withdraw if rng.random() < 0.1 else node_index.offer)(node_state)
        if key % 70 == 0:
            node_index.use_mix(mix_of({need: rng.random() for need in needs}, node_index.supply))


def test_a_job_that_lists_its_nodes_ranks_no_others(monkeypatch):
    node_index, ranked, rank = NodeIndex(random.Random(1)), set(), NodeIndex.rank
    for name in "abcd":
        node_index.enter(node := NodeState(NodeInfo(name, Hardware(8000, 0, 0), labels={"name": name})))
    node_index.leave(node)
    monkeypatch.setattr(NodeIndex, "rank", lambda *args: ranked.add(args[2].name) or rank(*args))

    def suitable(select):
        request = node_index.request(demand_of(JobSpec(select=select), ""), "auto")
        return [node.name for node in node_index.suitable(request)]

    assert suitable("name in (b, b, d, gone)") == ["b"] and ranked == {"b"}
    assert suitable("name!=b") == ["a", "c"]
    assert suitable("favour_name=b") == ["a", "b", "c"]

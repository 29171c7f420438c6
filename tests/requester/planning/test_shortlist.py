"""However the index groups, caches and defers prices, nodes come in the order that pricing each gives."""

import random
from collections import Counter

import pytest

from bidwire_requester.nodes.node_index import NodeIndex
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.shortlist import Shortlist
from bidwire_requester.ranking.chain import demand_of
from bidwire_requester.ranking.ranker import History
from bidwire_shared.model.resources import Resources, fits
from tests.faults.scenario import job, node


@pytest.mark.parametrize("placement", ["auto", "spread", "binpack"])
@pytest.mark.parametrize("size", [20, 300])
@pytest.mark.parametrize("need", [Resources(2000), Resources(10, 3 << 30)])
def test_a_shortlist_is_in_order_of_rank_and_then_price(placement, size, need):
    rng = random.Random(size)
    node_index = NodeIndex(rng)
    kinds = [(8, 0, "ssd"), (16, 0, "hdd"), (16, 0, "ssd"), (8, 0, "ssd"), (8, 2, "ssd")]
    peers = [
        NodeState(node(f"n{i}", *kinds[i % 5][:2], labels={"disk": kinds[i % 5][2]})) for i in range(size)
    ]
    for node_state in peers:
        node_index.enter(node_state)
        node_index.offer(node_state)
    spec = job(1, resources=need, select="favour_disk=ssd", placement=placement)
    terms = node_index.request(demand_of(spec, ""), placement)
    for turn in range(3):
        for node_state in rng.sample(peers, size // (1 + 4 * turn)):
            node_state.claim(turn, Resources(rng.randrange(4000), rng.randrange(4 << 30)), ())
            node_index.moved(node_state)
        shortlist = Shortlist(node_index, terms, None, {})
        got = [(best.minus_rank, best.price, best.entry.node.name) for best in iter(shortlist.pop, None)]
        want = [
            (-node_index.rank(terms, node_state), quote.price, node_state.name)
            for node_state in peers
            if fits(node_state.info.hardware, node_state.room, need)
            for quote in node_index.pricer.quotes(
                need, [(node_state.info.hardware, node_state.room)], placement, terms.lead
            )
        ]
        assert sorted(got) == sorted(want)
        assert [entry[:2] for entry in got] == sorted(entry[:2] for entry in want)


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_takes_each_place_once_and_changes_no_node(seed):
    rng = random.Random(seed)
    node_index, need = NodeIndex(rng), Resources(1000)
    peers = [NodeState(node(f"n{i}", 4, gpus=seed % 2)) for i in range(12)]
    for node_state in peers:
        node_state.claim(0, Resources(1000 * rng.randrange(3)), ())
        node_index.enter(node_state)
        node_index.offer(node_state)
    terms = node_index.request(demand_of(job(1), ""), "auto")
    shortlist = Shortlist(node_index, terms, None, {})
    shortlist.for_task(dict.fromkeys(rng.sample(peers, 4), History()))
    before = {each: each.room for each in peers}
    taken = Counter(best.entry.node for best in iter(shortlist.take, None))
    assert {each: each.room for each in peers} == before
    assert taken == {each: room.cpu_milli // need.cpu_milli for each, room in before.items()}

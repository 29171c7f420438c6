"""Which nodes get an invited client's tasks. The simulated cluster's jobs are those of `someone`."""

import pytest
from msgspec.structs import replace

from bidwire_node.bidding import offers
from bidwire_node.check_result import ACCEPTED
from bidwire_requester.config.node_template import read_node
from bidwire_shared.model.job import Input
from bidwire_shared.model.node_info import offered_room
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Ask, Bid
from tests.faults.autoscale_world import CloudWorld, pool
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, homes, nodes_of, restart_requester, submit, why
from tests.faults.scenario import job, node

CAUSE = "user namespaces are off: turn them on"


def unable(name, **fields):
    return node(name, cannot_confine=CAUSE, **fields)


def test_a_job_that_no_node_can_confine_is_told_each_nodes_reason_and_the_ways_out():
    world = cluster(unable("a"), node("old"), owner="boss")
    [receipt] = call(world, api.Submit([api.NewJob("0123456789ab", job(1))]))
    world.run(1)
    explanation = why(world, world.journal.committed.jobs[receipt.id])
    for text in str(receipt), explanation.summary:
        assert all(words in text.lower() for words in (CAUSE, "--trust name", "upgrade the node"))
    assert [verdict.ranks["confinement"] for verdict in explanation.nodes] == [-1, -1]
    assert not world.bids


@pytest.mark.parametrize(
    ("owner", "fields", "runs_on"),
    [
        ("someone", {}, "abcde"),
        ("boss", {}, "abc"),
        ("boss", {"engine": "container", "image": "i"}, "abcde"),
        ("boss", {"engine": "container", "image": "i", "inputs": (Input("file:///data", "in"),)}, "abcd"),
    ],
)
def test_the_nodes_that_suit_a_job(owner, fields, runs_on):
    nodes = node("a", confines=True), unable("b", trusts=("someone",)), unable("c", trusts=("*",))
    world = cluster(*nodes, unable("d", trusts=("other",)), node("e"), owner=owner)
    verdicts = why(world, submit(world, job(1, **fields))).nodes
    assert "".join(sorted(each.node for each in verdicts if each.ranks["confinement"] == 0)) == runs_on


def test_short_tasks_and_daemons_keep_off_a_node_that_cannot_confine():
    world = cluster(node("a", confines=True), unable("b"), owner="boss")
    finish(world, submit(world, job(0.002, count=200)))
    assert list(homes(submit(world, job(FOREVER, type="daemon"), wait=1)).values()) == ["a"]
    assert {event.node for event in world.bids} == {"a"}


def test_a_waiting_job_goes_to_a_node_that_comes_to_trust_its_owner():
    world = cluster(unable("a"), owner="boss")
    first, second = submit(world, job(1)), submit(world, job(1))
    world.add_machine(unable("b", trusts=("someone",)))
    finish(world, first, second)
    assert nodes_of(first) == nodes_of(second) == ["b"]
    waiting = submit(world, job(5, count=4))
    restart_requester(world)
    finish(world, waiting)
    assert nodes_of(waiting, 3) == ["b"]


def test_clients_whom_no_node_names_share_their_cached_ranks():
    view = cluster(unable("a", trusts=("ada",)), owner="boss").leader.machine.cluster
    plain = view.request(job(1))
    ada, bo, cy = (view.node_index.for_untrusted(plain, name) for name in ("ada", "bo", "cy"))
    assert bo is cy
    assert len({plain, ada, bo}) == 3


def test_a_node_that_is_asked_all_the_same_declines():
    info = unable("a", trusts=("ada",))
    room = offered_room(info)

    def answer(owner):
        ask = Ask(1, "j", job(1), room, 1, owner=owner, untrusted=True)
        return offers.answer(ask, ACCEPTED, info, room, Pricer(Mix()), 0)

    assert isinstance(answer("ada"), Bid)
    assert CAUSE in answer("bo").reason
    assert "--trust NAME" in answer("bo").reason


def test_a_pool_stops_launching_nodes_that_turn_out_not_to_confine():
    shape, flags = read_node({"cpu": 2, "trust": ["ada"]}, "auto", None)
    assert "--trust=ada" in flags
    world = CloudWorld({"auto": replace(pool()["auto"], node=shape)})
    world.config = replace(world.config, owner="boss")
    world.really = lambda info: replace(info, confines=False, cannot_confine=CAUSE)
    world.start_requester()
    world.submit("0123456789ab", job(1))
    world.run(300)
    assert (len(world.boxes), world.live()) == (1, [])
    assert CAUSE in why(world, world.journal.committed.jobs["0123456789ab"]).summary

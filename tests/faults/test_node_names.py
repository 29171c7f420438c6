"""Which machine may have a node's name, over spans of time that only a simulation can wait for."""

import pytest

from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Award
from tests.faults.driving import call, cluster, nodes_of, restart_requester, submit
from tests.faults.scenario import job, node


def stopped_with_a_task(token_nodes=(), own_node=None, **config):
    world = cluster(node("a", 2), **config)
    world.token_nodes, world.own_node = frozenset(token_nodes), own_node
    restart_requester(world)
    held = submit(world, job(10_000))
    world.machines[0].restart_agent(10_000, cleanly=True)
    world.run(1)
    return world, held


def takes_the_name(world):
    second = world.add_machine(node("a", 2))
    world.run(15)
    return second.on and world.journal.committed.nodes["a"].id == second.node_id


def test_a_token_stays_bound_for_longer_than_lost_nodes_are_kept():
    world, held = stopped_with_a_task(["a"], keep_jobs_s=5.0)
    assert not takes_the_name(world)
    world.run(60)
    restart_requester(world)
    assert not takes_the_name(world) and nodes_of(held) == ["a"]
    call(world, api.Forget("a"))
    assert takes_the_name(world)


def test_a_name_without_a_token_is_kept_while_its_tasks_may_run():
    world, held = stopped_with_a_task(restart_grace_s=30.0)
    assert not takes_the_name(world) and nodes_of(held) == ["a"]
    world.run(30)
    assert takes_the_name(world)


def test_the_node_of_up_starts_with_a_new_state_folder():
    world, _ = stopped_with_a_task(own_node="a", restart_grace_s=900.0)
    assert takes_the_name(world)


@pytest.mark.parametrize("action", ["renew", "expire"])
def test_a_node_has_as_long_to_get_a_new_token_as_to_restart(action):
    world = cluster(node("a", 2), restart_grace_s=60.0)
    held = submit(world, job(10_000))
    world.cut_off.add(world.machines[0])
    call(world, api.AccessChanged("list", 1, 0.0, "owner", action, "node", "a"))
    world.run(50)
    assert held.tasks[0].attempts[0].state == "running"
    world.run(20)
    assert held.tasks[0].attempts[0].state == "lost"


def test_an_award_from_before_a_node_was_forgotten_is_not_taken_for_a_later_one():
    world, held_up = cluster(node("a", 2)), []
    machine, receive = world.machines[0], world.machines[0].receive

    def hold_up_awards(message):
        has_award = any(isinstance(item, Award) for item in getattr(message, "items", ()))
        (held_up.append if has_award else receive)(message)

    machine.receive = hold_up_awards
    submit(world, job(10_000, on_lost="fail"))
    world.cut_off.add(machine)
    world.run(10)
    call(world, api.Forget("a"))
    assert "a" not in world.journal.committed.nodes
    world.heal()
    assert world.run(10, lambda: "a" in world.journal.committed.nodes)
    later = submit(world, job(0.1))
    machine.receive = receive
    for message in held_up:
        receive(message)
    world.run(10)
    assert later.state == "succeeded"

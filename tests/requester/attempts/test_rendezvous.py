"""How the members of a task across nodes find each other and start, in the simulated cluster."""

import pytest

from bidwire_requester.attempts.rendezvous import peers_of
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Contact, Gathered, Go, Present
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, restart_requester, status, submit
from tests.faults.machines import STUBBORN
from tests.faults.scenario import job, node


def running(world):
    return sum(bool(machine.running) for machine in world.machines)


def with_slow_member():
    world = cluster(*map(node, "abc"))
    world.machines[1].preparing_s = 20
    return world, submit(world, job(FOREVER, nodes=3), wait=5)


def test_none_starts_before_the_slowest_has_its_inputs_whoever_leads():
    world, _ = with_slow_member()
    restart_requester(world)
    world.run(14)
    assert running(world) == 0
    assert world.run(2, lambda: running(world) == 3)


@pytest.mark.parametrize("lost", [Present, Gathered, Go])
def test_a_lost_message_only_delays_the_start(lost):
    world = cluster(*map(node, "abc"))
    world.drops = lambda item: isinstance(item, lost)
    gang = submit(world, job("1", nodes=3), wait=2)
    assert running(world) == 0
    world.drops = lambda item: False
    finish(world, gang)
    assert [attempt.state for attempt in gang.tasks[0].attempts] == ["succeeded"]


def test_a_new_leader_starts_the_member_that_missed_the_word():
    world, _ = with_slow_member()
    receive = world.machines[0].receive
    world.machines[0].receive = lambda down: Go not in map(type, getattr(down, "items", ())) and receive(down)
    assert world.run(20, lambda: running(world) == 2)
    world.run(0.5)
    restart_requester(world)
    world.machines[0].receive = receive
    assert world.run(2, lambda: running(world) == 3)


@pytest.mark.parametrize("cleanly", [True, False])
def test_an_agents_restart_before_the_start_costs_no_retry(cleanly):
    world, gang = with_slow_member()
    world.machines[0].restart_agent(1, cleanly)
    assert world.run(60, lambda: running(world) == 3)
    assert gang.tasks[0].spent("failed") == 0


def test_a_cancel_frees_those_that_wait():
    world, gang = with_slow_member()
    call(world, api.Cancel(gang.id))
    world.run(2)
    assert gang.state == "cancelled"
    assert not any(machine.agent.machine.table.attempts for machine in world.machines)


def test_after_a_lost_node_the_others_get_no_time_for_a_save_that_cannot_be_whole():
    world = cluster(*map(node, "abc"))
    gang = submit(
        world, job(FOREVER, nodes=2, checkpoint="ckpt", kill_grace_s=300, stop_signal=STUBBORN), wait=2
    )
    next(machine for machine in world.machines if machine.running).switch_off()
    assert world.run(30, lambda: len(gang.tasks[0].attempts) == 2)


@pytest.mark.parametrize("names", ["ab", "abc", "abcdef"])
def test_where_no_node_reaches_another_the_task_fails_and_nothing_starts(names):
    world = cluster(*map(node, names))
    for machine in world.machines:
        machine.cannot_reach = set(names)
    finish(world, gang := submit(world, job("1", nodes=2)))
    assert gang.state == "failed"
    assert "cannot reach rank 0" in status(world, gang).reason
    assert not world.runs


@pytest.mark.parametrize(
    ("contacts", "hosts"),
    [
        ([Contact(1), Contact(2)], ("127.0.0.1", "127.0.0.1")),
        ([Contact(1), Contact(2, "10.0.0.2", "10.0.0.1")], ("10.0.0.1", "10.0.0.2")),
        ([Contact(1, "fast-a"), Contact(2, "fast-b", "10.0.0.1")], ("fast-a", "fast-b")),
    ],
)
def test_a_node_beside_the_server_is_reached_where_that_is(contacts, hosts):
    assert peers_of(contacts).hosts == hosts

"""Replicas of a task run on different nodes, and the largest group of equal results wins."""

from bidwire_requester.state_machine import FromNode
from bidwire_shared.model.job import Verify
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Award, Returned, Up
from tests.faults.driving import call, cluster, finish, nodes_of, restart_requester, status, submit, why
from tests.faults.scenario import job, node

TWO_OF_THREE = Verify(3, 2)


def nodes(names, liars=""):
    world = cluster(*(node(name) for name in names))
    for machine in world.machines:
        machine.lies = machine.info.name in liars
    return world


def test_the_replicas_run_side_by_side_and_a_wrong_one_is_outvoted():
    world = nodes("abc", liars="a")
    checked = submit(world, job(5, verify=TWO_OF_THREE), wait=1)
    assert sorted(attempt.node for attempt in checked.tasks[0].running()) == list("abc")
    restart_requester(world)
    finish(world, checked)
    [task] = status(world, checked).tasks
    accepted = task.attempts[task.accepted - 1]
    assert (checked.state, task.result) == ("succeeded", accepted.result) and accepted.node != "a"
    assert [(a.node, a.state) for a in task.attempts if "rejected" in (a.error or "")] == [("a", "failed")]


def test_three_different_answers_fail_and_nothing_is_accepted():
    world = nodes("abc", liars="ab")
    checked = submit(world, job(1, verify=TWO_OF_THREE))
    finish(world, checked)
    found = status(world, checked)
    assert found.reason.startswith("verification failed: 2 of 3 replicas must agree")
    assert "3 different results" in found.reason
    assert (found.state, found.tasks[0].accepted, found.tasks[0].result) == ("failed", None, None)


def test_a_tie_fails():
    world = nodes("abcd")
    checked = submit(world, job(1, 0, 0, 1, 1, verify=Verify(4, 2)))
    finish(world, checked)
    assert "2 different results" in status(world, checked).reason


def test_an_agreed_failure_is_retried_without_the_dissenter():
    world = nodes("abc", liars="a")
    checked = submit(world, job(1, 3, 3, 3, 0, verify=TWO_OF_THREE, retries=1), wait=10)
    assert sorted(nodes_of(checked)[3:]) == ["b", "c"]
    assert "verification rejected the node's result" in why(world, checked).summary
    world.add_machine(node("d"))
    finish(world, checked)
    assert (checked.state, nodes_of(checked)[-1]) == ("succeeded", "d")


def test_a_lost_replica_is_replaced_or_with_on_lost_fail_abstains():
    for on_lost, attempts in (("retry", 4), ("fail", 3)):
        world = nodes("abcd")
        checked = submit(world, job(5, verify=TWO_OF_THREE, on_lost=on_lost), wait=1)
        next(machine for machine in world.machines if machine.running).switch_off()
        finish(world, checked)
        assert (checked.state, len(nodes_of(checked))) == ("succeeded", attempts)


def test_too_few_nodes_is_said_at_once():
    world = nodes("ab")
    [receipt] = call(world, api.Submit([api.NewJob("j", job(1, verify=TWO_OF_THREE))]))
    assert receipt.never_fits.startswith("verify needs 3 different nodes, and only 2")


def test_a_cancel_stops_every_replica():
    world = nodes("abc")
    checked = submit(world, job(100, verify=TWO_OF_THREE), wait=1)
    assert call(world, api.Cancel(checked.id)).changed == 1
    world.run(1)
    assert [attempt.state for attempt in checked.tasks[0].attempts] == ["cancelled"] * 3
    assert checked.state == "cancelled"


def test_a_replica_that_is_handed_back_does_not_use_up_the_queue_timeout():
    world = nodes("ab")
    world.drops = lambda item: isinstance(item, Award) and item.grants[0].number == 2
    checked = submit(world, job(0.5, verify=Verify(2, 2), queue_timeout_s=30.0), wait=2)
    [unsent] = checked.tasks[0].running()
    up = Up(f"id{'ab'.index(unsent.node)}", 1, unsent.seq, [Returned(unsent.seq, "busy")])
    call(world, api.Drain(unsent.node))
    world.leader.put(FromNode(unsent.node, up))
    world.run(0.1)
    restart_requester(world)
    world.run(20)
    assert checked.state == "queued"
    world.run(12)
    assert "queue_timeout" in status(world, checked).reason

"""Tasks across nodes among other work: reservations, fair order, limits, preemption, moves and faults."""

from collections import Counter

import pytest

from bidwire_requester.config.settings import User
from bidwire_requester.kinds.gang import Gang
from bidwire_requester.state.effects.members import member_ended
from bidwire_requester.state.entities import Attempt, Checkpoint, Task, WholeEnding
from bidwire_requester.state.records import AttemptEnded
from bidwire_shared.model.resources import Resources
from tests.faults import gangs
from tests.faults.calm import FOREVER
from tests.faults.driving import cluster, finish, homes, status, why
from tests.faults.machines import STUBBORN
from tests.faults.scenario import job, node
from tests.requester.test_sharing import gpus, preempted, submit

WHOLE = Resources(2000)


def nodes(names, **config):
    return cluster(
        *(node(name, 2, 2) for name in names), **{"reserve_after_s": 2.0, "min_runtime_s": 1} | config
    )


def stream(**fields):
    return job("2.3,3.1,4.7", count=10**6, **fields)


def reserved(world):
    return {each.name: holder.job.id for each, holder in world.leader.machine.cluster.reserved.items()}


def members(its_job):
    return [member.node for member in its_job.tasks[0].attempts[-1].members]


@pytest.mark.parametrize("owners", [["ada"], ["bob"], ["ada", "bob"], ["ada", "bob", "eve"]])
@pytest.mark.parametrize("need", [Resources(1000), WHOLE])
def test_it_starts_under_endless_streams_of_its_own_owners_and_others(owners, need):
    world = nodes("abcd")
    for owner in owners:
        submit(world, owner, stream(resources=need))
    gang = submit(world, "ada", job(1, nodes=3, resources=WHOLE))
    assert world.run(15, lambda: gang.tasks)
    assert not reserved(world)


def test_of_two_that_want_the_same_nodes_one_reserves_them_all_and_the_other_none():
    world = nodes("abcd")
    submit(world, "eve", job("9,11,13,15,17", count=8))
    first, second = (submit(world, owner, job(1, nodes=3, resources=WHOLE)) for owner in ("ada", "bob"))
    world.run(4)
    assert list(reserved(world).values()) == [first.id] * 3
    assert "3 nodes are busy, with too little CPU free, but reserved for it" in why(world, first).summary
    finish(world, first, second)


def test_a_reservation_moves_to_the_nodes_that_come_free_first():
    world = nodes("abcd")
    for name in "abcd":
        submit(world, "bob", job(FOREVER, select=f"name={name}"))
    submit(world, "bob", stream())
    gang = submit(world, "ada", job(1, nodes=2, resources=WHOLE), wait=4)
    assert len(reserved(world)) == 2
    for name in "yz":
        world.add_machine(node(name, 2, 2))
        world.run(3)
    assert members(gang) == ["y", "z"]


def test_a_task_that_ends_before_the_last_node_is_free_may_use_the_first():
    world = nodes("ab")
    submit(world, "bob", job(30, timeout_s=30.0, kill_grace_s=0.0))
    gang = submit(world, "ada", job(1, nodes=2, resources=WHOLE), wait=4)
    short, long = (submit(world, "bob", job(5, resources=WHOLE, timeout_s=s)) for s in (6.0, 60.0))
    assert why(world, gang).starts_by.timestamp() == pytest.approx(world.now.wall + 25, abs=1)
    finish(world, short, gang, long)
    assert short.ended_at < gang.ended_at < long.ended_at


def test_a_queue_of_them_does_not_reserve_ahead_of_an_owner_who_holds_less():
    world = nodes("abc")
    submit(world, "ada", job(FOREVER))
    submit(world, "ada", job(10, nodes=2, count=100, resources=WHOLE))
    his = submit(world, "bob", job(1, resources=WHOLE))
    assert world.run(11, lambda: his.tasks)


def test_every_member_counts_toward_its_owners_limit():
    world = nodes("abc", users={"ada": User(gpu_milli=3000)})
    assert submit(world, "ada", gpus(1, nodes=2, count=2)).counts["running"] == 1
    assert (
        "a task needs 4 GPUs, and ada's limit is 3"
        in status(world, submit(world, "ada", gpus(2, nodes=2))).reason
    )


def test_it_has_tasks_stopped_on_several_nodes_and_their_room_is_held_until_all_have_gone():
    world = nodes("abcde")
    hers = submit(world, "ada", gpus(1, count=20, preemptible=True, stop_signal=STUBBORN, kill_grace_s=3.0))
    gang = submit(world, "bob", gpus(2, nodes=2), wait=3)
    assert (
        "4 tasks of" in why(world, gang).summary and "stopped for it on 2 nodes" in why(world, gang).summary
    )
    world.run(10)
    assert gang.state == "running"
    assert Counter(each.node for each in preempted(hers)) == dict.fromkeys(members(gang), 2)


@pytest.mark.parametrize(("names", "firm"), [("abc", ""), ("abcdefg", "bcdefg")])
def test_nothing_is_stopped_unless_the_whole_task_would_fairly_start(names, firm):
    world = nodes(names)
    for name in firm:
        submit(world, "ada", gpus(1, select=f"name={name}"))
    hers = submit(world, "ada", gpus(1, count=20, preemptible=True))
    gang = submit(world, "bob", gpus(2, nodes=2), wait=10)
    assert not gang.tasks and not preempted(hers)


def test_as_a_victim_it_stops_whole_and_once_for_all_the_nodes_that_it_frees():
    world = nodes("abcd")
    hers = submit(world, "ada", gpus(2, nodes=2, count=2, preemptible=True))
    gang = submit(world, "bob", gpus(2, nodes=2), wait=6)
    (stopped,) = preempted(hers)
    assert [(m.node, m.state) for m in stopped.members] == [(name, "preempted") for name in members(gang)]
    assert status(world, hers).tasks[stopped.index].attempts[0].preemption.owner == "bob"


def test_it_does_not_yield_where_its_owner_would_then_hold_less():
    world = nodes("ab")
    hers = submit(world, "ada", gpus(2, nodes=2, preemptible=True))
    submit(world, "bob", gpus(1), wait=10)
    assert not preempted(hers)


def test_tasks_move_to_clear_its_nodes():
    world = nodes("abcd")
    small = submit(world, "ada", gpus(1, count=4, preemptible=True, placement="spread"))
    assert len(set(homes(small).values())) == 4
    gang = submit(world, "ada", gpus(2, nodes=2), wait=8)
    assert (gang.state, small.counts["running"]) == ("running", 4)
    assert [each.moves for each in preempted(small)] == [True] * 2


def _seeds(seeds):
    return sum((gangs.run_seed(seed).seen for seed in seeds), Counter())


def test_the_promises_hold_with_and_without_faults():
    assert _seeds([*range(7), 15]).keys() >= {"succeeded", "failed", "cancelled", "lost", "reserved"}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_promises_hold_for_many_seeds():
    assert _seeds(range(8, 400)).keys() >= {"preempted", "victim", "preemptor", "moves"}


def test_the_seeds_catch_a_member_that_is_left_running(monkeypatch):
    outcome = Gang.outcome
    monkeypatch.setattr(Gang, "outcome", lambda *given: outcome(*given)._replace(stops_members=False))
    with pytest.raises(AssertionError, match="in part"):
        _seeds(range(0, 100, 2))


@pytest.mark.slow
def test_the_seeds_catch_starvation(monkeypatch):
    monkeypatch.setattr("bidwire_requester.reserving.nodes_to_reserve", lambda *given: [])
    with pytest.raises(AssertionError, match="starved"):
        _seeds(range(0, 100, 6))


def test_the_seeds_catch_a_reservation_of_a_part(monkeypatch):
    def take_what_is_left(cluster, queued, willing, before):
        return [each for each in willing if each not in cluster.reserved][:1]

    monkeypatch.setattr("bidwire_requester.reserving.nodes_to_reserve", take_what_is_left)
    with pytest.raises(AssertionError, match="a part is reserved"):
        _seeds(range(0, 100, 6))


@pytest.mark.parametrize("count", [1, 2])
def test_a_task_that_saves_nothing_gets_longer_after_each_preemption_and_so_ends(count):
    world = nodes("ab"[:count], min_runtime_s=5, reserve_after_s=1000.0)
    slow = submit(world, "ada", job(35, nodes=count, resources=WHOLE, preemptible=True))
    for _ in range(3):
        pressing = submit(world, "ada", job(1, resources=WHOLE, priority=1))
        finish(world, pressing)
        assert world.run(10, lambda: slow.state == "running")
    finish(world, submit(world, "ada", job(1, resources=WHOLE, priority=1)))
    *stopped, last = slow.tasks[0].attempts
    assert [int(each.lost_s // 5) for each in stopped] == [1, 2, 4] and last.state == "succeeded"


def test_a_save_that_is_stored_after_the_first_member_has_ended_counts_for_the_whole():
    members = tuple(Attempt("j", 0, 1, name, 1, "preempted", started_at=1.0, ended_at=60.0) for name in "ab")
    members[0].lost_s = 59.0
    whole = Attempt("j", 0, 1, "a", 1, members=members, advanced=True)
    task = Task("running", [whole], checkpoint=Checkpoint(1, 1, 59.0, 100))
    ended = AttemptEnded("b", 1, 60.0, "preempted", "queued", whole=WholeEnding("preempted"))
    member_ended(None, task, members[1], ended)
    assert whole.lost_s == 1

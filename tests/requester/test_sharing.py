"""Fair order, preemption and moves, in the simulated cluster."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace

from bidwire_requester.config.settings import User
from bidwire_requester.provider_calls import Launch
from bidwire_requester.state_machine import Call
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api, messages
from tests.faults import sharing
from tests.faults.autoscale_world import CloudWorld, pool
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, homes, restart_requester
from tests.faults.machines import STUBBORN
from tests.faults.scenario import job, node

_ids = itertools.count()


def gpus(each, seconds=FOREVER, **fields):
    return job(seconds, resources=Resources(100, gpu_milli=int(each * 1000)), **fields)


def submit(world, owner, spec, admin=False, wait=0.2):
    job_id = f"s{next(_ids)}"
    world.leader.put(Call(None, owner, api.Submit([api.NewJob(job_id, spec)]), admin))
    world.run(wait)
    return world.journal.committed.jobs[job_id]


def holdings(world):
    running = Counter()
    for each in world.journal.committed.jobs.values():
        running[each.owner] += each.counts["running"]
    return +running


def preempted(its_job):
    return [each for task in its_job.tasks.values() for each in task.attempts if each.state == "preempted"]


def opened_at_once(*submissions, **config):
    """Eight GPUs that come when all of these wait."""
    world = cluster(**config)
    for owner, spec, *admin in submissions:
        submit(world, owner, spec, *admin)
    world.add_machine(node("a", 8, 8))
    world.run(1)
    return world


def test_a_colleagues_task_goes_before_a_thousand_others_whatever_their_priority():
    world = cluster(node("a", 2))
    submit(world, "ada", job(1, count=1000, priority=10**9))
    single = submit(world, "bob", job(1))
    world.run(1)
    assert single.tasks


def test_a_job_gets_the_room_that_was_freed_for_it_while_a_later_victim_there_still_runs():
    world = cluster(node("a", 2), min_runtime_s=0)
    for grace_s in 60.0, 3.0:
        submit(world, "ada", job(FOREVER, preemptible=True, stop_signal=STUBBORN, kill_grace_s=grace_s))
    first = submit(world, "ada", job(FOREVER, priority=1), wait=1.5)
    second = submit(world, "ada", job(FOREVER, priority=1), wait=5)
    assert (homes(first), homes(second)) == ({0: "a"}, {})


def test_room_that_opens_at_once_is_split_by_weight():
    world = opened_at_once(*((who, gpus(1, count=50)) for who in ("ada", "bob")), users={"bob": User(3)})
    assert holdings(world) == {"ada": 2, "bob": 6}


def test_gpu_work_goes_by_gpus_held_and_not_by_cpus():
    world = cluster(node("cpus", 64), node("a", 2, 2))
    submit(world, "ada", job(FOREVER, count=64, select="name=cpus"))
    submit(world, "bob", gpus(1))
    submit(world, "bob", gpus(1, 2, count=9))
    hers = submit(world, "ada", gpus(1))
    world.run(2)
    assert hers.tasks


def test_one_owners_priorities_hold_between_gpu_work_and_other_work():
    world = cluster()
    low, high = submit(world, "ada", gpus(1)), submit(world, "ada", job(FOREVER, priority=1))
    world.add_machine(node("a", 1, 1))
    world.run(1)
    assert high.tasks and not low.tasks


def test_only_an_admin_puts_a_job_ahead_of_others():
    first = ("ada", gpus(1, count=50))
    assert holdings(opened_at_once(first, ("ops", gpus(1, count=50, priority=100), True))) == {"ops": 8}
    assert holdings(opened_at_once(first, ("ops", gpus(1, count=50, priority=5), True)))["ada"] == 4


def test_recent_use_decides_between_those_who_hold_nothing():
    world = cluster(node("a", 1))
    submit(world, "ada", job(20))
    hers, his = submit(world, "ada", job(1)), submit(world, "bob", job(1))
    finish(world, hers, his)
    assert his.ended_at < hers.ended_at


def test_a_limit_holds_back_only_tasks_that_cannot_be_preempted():
    world = cluster(node("a", 8, 8), users={"default": User(gpu_milli=3000)})
    firm, other = submit(world, "ada", gpus(1, 5, count=5)), submit(world, "ada", gpus(2, 1))
    loose = submit(world, "ada", gpus(1, count=4, preemptible=True))
    assert [each.counts["running"] for each in (firm, other, loose)] == [3, 0, 4]
    finish(world, firm, other)


def test_preemption_stops_at_equal_shares_and_spares_the_young():
    world = cluster(node("a", 8, 8), min_runtime_s=10)
    hers = submit(world, "ada", gpus(1, count=8, preemptible=True, stop_signal=STUBBORN, kill_grace_s=3))
    submit(world, "bob", gpus(1, count=8, preemptible=True))
    world.run(8)
    assert holdings(world) == {"ada": 8}
    world.run(60)
    assert holdings(world) == {"ada": 4, "bob": 4} and len(preempted(hers)) == 4
    assert {len(event.stops) for event in world.bids if event.stops} == {1, 2, 3, 4}


@pytest.mark.parametrize(("hers", "his"), [(gpus(1, count=8), gpus(1)), (gpus(8, preemptible=True), gpus(1))])
def test_nothing_yields_without_consent_or_to_one_who_would_then_hold_more(hers, his):
    world = cluster(node("a", 8, 8), min_runtime_s=0)
    running, waiting = submit(world, "ada", hers), submit(world, "bob", his)
    world.run(40)
    assert not waiting.tasks and not preempted(running)


def test_a_task_yields_to_its_owners_higher_priority_and_the_newest_work_goes():
    world = cluster(node("a", 8, 2), min_runtime_s=0)
    old = submit(world, "ada", gpus(1, preemptible=True), wait=20)
    new = submit(world, "ada", gpus(1, preemptible=True))
    equal, higher = submit(world, "ada", gpus(1)), submit(world, "ada", gpus(1, 2, priority=1), wait=1.5)
    assert higher.tasks and not equal.tasks and not preempted(old)
    assert preempted(new)[0].yields_to == higher.id
    finish(world, higher)
    world.run(1)
    assert new.state == "running"


def test_nothing_is_stopped_for_a_job_that_its_node_does_not_bid_for():
    world = cluster(node("a", 8, 2), min_runtime_s=0)
    hers = submit(world, "ada", gpus(1, count=2, preemptible=True))
    world.drops = lambda item: isinstance(item, messages.Bid)
    submit(world, "bob", gpus(1), wait=10)
    assert any(event.event == "no_reply" for event in world.bids) and not preempted(hers)


def test_the_freed_room_is_held_until_every_victim_has_gone():
    world = cluster(node("a", 8, 4), min_runtime_s=0)
    submit(world, "ada", gpus(2))
    submit(world, "ada", gpus(1, preemptible=True))
    submit(world, "ada", gpus(1, preemptible=True, stop_signal=STUBBORN, kill_grace_s=8))
    his = submit(world, "bob", gpus(2), wait=2)
    late = submit(world, "eve", gpus(1), wait=9)
    assert his.tasks and not late.tasks


def scattered(**fields):
    """Two nodes of two GPUs with one task each, and a job that needs a whole node."""
    world = cluster(node("a", 8, 2), node("b", 8, 2), min_runtime_s=0, reserve_after_s=2)
    small = submit(world, "ada", gpus(1, count=2, placement="spread", **fields))
    assert len(set(homes(small).values())) == 2
    return world, small, submit(world, "ada", gpus(2), wait=6)


def test_a_task_moves_to_make_one_piece_of_scattered_room():
    _, small, large = scattered(preemptible=True)
    assert (large.state, small.counts["running"]) == ("running", 2)
    assert [(each.moves, each.yields_to) for each in preempted(small)] == [(True, large.id)]


def test_a_task_with_nowhere_to_go_or_without_consent_is_not_moved():
    for fields in {}, {"preemptible": True, "pools": {}}:
        _, small, large = scattered(**fields)
        assert not large.tasks and not preempted(small)


def test_preemptible_tasks_fill_a_reserved_node_until_its_job_can_start():
    world = cluster(node("a", 8, 2), reserve_after_s=2)
    submit(world, "ada", gpus(1, 10))
    large = submit(world, "ada", gpus(2), wait=4)
    firm, filler = submit(world, "ada", gpus(1)), submit(world, "ada", gpus(1, preemptible=True))
    assert filler.tasks and not firm.tasks
    world.run(8)
    assert large.tasks and preempted(filler)


def test_a_new_leader_goes_on_with_a_preemption_and_stops_no_more():
    world = cluster(node("a", 8, 4), min_runtime_s=0)
    hers = submit(world, "ada", gpus(1, count=4, preemptible=True, stop_signal=STUBBORN, kill_grace_s=8))
    his = submit(world, "bob", gpus(1), wait=2)
    restart_requester(world)
    world.run(20)
    assert his.tasks and len(preempted(hers)) == 1
    call(world, api.Cancel(his.id))
    world.run(2)
    assert hers.counts["running"] == 4


def test_a_new_leader_remembers_who_has_used_most():
    world = cluster(node("a", 1))
    finish(world, submit(world, "ada", job(20)))
    submit(world, "eve", job(10))
    hers, his = submit(world, "ada", job(1)), submit(world, "bob", job(1))
    restart_requester(world)
    world.run(30)
    jobs = world.journal.committed.jobs
    assert jobs[his.id].ended_at < jobs[hers.id].ended_at


@pytest.mark.parametrize(("most", "broken", "stopped"), [(1, False, 0), (0, False, 1), (1, True, 1)])
def test_a_new_node_comes_before_a_preemption_if_one_can_be_had(most, broken, stopped):
    world = CloudWorld(pool(gpus=1, max=most))
    world.config, world.boot_s = replace(world.config, min_runtime_s=0), 5.0
    world.broken = lambda call: broken and isinstance(call, Launch)
    world.start_requester()
    world.add_machine(node("a", 8, 2))
    world.run(2)
    hers, his = submit(world, "ada", gpus(1, count=2, preemptible=True)), submit(world, "bob", gpus(1))
    world.run(30)
    assert his.state == "running" and len(preempted(hers)) == stopped


def test_the_promises_of_sharing_hold_with_and_without_faults():
    made = [record for seed in range(20) for _, record in sharing.run_seed(seed).preemptions]
    assert {(bool(record.job), record.moves) for record in made} >= {(True, False), (True, True)}

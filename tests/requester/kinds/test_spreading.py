"""Where a job's tasks go: placements, pools, services and their scaling, and jobs for every node."""

from collections import Counter

import pytest

from bidwire_requester.api.pools import pool_views
from bidwire_requester.state.effects.attempts import KEPT_SERVICE_ATTEMPTS
from bidwire_shared.model.job import PoolShare
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import (
    call,
    cluster,
    finish,
    homes,
    nodes_of,
    restart_requester,
    status,
    submit,
    why,
)
from tests.faults.scenario import job, node


def spread_of(job):
    return dict(Counter(homes(job).values()))


def three_pools():
    return cluster(*(node(name, cpus, pool=name) for name, cpus in (("a", 20), ("b", 30), ("c", 50))))


def scale(world, service, count):
    change = call(world, api.Scale(service.id, count))
    world.run(1)
    return change


@pytest.mark.parametrize(
    ("placement", "counts"), [("binpack", [8]), ("spread", [2] * 4), ("balanced", [2] * 4)]
)
def test_eight_small_tasks_on_four_equal_nodes(placement, counts):
    world = cluster(*(node(name, 8) for name in "abcd"))
    assert list(spread_of(submit(world, job(FOREVER, count=8, placement=placement))).values()) == counts


@pytest.mark.parametrize(("placement", "joins_it"), [("balanced", True), ("spread", False)])
def test_a_half_full_node_beside_empty_ones(placement, joins_it):
    world = cluster(*(node(name, 8) for name in "abcd"))
    half = submit(world, job(FOREVER, resources=Resources(4000)))
    assert (nodes_of(submit(world, job(FOREVER, placement=placement))) == nodes_of(half)) == joins_it


@pytest.mark.parametrize("cpus", [1, 5])
def test_a_service_follows_capacity_and_scales_without_touching_the_tasks_that_stay(cpus):
    world = three_pools()
    assert [
        (pool.name, pool.weight)
        for pool in pool_views(world.leader.machine.cluster, world.leader.machine.autoscaler)
    ] == [
        ("a", 200),
        ("b", 300),
        ("c", 500),
    ]
    service = submit(
        world, job(FOREVER, type="service", count=10, pools={}, resources=Resources(cpus * 1000))
    )
    first = homes(service)
    assert spread_of(service) == {"a": 2, "b": 3, "c": 5}
    assert scale(world, service, 20).changed == 10
    assert spread_of(service) == {"a": 4, "b": 6, "c": 10}
    restart_requester(world)
    assert scale(world, service, 10).changed == 10
    assert homes(service) == first
    assert all(len(service.tasks[index].attempts) == 1 for index in first)
    assert scale(world, service, 10).changed == 0


def test_given_weights_minimums_and_maximums_win():
    world = three_pools()
    pools = {"a": PoolShare(8, max=5), "b": PoolShare(1), "c": PoolShare(0, min=2)}
    assert spread_of(submit(world, job(FOREVER, count=10, pools=pools))) == {"a": 5, "b": 3, "c": 2}


def test_a_job_stays_in_its_pools_and_within_their_maximums():
    world = three_pools()
    array = submit(world, job(1, count=10, pools={"a": PoolShare(max=1), "b": PoolShare(max=2)}))
    assert spread_of(array) == {"a": 1, "b": 2}
    explained = why(world, array)
    assert "the sum of its pools' maximums" in explained.summary
    assert explained.nodes[-1].reason == "its pool is not a or b (change --pools)"
    finish(world, array)


def test_a_pool_that_fills_up_or_disappears_hands_its_part_on():
    world = three_pools()
    equal = dict.fromkeys("abc", PoolShare(1))
    service = submit(world, job(FOREVER, type="service", count=75, pools=equal))
    assert spread_of(service)["a"] == 20 and len(homes(service)) == 75
    world.machines[0].switch_off()
    world.run(8)
    assert spread_of(service) == {"b": 30, "c": 45}


def test_a_service_is_restarted_with_backoff_whatever_its_exit_code_and_keeps_a_short_history():
    world = cluster(node("a"))
    service = submit(world, job(0.02, 0, 1, type="service"), wait=10)
    assert 5 <= service.tasks[0].last_number <= 7
    assert "about to run again after exit code 1 on a" in why(world, service).summary
    world.run(1500)
    assert service.tasks[0].last_number > len(service.tasks[0].attempts) == KEPT_SERVICE_ATTEMPTS
    assert service.ended_at is None


def test_a_service_that_ran_steadily_comes_back_at_once():
    world = cluster(node("a"))
    service = submit(world, job(100, 1, type="service"), wait=1005)
    assert service.tasks[0].last_number == 11


def test_scaling_drops_waiting_tasks_first_reuses_indices_and_works_from_zero():
    world = cluster(node("a", 2))
    service = submit(world, job(FOREVER, type="service", count=5))
    scale(world, service, 2)
    assert (list(homes(service)), service.counts["queued"]) == ([0, 1], 0)
    scale(world, service, 0)
    assert service.state == "cancelled"
    scale(world, service, 2)
    assert (list(homes(service)), service.count) == ([0, 1], 5)
    call(world, api.Cancel(service.id))
    finish(world, service)
    assert call(world, api.Retry(service.id, "t")).changed == 2
    assert "only a service" in call(world, api.Scale(submit(world, job(1)).id, 2)).message


def test_ops_runs_once_on_each_matching_node_and_waits_for_a_busy_one():
    world = cluster(*(node(name, 1, labels={"zone": zone}) for name, zone in ("ax", "bx", "cy")))
    submit(world, job(5, select="name=b"))
    ops = submit(world, job(1, 1, 0, type="ops", select="zone=x", retries=1))
    world.add_machine(node("late", labels={"zone": "x"}))
    finish(world, ops)
    assert (ops.state, nodes_of(ops, 0), nodes_of(ops, 1), ops.count) == (
        "succeeded",
        ["a"] * 2,
        ["b"] * 2,
        2,
    )


def test_ops_waits_for_its_first_node_and_fails_where_a_node_is_lost():
    world = cluster()
    early = submit(world, job(1, type="ops"))
    assert "no node" in why(world, early).summary
    world.add_machine(node("a"))
    finish(world, early)
    world.add_machine(node("b"))
    world.run(0.1)
    ops = submit(world, job(3, type="ops"))
    world.machines[1].switch_off()
    finish(world, ops)
    assert status(world, ops).reason == "1 of 2 tasks failed; task 1: its node was lost (b)"


def test_a_daemon_follows_the_nodes_across_a_restart_without_growing():
    world = cluster(node("a"), node("b"))
    daemon = submit(world, job(FOREVER, type="daemon"))
    world.add_machine(node("c"))
    world.run(0.1)
    assert homes(daemon) == {0: "a", 1: "b", 2: "c"}
    world.machines[1].switch_off()
    world.run(8)
    restart_requester(world)
    assert "waiting for node b" in why(world, daemon).summary
    world.add_machine(node("d"))
    world.run(0.1)
    assert homes(daemon) == {0: "a", 1: "d", 2: "c"}


def test_a_daemon_outlives_its_last_node():
    world = cluster(node("a"), node("b"), keep_jobs_s=10.0)
    daemon = submit(world, job(FOREVER, type="daemon"))
    for machine in world.machines:
        machine.switch_off()
    world.run(30)
    assert (daemon.counts["queued"], daemon.counts["cancelled"]) == (1, 1)
    for name in "cd":
        world.add_machine(node(name))
    world.run(0.1)
    assert sorted(homes(daemon).values()) == ["c", "d"] and daemon.count == 2


def test_a_node_that_joins_does_not_revive_a_daemon_that_is_being_cancelled():
    world = cluster(node("a"))
    daemon = submit(world, job(FOREVER, type="daemon"))
    world.cut_off.add(world.machines[0])
    call(world, api.Cancel(daemon.id))
    world.add_machine(node("b"))
    world.run(1)
    world.heal()
    finish(world, daemon)
    assert daemon.count == 1


def test_a_node_that_changes_its_pool_takes_its_tasks_along():
    world = three_pools()
    array = submit(world, job(5, count=3, pools={"a": PoolShare(max=1), "b": PoolShare(max=0)}))
    world.machines[0].receive(node("a", 20, pool="c"))
    world.machines[1].receive(node("b", 30, pool="a"))
    world.run(0.1)
    assert world.leader.machine.cluster.queue.jobs[array.id].by_pool == {"c": 1}
    finish(world, array)
    assert [nodes_of(array, index) for index in range(3)] == [["a"], ["b"], ["b"]]


def test_a_task_is_not_placed_in_a_pool_that_its_job_does_not_name():
    world = cluster(node("a", 2, pool="eu"), node("b", 1, pool="us"))
    array = submit(world, job(5, count=6, pools={"eu": PoolShare(1), "us": PoolShare(1)}))
    world.machines[0].receive(node("a", 8, pool="elsewhere"))
    finish(world, array)
    assert Counter(name for index in range(6) for name in nodes_of(array, index)) == {"a": 2, "b": 4}


def test_a_service_restarts_where_it_failed_twice_if_no_other_node_has_room():
    world = cluster(node("a", 1), node("b", 1))
    submit(world, job(FOREVER, type="service", select="name=b"))
    service = submit(world, job(100, 1, type="service"), wait=350)
    assert nodes_of(service) == ["a"] * 4


@pytest.mark.parametrize("fate", ["evicted", "lost between restarts", "relabelled"])
def test_a_daemons_task_stays_out_of_the_queue_while_its_node_is_away(fate):
    world = cluster(node("a", labels={"zone": "x"}), node("b", labels={"zone": "x"}))
    seconds = {"evicted": FOREVER, "relabelled": 45}.get(fate, 0.02)
    daemon = submit(world, job(seconds, type="daemon", select="zone=x"), wait=33)
    if fate == "evicted":
        call(world, api.Drain("a", evict=True))
    elif fate == "relabelled":
        world.machines[0].receive(node("a"))
    else:
        world.machines[0].switch_off()
    world.run(40)
    assert why(world, daemon).summary.startswith("waiting for node a: it is ")
    assert why(world, submit(world, job(1, resources=Resources(9000)))).ahead == 0
    if fate == "evicted":
        call(world, api.Resume("a"))
        world.run(0.1)
        assert homes(daemon) == {0: "a", 1: "b"}


@pytest.mark.parametrize("cpu_milli", [500, 1000])
def test_a_task_that_waits_for_its_own_node_does_not_slow_short_tasks_on_another(cpu_milli):
    world = cluster(node("a", 1), node("b", 1))
    submit(world, job(FOREVER, select="name=a"))
    submit(world, job(0.02, type="ops", resources=Resources(cpu_milli)), wait=1)
    array = submit(world, job(0.002, count=100))
    finish(world, array)
    assert any(task.attempts[0].follow_on for task in array.tasks.values())


def test_a_pool_at_its_maximum_takes_another_task_once_a_node_leaves_it():
    world = cluster(node("a", 1, pool="eu"), node("b", 1, pool="eu"), node("c", 1, pool="us"))
    array = submit(world, job(FOREVER, count=3, pools={"eu": PoolShare(max=1), "us": PoolShare()}))
    mover = next(machine for machine in world.machines[:2] if machine.running)
    mover.receive(node(mover.info.name, 0, pool="us"))
    world.run(0.1)
    assert sorted(homes(array).values()) == ["a", "b", "c"]

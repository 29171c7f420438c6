"""The real requester and agents over a simulated cloud: what comes, what goes, and what users are told."""

import pytest
from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_requester.autoscale.usage import usage
from bidwire_requester.provider_calls import Launch, ListInstances, Terminate
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_shared.model.job import PoolShare, Verify
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults import promises
from tests.faults.autoscale_world import Box, CloudWorld, pool
from tests.faults.scenario import job, node


def started(pools=None, **jobs):
    world = CloudWorld(pools or pool())
    world.start_requester()
    for job_id, spec in jobs.items():
        world.submit(job_id, spec)
    return world


def why(world, job_id="a"):
    view = world.leader.machine.cluster
    return world.leader.machine.explainer.reason(view.state.jobs[job_id])


def states(world):
    return [instance.state for instance in world.view().instances]


def calls(world, kind):
    return [at for at, call in world.calls if isinstance(call, kind)]


def attempts(world, job_id="a"):
    tasks = world.journal.committed.jobs[job_id].tasks.values()
    return [attempt.state for task in tasks for attempt in task.attempts]


def restart(world, pools=None):
    world.leader.alive = False
    world.config = world.config if pools is None else replace(world.config, pools=pools)
    world.start_requester()


@pytest.mark.parametrize(
    ("spec", "nodes"),
    [
        (job(60, count=5), 3),
        (job(60, count=10**6), 4),
        (job(60, count=8, max_running=3), 2),
        (job(60, count=3, resources=Resources(100, 5 << 30)), 3),
        (job(60, count=5, resources=Resources(100, gpu_milli=300)), 2),
        (job(60, verify=Verify(3, 2)), 3),
        (job(60, count=8, pools={"auto": PoolShare(max=3)}), 2),
        (job(60, nodes=3), 3),
        (job(60, nodes=2, count=2), 2),
        (job(60, nodes=3, count=2, resources=Resources(2000)), 3),
        (job(60, nodes=5), 0),
        (job(60, select="zone=eu"), 1),
        (job(60, select="zone=us"), 0),
        (job(60, select="name=other"), 0),
        (job(60, resources=Resources(3000)), 0),
        (job(60, resources=Resources(gpu_milli=1000, gpu_models=("H100",))), 0),
        (job(60, type="ops"), 0),
        (job(60, type="daemon"), 0),
    ],
)
def test_just_the_nodes_that_a_job_needs_are_launched(spec, nodes):
    world = started(pool(gpus=1, labels={"zone": "eu"}), a=spec)
    world.run(20)
    assert len(world.boxes) == nodes


def test_a_job_that_waits_for_another_or_fits_a_node_that_is_there_launches_nothing():
    world = started(a=job(60))
    world.add_machine(node("fixed", 1))
    world.run(0.5)
    world.submit("b", job(60, after=("a",)))
    world.run(20)
    assert not world.boxes


def test_a_task_launches_in_one_pool_only_and_spares_the_gpus():
    pools = pool("gpu", gpus=1) | pool("cpu", max=2) | pool("eu", labels={"zone": "eu"})
    world = started(pools, a=job(60, count=6), b=job(60, select="favour_pool=gpu", resources=Resources(2000)))
    world.run(20)
    assert sorted(box.pool for box in world.boxes) == ["cpu", "cpu", "eu", "gpu"]


def test_a_job_with_pools_launches_in_each_by_its_weight():
    shares = {"eu": PoolShare(weight=2), "us": PoolShare(weight=1)}
    world = started(pool("other") | pool("eu") | pool("us"), a=job(60, count=6, pools=shares))
    world.run(20)
    assert sorted(box.pool for box in world.boxes) == ["eu", "eu", "us"]


def test_work_goes_to_the_next_pool_while_one_cannot_launch():
    world = started(pool("spot") | pool("sure"), a=job(60, count=4))
    world.broken = lambda call: isinstance(call, Launch) and call.pool == "spot"
    world.run(30)
    assert [box.pool for box in world.boxes] == ["sure", "sure"]
    assert world.view("spot").instances == []


def test_the_backlog_is_read_only_as_far_as_the_pool_could_hold(monkeypatch):
    world = started()
    world.boot_s = 100
    world.call(api.Submit([api.NewJob(f"job{n}", job(60)) for n in range(1000)]))
    world.run(3)
    read, wanted = set(), QueuedJob.wanted
    monkeypatch.setattr(QueuedJob, "wanted", property(lambda self: read.add(self) or wanted.fget(self)))
    monkeypatch.setattr(promises, "check_books", lambda *_, **__: None)
    world.run(1)
    assert len(world.boxes) == 4
    assert 8 <= len(read) <= 9


def test_why_and_pools_follow_the_pool():
    world = started(pool(max=3), a=job(60, count=4))
    world.boot_s, world.fill_s = 6, 2
    world.run(2)
    assert why(world).startswith("waiting for two nodes being launched in pool auto")
    assert (states(world), world.view().decision) == (
        ["pending"] * 2,
        "launch two nodes: queued tasks need room",
    )
    world.run(3.5)
    assert states(world) == ["starting"] * 2
    world.submit("b", job(60, count=4))
    world.run(12)
    assert why(world, "b").startswith("pool auto is at its maximum of 3 nodes")
    assert states(world) == ["busy"] * 3


def test_the_minimum_is_kept_without_work():
    world = started(pool(min=2))
    world.run(30)
    world.end(world.boxes[0])
    world.run(30)
    assert (states(world), len(world.boxes)) == (["idle"] * 2, 3)
    assert world.view().decision == "launch one node: the pool is below its minimum of 2"


def test_tasks_too_short_for_any_tick_to_see_keep_a_node():
    world = started()
    for number in range(10):
        world.after(0.5 + 3 * number, world.submit, f"job{number}", job(0.002))
    world.run(30)
    assert (len(world.boxes), states(world)) == (1, ["idle"])


@pytest.mark.parametrize("seconds", [1000, 0.1])
def test_a_daemon_is_counted_in_the_shape_but_keeps_no_node(seconds):
    world = started(pool(cpus=3), d=job(seconds, type="daemon"), a=job(5, count=3))
    world.run(30)
    assert (len(world.boxes), world.live(), attempts(world)) == (2, [], ["succeeded"] * 3)
    assert "lost" not in attempts(world, "d")
    world.submit("b", job(5, resources=Resources(3000)))
    world.run(5)
    assert len(world.boxes) == 2
    assert "daemon jobs would leave too little" in why(world, "b")


def test_a_new_node_that_is_slow_to_bid_is_not_taken_for_idle():
    world = started(pool(max_idle_s=0), a=job(1))
    world.check_job, world.bid_s = lambda *_: None, 2
    world.run(30)
    assert (len(world.boxes), attempts(world)) == (1, ["succeeded"])


def test_a_node_stays_until_its_upload_is_done():
    world = started(a=job(0.5, count=2))
    world.upload_s = 30
    world.run(30)
    assert states(world) == ["busy"]
    world.run(12)
    assert (world.live(), attempts(world)) == ([], ["succeeded"] * 2)


def test_a_lowered_maximum_drains_the_newest_and_kills_nothing():
    world = started(a=job(30, count=6))
    world.run(8)
    restart(world, pool(max=1))
    world.run(5)
    assert states(world) == ["busy", "draining", "draining"]
    restart(world, pool(max=2))
    world.run(5)
    assert states(world) == ["busy", "busy", "draining"]
    assert [each.draining for _, each in sorted(world.journal.committed.nodes.items())] == [
        False,
        False,
        True,
    ]
    world.run(30)
    assert (world.live(), attempts(world)) == ([], ["succeeded"] * 6)


def test_a_reclaimed_instance_gives_up_its_tasks_and_is_replaced():
    world = started(a=job(10))
    world.run(5)
    world.end(world.boxes[0])
    world.run(3)
    assert attempts(world)[0] == "lost"
    world.run(30)
    assert (len(world.boxes), attempts(world), world.admitted) == (2, ["lost", "succeeded"], set())


@pytest.mark.parametrize("fault", ["fails", "lies"])
def test_a_bad_listing_costs_no_node_and_launches_none(fault):
    world = started(pool(min=2), a=job(200, count=2))
    world.run(5)
    world.broken, world.lies = lambda call: fault == "fails", 1
    world.run(60)
    restart(world)
    world.run(60)
    assert (len(world.boxes), sorted(states(world))) == (2, ["busy", "idle"])
    assert ("listing failed: out of order" if fault == "fails" else "does not list") in world.view().error
    world.heal()
    world.run(70)
    assert world.view().error is None


@pytest.mark.parametrize("kind", [ListInstances, Launch, Terminate])
def test_a_failing_call_is_retried_ever_later_and_shown(kind):
    world = started(a=job(1))
    world.broken = lambda call: isinstance(call, kind)
    world.run(120)
    times = calls(world, kind)
    assert 6 <= len(times) <= 8
    assert times[-1] - times[-2] >= 31
    assert "failed: out of order (next try in" in world.view().error
    assert kind is Terminate or "pool auto cannot launch nodes" in why(world)
    world.heal()
    world.run(80)
    assert (len(world.boxes), world.live(), world.view().error) == (1, [], None)


def test_instances_that_never_connect_are_tried_singly_and_ever_more_seldom():
    world = started(a=job(1, count=8))
    world.duds = 1
    world.run(1500)
    assert (len(world.boxes), world.live()) == (4 + 4, [])
    assert "did not connect within max_starting, 10s" in why(world)
    world.heal()
    world.run(400)
    assert (attempts(world), world.view().error) == (["succeeded"] * 8, None)


@pytest.mark.parametrize("cause", ["declined: no such folder", "is not as its `node` table says"])
def test_a_job_that_launched_nodes_turn_down_launches_no_more_but_others_do(cause):
    world = started(pool(gpus=1), a=job(1, workdir="/x", resources=Resources(gpu_milli=1000)))
    if "declined" in cause:
        no = CheckResult("no such folder")
        world.check_job = lambda _, spec: no if spec.workdir else CheckResult()
    else:
        world.really = lambda info: replace(info, hardware=replace(info.hardware, gpus=()), gpu_ids=())
    world.run(300)
    assert (len(world.boxes), world.live()) == (1, [])
    assert cause in why(world)
    world.submit("b", job(1))
    world.run(10)
    assert attempts(world, "b") == ["succeeded"]


def test_a_job_that_fails_only_on_launched_nodes_launches_no_more():
    world = started()
    world.add_machine(node("fixed"))

    def break_launched(job, spec):
        for box in world.boxes:
            if box.machine:
                box.machine.cannot_start = True
        return CheckResult()

    world.check_job = break_launched
    world.submit("a", job(1000, count=40))
    world.run(30)
    launched = len(world.boxes)
    world.run(400)
    assert len(world.boxes) == launched and not world.live()
    assert "its tasks keep failing on" in why(world)


def test_an_instance_that_turns_up_after_it_was_forgotten_is_terminated():
    world = started(a=job(1))
    world.run(100)
    assert not world.journal.committed.fleet.instances
    world.boxes.append(Box("i-late", "auto", world.boxes[0].node, world.time, world.time))
    world.boxes.append(theirs := Box("i-theirs", "auto", "auto-cluste-2", world.time, world.time))
    world.run(30)
    assert world.live() == [theirs]


def test_instances_of_a_removed_table_are_named_and_left_alone():
    world = started(a=job(20))
    world.run(5)
    restart(world, {})
    world.run(60)
    assert states(world) == ["unmanaged"]
    assert "no autoscale table covers auto-cluste-1 (cloud i-0)" in world.view().error
    world.end(world.boxes[0])
    world.run(600)
    [row] = usage(world.journal.committed.fleet, api.GetUsage(), world.now.wall)
    assert (world.view(), row.node_hours * 3600) == (None, pytest.approx(64, abs=8))


def test_a_reserved_node_that_its_provider_takes_back_is_reserved_no_longer():
    world = started(pool(max=2), small=job("7,9", count=1000, timeout_s=60.0))
    world.run(5)
    world.submit("large", job(1, resources=Resources(2000)))
    view = world.leader.machine.cluster
    assert world.run(60, lambda: view.reserved)
    [node_state] = view.reserved
    [box] = [box for box in world.boxes if box.node == node_state.name]
    box.ended_at = world.time
    assert world.run(5, lambda: node_state.name not in view.nodes)
    assert node_state not in view.reserved


def test_a_task_across_nodes_keeps_the_first_node_while_the_second_is_slow_to_come():
    world = started(pool(max=2, max_idle_s=1, max_starting_s=60), warm=job(1))
    assert world.run(10, lambda: attempts(world, "warm") == ["running"] if world.boxes else False)
    world.boot_s = 20
    world.submit("a", job(1, nodes=2))
    world.run(10)
    assert "being launched" in why(world) and "1 of 2 nodes is free" in why(world)
    world.run(20)
    assert (attempts(world), len(world.boxes)) == (["succeeded"], 2)


def test_a_pool_grows_just_enough_for_a_task_across_nodes_that_has_to_wait_for_others():
    world = started(pool(max=3), long=job(30, resources=Resources(2000)))
    world.run(5)
    world.submit("a", job(1, nodes=3))
    world.run(40)
    assert (attempts(world), len(world.boxes)) == (["succeeded"], 3)


def test_a_task_across_nodes_is_launched_for_in_one_pool_or_says_that_none_could_hold_it():
    world = started(pool("small", max=2) | pool("large", max=3), a=job(60, nodes=3), b=job(1, nodes=4))
    world.run(10)
    assert [box.pool for box in world.boxes] == ["large"] * 3
    assert why(world, "b").endswith("as large has. Lower --nodes, or add nodes or raise the pool's max")

"""What a node that fails its tasks costs, on the real state machines."""

from collections import Counter

import pytest
from msgspec.structs import replace

from bidwire_node.agent import endings
from bidwire_node.keeper.protocol import Exited, Kept
from bidwire_requester.api import views
from bidwire_requester.attempts.evidence import MAX_FREE_RERUNS
from bidwire_shared.model.job import JobSpec, PoolShare, Verify
from bidwire_shared.protocol import api
from tests.faults import machines
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, nodes_of, restart_requester, status, submit, why
from tests.faults.scenario import job, node

HOURS = 4 * 3600


def break_node(machine, started, fails=lambda launch: True):
    """Its tasks exit with 127: at once if they `started`, else without a process. Returns what mends it."""
    world, spawn = machine.world, machine.spawn

    def fail(launch):
        if not fails(launch):
            spawn(launch)
            return
        world.runs[launch.job, launch.grant.index, launch.grant.number, machine.info.name] = 127
        at = world.now.wall
        error = None if started else "command not found"
        exited = Exited(launch.seq, at + 0.02, "exited", 127, error, at if started else None)
        identity = replace(machines._identity(launch), staged=None)
        machine.kept[launch.seq] = Kept(launch.seq, identity, at, exited=exited)
        world.after(0.02, machine.agent.put, exited)

    machine.spawn = fail
    return lambda: setattr(machine, "spawn", spawn)


def one_bad_of_three(started, **options):
    world = cluster(node("bad"), node("b"), node("c"), lost_after_s=60.0)
    return world, break_node(world.machines[0], started, **options)


def suspended(world):
    view = world.leader.machine.cluster
    found = (views.node_view(view, node_state) for node_state in view.nodes.values())
    return {each.name: each.suspended for each in found if each.suspended}


def runs(*jobs):
    return Counter(a.node for each in jobs for task in each.tasks.values() for a in task.attempts)


def submit_many(world, specs, owner="someone"):
    ids = [f"{owner}{len(world.journal.committed.jobs) + n}" for n in range(len(specs))]
    new = [api.NewJob(job_id, spec) for job_id, spec in zip(ids, specs, strict=True)]
    world.leader.put(machines.Call(ids[0], owner, api.Submit(new)))
    world.run(0.05)
    return [world.journal.committed.jobs[job_id] for job_id in ids]


@pytest.mark.parametrize("seconds", [0.002, 0.5, 20])
def test_tasks_that_cannot_start_on_one_node_all_succeed_on_the_others(seconds):
    world, _ = one_bad_of_three(started=False)
    sweep = submit(world, job(seconds, count=60))
    finish(world, sweep)
    assert sweep.counts["succeeded"] == 60 and runs(sweep)["bad"] <= 10


@pytest.mark.parametrize("seconds", [0.002, 0.5, 5])
def test_few_tasks_die_on_a_broken_node_and_none_runs_twice(seconds):
    world, _ = one_bad_of_three(started=True)
    sweep = submit(world, job(seconds, count=60))
    finish(world, sweep)
    assert 2 <= sweep.counts["failed"] <= 6 and runs(sweep).total() == 60


def test_a_retry_of_the_lost_tasks_avoids_the_node():
    world, _ = one_bad_of_three(started=True)
    sweep = submit(world, job(0.3, count=30))
    finish(world, sweep)
    world.run(1.5)
    assert "Node bad was suspended for it" in status(world, sweep).reason
    assert call(world, api.Retry(sweep.id, token="t")).changed >= 3
    finish(world, sweep)
    assert sweep.state == "succeeded"


def test_a_node_is_out_before_any_task_has_succeeded_and_is_tried_ever_more_rarely():
    world, _ = one_bad_of_three(started=True)
    sweep = submit(world, job(HOURS, count=60), wait=5)
    lost = sweep.counts["failed"]
    assert lost <= 4 and suspended(world)["bad"].startswith(f"for job {sweep.id}: {lost} tasks in a row")
    assert f"Node bad is suspended for job {sweep.id}" in status(world, sweep).reason
    assert {verdict.node: verdict.reason for verdict in why(world, sweep).nodes}["bad"].startswith(
        "suspended"
    )
    for wait_s in 10, 40, 160:
        world.run(wait_s - 6)
        assert sweep.counts["failed"] == lost
        assert world.run(8, lambda lost=lost: sweep.counts["failed"] > lost)
        world.run(1)
        assert sweep.counts["failed"] == (lost := lost + 1)


@pytest.mark.parametrize("how", ["trial", "resume", "restart"])
def test_a_mended_node_comes_back(how):
    world, mend = one_bad_of_three(started=False)
    sweep = submit(world, job(HOURS, count=60), wait=3)
    mend()
    assert sweep.counts["running"] == 4 and suspended(world)
    if how == "resume":
        assert call(world, api.Resume("bad")).suspended is None
    elif how == "restart":
        world.machines[0].restart_agent(0.1)
    else:
        assert world.run(10, lambda: sweep.counts["running"] == 5)
        world.run(0.5)
        assert sweep.counts["running"] == 5
    assert world.run(3, lambda: sweep.counts["running"] == 6)
    assert not suspended(world) and not sweep.counts["failed"]


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(("nodes", "count"), [(1, 1), (1, 60), (3, 1), (3, 60), (60, 1), (60, 400)])
def test_a_job_that_fails_everywhere_fails_promptly_and_takes_no_node_out(nodes, count, started):
    world = cluster(*(node(f"n{n}") for n in range(nodes)))
    for machine in world.machines:
        break_node(machine, started)
    typo = submit(world, job(1, count=count), wait=0)
    assert world.run(2, lambda: typo.ended_at or suspended(world))
    assert typo.counts["failed"] == count and not suspended(world)
    assert {task.accepted().exit_code for task in typo.tasks.values()} == {127}
    assert max(len(task.attempts) for task in typo.tasks.values()) <= (1 if started or nodes == 1 else 4)


def test_a_retry_does_not_wait_for_a_node_that_is_out():
    world = cluster(node("bad"), node("b"))
    break_node(world.machines[0], started=False)
    break_node(world.machines[1], started=True, fails=lambda launch: launch.grant.index == 19)
    sweep = submit(world, job(0.1, count=20, retries=4), wait=0)
    assert world.run(5, lambda: sweep.ended_at)
    assert (sweep.counts["succeeded"], sweep.counts["failed"], runs(sweep)["b"]) == (19, 1, 19 + 5)


def test_a_typo_does_not_wait_for_nodes_that_are_busy_with_other_work():
    world, _ = one_bad_of_three(started=False)
    submit(world, job(FOREVER, count=4, select="name!=bad"))
    typo = submit(world, job(1, count=20), wait=1)
    assert typo.counts["failed"] == 20 and not suspended(world)


@pytest.mark.parametrize("bad_values", [range(0, 120, 2), range(0, 120, 5), range(30), range(50, 90)])
def test_values_that_fail_anywhere_hardly_slow_a_sweep(bad_values):
    world = cluster(*(node(name, 4) for name in "abc"))
    for machine in world.machines:
        break_node(machine, True, lambda launch: launch.grant.index in bad_values)
    sweep = submit(world, job(3, count=120))
    finish(world, sweep)
    assert sweep.counts["failed"] == len(bad_values)
    assert sweep.ended_at - sweep.submitted_at < 3 * (120 - len(bad_values)) / 12 + 10


@pytest.mark.parametrize("started", [False, True])
def test_a_stream_of_jobs_takes_the_node_out_for_their_owner_alone(started):
    world, _ = one_bad_of_three(started, fails=lambda launch: launch.job.startswith("ada"))
    stream = submit_many(world, [job(HOURS)] * 40, "ada")
    world.run(5)
    assert sum(each.counts["failed"] for each in stream) <= (4 if started else 0)
    assert suspended(world)["bad"].startswith("for all jobs of ada")
    assert nodes_of(submit_many(world, [job(HOURS)], "bob")[0]) == ["bad"]


def test_jobs_sent_one_by_one_stop_going_to_the_node_that_fits_them_best():
    world = cluster(node("bad", 1), node("b", 8))
    break_node(world.machines[0], started=True)
    jobs = [submit(world, job(0.1), wait=0.3) for _ in range(20)]
    assert [each.state for each in jobs] == ["failed"] * 3 + ["succeeded"] * 17


def test_many_jobs_with_one_typo_take_no_node_from_their_owner():
    world, _ = one_bad_of_three(True, fails=lambda launch: launch.spec.command[0] == "1")
    submit(world, job(FOREVER, count=4, select="name!=bad"))
    typos = submit_many(world, [job(1)] * 20)
    world.run(2)
    assert all(each.state == "failed" for each in typos) and not suspended(world)


def test_a_node_that_fails_two_owners_is_out_for_all_but_for_jobs_that_have_no_other():
    world, mend = one_bad_of_three(started=False)
    for owner in "ada", "bob":
        finish(world, *submit_many(world, [job(0.3)] * 12, owner))
    world.run(1.1)
    assert suspended(world)["bad"].startswith("for all jobs:")
    mend()
    [third] = submit_many(world, [job(HOURS, count=6)], "cy")
    assert runs(third) == {"b": 2, "c": 2}
    [ops] = submit_many(world, [job(0.01, type="ops", select="name=bad")], "cy")
    [bound] = submit_many(world, [job(HOURS, select="name=bad")], "cy")
    assert nodes_of(ops) == nodes_of(bound) == ["bad"]


def test_a_job_is_not_left_waiting_when_its_good_nodes_go():
    world, _ = one_bad_of_three(started=False)
    sweep = submit(world, job(HOURS, count=60), wait=3)
    for name in "bc":
        call(world, api.Drain(name, evict=True))
    assert world.run(5, lambda: sweep.ended_at)
    assert sweep.counts["failed"] == 60


def test_free_reruns_cost_no_retry_also_after_a_restart():
    world = cluster(node("bad", 1), node("b", 8))
    break_node(world.machines[0], started=False)
    flaky = submit(world, job(2, 1, retries=1), wait=1)
    restart_requester(world)
    finish(world, flaky)
    attempts = flaky.tasks[0].attempts
    assert attempts[0].free and sum(not attempt.free for attempt in attempts) == 2


def test_a_node_may_ask_for_a_free_rerun_but_not_without_end(monkeypatch):
    ended = endings.ended
    monkeypatch.setattr(endings, "ended", lambda *args: replace(ended(*args), rerun=True))
    world = cluster(node("a"))
    once, always = submit(world, job(1, 1, 0)), submit(world, job(1, 1))
    world.run(2.5)
    restart_requester(world)
    finish(world, once, always)
    assert once.state == "succeeded" and len(always.tasks[0].attempts) == MAX_FREE_RERUNS + 1


@pytest.mark.parametrize("verify", [Verify(2, 2), Verify(3, 2)])
def test_a_replica_that_cannot_start_is_replaced_if_a_node_is_left(verify):
    world, _ = one_bad_of_three(started=False)
    checked = submit(world, job(0.5, count=10, verify=verify))
    assert world.run(9, lambda: checked.ended_at) and checked.state == "succeeded"


def test_a_pools_part_goes_to_the_others():
    world = cluster(node("bad", pool="eu"), node("b", pool="us"))
    break_node(world.machines[0], started=False)
    sweep = submit(world, job(0.3, count=30, pools={"eu": PoolShare(3), "us": PoolShare(1)}))
    assert world.run(9, lambda: sweep.ended_at) and sweep.state == "succeeded"


def test_a_service_moves_away_and_an_ops_task_fails_where_it_is():
    world, _ = one_bad_of_three(started=False)
    ops = submit(world, job(0.1, type="ops"), wait=1)
    assert ops.counts["failed"] == 1 and runs(ops) == {"bad": 1, "b": 1, "c": 1}
    service = submit(world, JobSpec((str(FOREVER), "0"), type="service", count=4), wait=3)
    assert service.counts["running"] == 4

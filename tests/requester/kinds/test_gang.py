"""Tasks across nodes, in the simulated cluster: where they go, and what a member's end means."""

import pytest
from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_requester.api.users import owner_usage
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec, PoolShare, Verify
from bidwire_shared.model.job_check import check_job
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.resources import Device, Resources
from bidwire_shared.protocol import api, messages
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, restart_requester, status, submit, why
from tests.faults.machines import STUBBORN
from tests.faults.scenario import job, node

WHOLE, GPU = Resources(2000), Resources(100, gpu_milli=1000)


def with_model(name, model, **fields):
    info = node(name, gpus=2, **fields)
    return replace(info, hardware=replace(info.hardware, gpus=(Device(model, 16 << 30),) * 2))


def three(**config):
    return cluster(*(node(name) for name in "abc"), **config)


def members(its_job, number=-1, index=0):
    return [member.node for member in its_job.tasks[index].attempts[number].members]


def states(its_job):
    return [(a.state, [member.state for member in a.members]) for a in its_job.tasks[0].attempts]


def machine(world, name):
    return next(each for each in world.machines if each.info.name == name)


def decline_all(world, name):
    machine(world, name).check_job = lambda job, spec: CheckResult("not now")
    machine(world, name).restart_agent(0)
    world.run(0.1)


def test_a_task_is_one_attempt_that_succeeds_once_every_member_has():
    world = three()
    gang = submit(world, job("1/3", nodes=2), wait=2)
    assert states(gang) == [("running", ["succeeded", "running"])]
    finish(world, gang)
    (attempt,) = status(world, gang).tasks[0].attempts
    assert (gang.state, attempt.number, attempt.exit_code) == ("succeeded", 1, 0)
    assert [(m.rank, m.node, m.exit_code) for m in attempt.members] == [
        (rank, name, 0) for rank, name in enumerate(members(gang))
    ]


def test_a_failed_member_stops_the_others_and_is_named_and_a_retry_restarts_all():
    world = three()
    gang = submit(world, job(f"{FOREVER}/1/{FOREVER}", "0/3/0", nodes=3, retries=1))
    finish(world, gang)
    assert states(gang) == [("failed", ["cancelled", "failed", "cancelled"])] * 2
    assert status(world, gang).reason == "rank 1 on b: exit code 3"
    assert gang.tasks[0].accepted().exit_code == 3


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (2, "failed")])
def test_with_only_rank_0_the_task_ends_as_that_does(code, state):
    world = three()
    gang = submit(world, job(f"1/{FOREVER}", code, nodes=3, only_rank_0=True))
    finish(world, gang)
    assert (gang.state, gang.tasks[0].accepted().exit_code) == (state, code)


def test_a_cancel_stops_every_member():
    world = three()
    gang = submit(world, job(FOREVER, nodes=3), wait=1)
    call(world, api.Cancel(gang.id))
    finish(world, gang)
    assert states(gang) == [("cancelled", ["cancelled"] * 3)]


def test_while_the_others_are_stopped_the_reason_names_the_rank_that_failed():
    world = three()
    gang = submit(world, job(f"{FOREVER}/1", "0/3", nodes=2, stop_signal=STUBBORN), wait=3)
    assert status(world, gang).reason == (
        f"stopping the other members, since rank 1 on {members(gang)[1]} ended: exit code 3"
    )


def test_a_member_that_fails_because_anothers_node_died_costs_no_retry():
    world = three()
    gang = submit(world, job("3/9", "1/0", 0, nodes=2), wait=1)
    machine(world, dead := members(gang)[1]).switch_off()
    finish(world, gang)
    assert states(gang) == [("lost", ["failed", "lost"]), ("succeeded", ["succeeded"] * 2)]
    assert gang.tasks[0].attempts[0].error.startswith(f"rank 1 on {dead}: its node was silent")
    assert dead not in members(gang)


def test_a_lost_member_is_stopped_when_its_node_comes_back_and_never_adopted():
    world = cluster(node("a"), node("b"))
    gang = submit(world, job(FOREVER, nodes=2), wait=1)
    world.cut_off.add(machine(world, "b"))
    world.run(9)
    world.heal()
    world.run(9)
    assert states(gang) == [("lost", ["cancelled", "lost"]), ("running", ["running"] * 2)]
    assert [[kept.identity.number for kept in each.running] for each in world.machines] == [[2], [2]]


def test_an_eviction_stops_all_members_at_once_and_costs_no_retry():
    world = three()
    gang = submit(world, job(FOREVER, nodes=2, stop_signal=STUBBORN, kill_grace_s=4.0), wait=1)
    call(world, api.Drain(drained := members(gang)[1], evict=True))
    world.run(5)
    assert states(gang) == [("cancelled", ["cancelled"] * 2), ("running", ["running"] * 2)]
    assert drained not in members(gang)


def test_a_member_that_is_handed_back_ends_the_attempt_at_no_cost():
    world = cluster(node("a"), node("b"))
    machine(world, "a").preparing_s = 2
    gang = submit(world, job(1, nodes=2), wait=1)
    machine(world, "b").restart_agent(0.1)
    finish(world, gang)
    assert [state for state, _ in states(gang)] == ["cancelled", "succeeded"]


def test_a_timeout_ends_all_and_an_update_extends_it_for_all():
    world = three()
    gang = submit(world, job(FOREVER, nodes=3, timeout_s=3.0), wait=1)
    call(world, api.Update(gang.id, JobUpdate(timeout_s=8.0)))
    world.run(5)
    assert states(gang) == [("running", ["running"] * 3)]
    finish(world, gang)
    assert (gang.state, gang.tasks[0].accepted().exit_code) == ("failed", 124)


def test_a_new_leader_goes_on_stopping_the_others():
    world = three()
    world.drops = lambda item: isinstance(item, messages.Stop)
    gang = submit(world, job(f"1/{FOREVER}", 1, nodes=2), wait=2)
    world.drops = lambda item: False
    restart_requester(world)
    finish(world, gang)
    assert states(gang) == [("failed", ["failed", "cancelled"])]


def test_a_service_restarts_all_members_when_any_ends():
    world = three()
    service = submit(world, job(f"{FOREVER}/1", type="service", nodes=2), wait=4)
    assert states(service)[0] == ("succeeded", ["cancelled", "succeeded"]) and len(states(service)) > 1


def test_failures_never_leave_a_task_too_few_nodes():
    world = cluster(node("a"), node("b"))
    gang = submit(world, job("1/2", 1, 1, 1, 0, nodes=2, retries=3))
    finish(world, gang)
    assert gang.state == "succeeded"


def test_a_member_that_cannot_reach_rank_0_is_replaced_at_no_cost_in_retries():
    world = three()
    submit(world, job(3, resources=WHOLE, select="name=c"))
    machine(world, "b").cannot_reach = {"a"}
    gang = submit(world, job(1, nodes=2, retries=2))
    finish(world, gang)
    assert gang.tasks[0].attempts[0].error == "rank 1 on b: cannot reach rank 0"
    assert gang.state == "succeeded"


def test_max_running_counts_tasks_and_hours_count_members():
    world = three()
    gang = submit(world, job("1/3", nodes=2, count=3, max_running=2), wait=2)
    assert gang.counts["running"] == 2
    assert status(world, gang).reason.startswith("it runs 2 at once, which is its max_running")
    finish(world, gang)
    (used,) = owner_usage(world.journal.committed, api.GetOwnerUsage(), world.now.wall)
    assert used.cpu_hours * 3600 == pytest.approx(3 * (1 + 3), abs=0.1)


def test_it_holds_nothing_while_it_waits_and_says_how_many_nodes_are_free():
    world = cluster(*(node(name) for name in "abcd"))
    submit(world, job(5, resources=WHOLE))
    gang = submit(world, job(1, nodes=4, resources=WHOLE))
    assert why(world, gang).summary.startswith("3 of 4 nodes are free. It needs 2 CPUs on each")
    assert submit(world, job(1, count=3, resources=WHOLE)).counts["running"] == 3
    finish(world, gang)


def test_one_auction_asks_the_runners_up_too_and_one_stands_in_for_a_node_that_declines():
    for declining in "abc":
        world = three()
        decline_all(world, declining)
        gang = submit(world, job(1, nodes=2))
        events = [(bid.event, bid.node) for bid in world.bids if bid.event in ("asked", "awarded")]
        assert sorted(events) == [*(("asked", n) for n in "abc"), *(("awarded", n) for n in members(gang))]
        assert declining not in members(gang)


def test_none_is_awarded_unless_all_bid():
    world = three()
    decline_all(world, "b")
    gang = submit(world, job(1, nodes=3), wait=3)
    assert not gang.tasks
    assert why(world, gang).summary.startswith("2 of 3 nodes are free")


def test_members_are_in_one_pool_and_on_one_model_where_enough_have_it():
    models = {"a": "T4", "b": "A100", "c": "V100", "d": "A100"}
    world = cluster(*map(with_model, models, models.values()), with_model("z", "T4", pool="far"))
    assert members(submit(world, job(FOREVER, nodes=2, resources=replace(GPU, gpu_milli=2000)))) == ["b", "d"]
    assert members(submit(world, job(FOREVER, nodes=2, resources=replace(GPU, gpu_milli=2000)))) == ["a", "c"]


def test_it_goes_to_the_pool_that_it_names():
    world = cluster(node("a"), node("b"), node("y", pool="far"), node("z", pool="far"))
    gang = submit(world, job(FOREVER, nodes=2, count=4, pools={"far": PoolShare()}))
    assert [members(gang, index=index) for index in gang.tasks] == [["y", "z"]] * 2


def test_it_fills_the_gaps_that_leave_whole_nodes_free():
    world = cluster(*(node(name, gpus=2) for name in "abcd"))
    submit(world, job(0.1, count=4, resources=replace(GPU, gpu_milli=2000)), wait=2)
    for name in "bd":
        submit(world, job(FOREVER, resources=GPU, select=f"name={name}"))
    assert members(submit(world, job(1, nodes=2, resources=GPU))) == ["b", "d"]


@pytest.mark.parametrize(
    ("far", "said"),
    [
        ("", "a task needs 3 nodes at once, and only 2 could ever take it. Lower --nodes, or add nodes"),
        ("z", "a task needs 3 nodes of one pool, and no pool has more than 2 that could ever take it"),
    ],
)
def test_more_nodes_than_could_ever_suit_is_said_at_once(far, said):
    world = cluster(node("a"), node("b"), node("small", 1), *(node(name, pool="far") for name in far))
    [receipt] = call(world, api.Submit([api.NewJob("gang", job(1, nodes=3, resources=WHOLE))]))
    assert receipt.never_fits.startswith(said)
    world.add_machine(node("c"))
    finish(world, world.journal.committed.jobs["gang"])


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"type": "ops"}, "one task on each matching node, so it cannot have nodes"),
        ({"verify": Verify()}, "verify compares runs on single nodes"),
        ({"pools": {"a": PoolShare(2)}}, "name the pools with no weight, min or max"),
        ({"nodes": 257}, "256"),
    ],
)
def test_what_makes_no_sense_across_nodes_is_refused(fields, said):
    with pytest.raises(InputError, match=said):
        check_job(JobSpec(("true",), **{"nodes": 2} | fields))


@pytest.mark.parametrize(
    ("spec", "is_alone"),
    [
        (JobSpec(("/usr/bin/mpirun.openmpi", "ring"), nodes=2), True),
        (JobSpec(("mpiexec -n 4 ring",), shell=True, nodes=2), True),
        (JobSpec(("mpirun",), nodes=2, only_rank_0=False), False),
        (JobSpec(("torchrun", "mpirun"), nodes=2), False),
        (JobSpec(("mpirun",)), False),
    ],
)
def test_an_mpi_launcher_runs_on_rank_0_alone(spec, is_alone):
    assert spec.is_only_rank_0 == is_alone

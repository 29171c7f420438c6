"""What holds a job back: dependencies, max_running, its queue timeout, and nodes reserved for another."""

import pytest

from bidwire_node.check_result import CheckResult
from bidwire_requester.clock import Now
from bidwire_requester.state_machine import Call
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input, PoolShare
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, homes, restart_requester, status, submit, why
from tests.faults.scenario import job, node

ONE_GPU, EIGHT_GPUS = Resources(gpu_milli=1000), Resources(gpu_milli=8000)


def started_at(job):
    return min(task.attempts[0].started_at for task in job.tasks.values())


def test_a_job_waits_for_its_dependency_and_says_so():
    world = cluster(node("a"))
    first = submit(world, job(5, name="prepare"))
    second = submit(world, job(1, after=("prepare",)))
    assert why(world, second).summary == f"waiting for job {first.id} (prepare) to succeed, which is running"
    assert status(world, second).spec.after == (first.id,)
    finish(world, second)
    assert started_at(second) >= first.ended_at


def test_a_name_is_bound_at_submission():
    world = cluster(node("a", 4))
    submit(world, job(1, name="prepare"))
    second = submit(world, job(1, after=("prepare",)))
    submit(world, job(FOREVER, name="prepare"))
    finish(world, second)


def test_a_failed_dependency_holds_its_dependants_past_retention_until_it_is_retried():
    world = cluster(node("a"), keep_jobs_s=10.0)
    first = submit(world, job(0.02, 1, 0))
    second = submit(world, job(0.02, after=(first.id,)))
    world.run(30)
    assert second.state == "queued"
    assert f"which failed: `bidwire retry {first.id}` releases it" in why(world, second).summary
    call(world, api.Retry(first.id, "t"))
    finish(world, second)


def test_a_dependency_that_was_forgotten_unfinished_never_counts_as_a_success():
    world = cluster(node("a"), keep_jobs_s=10.0)
    first = submit(world, job(0.02, 1))
    second = submit(world, job(0.02, after=(first.id,)))
    world.run(8)
    call(world, api.Cancel(second.id))
    world.run(5)
    call(world, api.Retry(second.id, "t"))
    restart_requester(world)
    assert second.state == "queued"
    assert "past retention" in why(world, second).summary


@pytest.mark.parametrize("chained", [True, False])
def test_a_thousand_dependencies_finish_across_a_restart(chained, monkeypatch):
    # That check walks every job after every step.
    monkeypatch.setattr("tests.faults.promises.check_books", lambda *_, **__: None)
    world = cluster(node("a", 8))
    firsts = [
        api.NewJob(f"n{n}", job(0.02, name=f"step{n}", after=(f"step{n - 1}",) if chained and n else ()))
        for n in range(1000)
    ]
    call(world, api.Submit(firsts))
    last = submit(world, job(0.02, after=("n999",) if chained else tuple(new.id for new in firsts)))
    jobs = world.journal.committed.jobs
    assert world.run(60, lambda: jobs["n500"].ended_at)
    restart_requester(world)
    finish(world, last)
    assert all(jobs[new.id].state == "succeeded" for new in firsts)
    assert started_at(last) >= max(jobs[new.id].ended_at for new in firsts)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"after": ("nothing",)}, "after: no job has the id or name 'nothing'"),
        ({"after": ("web",)}, "is a service, so it never succeeds"),
        ({"pools": {"mars": PoolShare()}}, "there is no pool 'mars': the pools are default"),
        ({"pools": {"default": PoolShare(min=2, max=1)}, "count": 4}, "above its max"),
        ({"type": "daemon", "count": 2}, "cannot have count"),
        ({"inputs": (Input("upload:/data"),)}, "upload that was not sent"),
    ],
)
def test_a_bad_job_is_refused_with_all_of_its_request(fields, words):
    world = cluster(node("a"))
    submit(world, job(FOREVER, type="service", name="web"))
    answer = call(world, api.Submit([api.NewJob("good", job(1)), api.NewJob("bad", job(1, **fields))]))
    assert isinstance(answer, InputError) and words in answer.message
    assert "good" not in world.leader.machine.cluster.state.jobs


def test_only_an_admin_changes_the_cluster_or_another_clients_job():
    world = cluster(node("a"))
    theirs = submit(world, job(FOREVER, type="service"))
    changes = [api.Scale(theirs.id, 2), api.Cancel(theirs.id), api.Retry(theirs.id, "t")]
    for command in [*changes, api.Drain("a"), api.Resume("a")]:
        world.leader.put(Call(("user", command), "another", command))
        world.leader.put(Call(("admin", command), "another", command, admin=True))
        world.run(0.1)
        assert world.answers["user", command].code == "forbidden"
        assert not isinstance(world.answers["admin", command], Exception)


def test_max_running_caps_a_job_and_leaves_the_rest_to_others():
    world = cluster(node("a", 8))
    capped = submit(world, job(0.002, count=200, max_running=2), wait=0)
    other = submit(world, job(FOREVER, count=6))
    assert len(homes(other)) == 6
    assert not world.run(60, lambda: capped.counts["running"] > 2)
    assert capped.state == "succeeded"
    slow = submit(world, job(FOREVER, count=2, max_running=1))
    assert "its max_running" in why(world, slow).summary


def test_a_queue_timeout_fails_what_still_waits_with_the_cause_and_retry_revives_it():
    world = cluster(node("a", 2))
    array = submit(world, job(20, count=5, queue_timeout_s=10.0))
    world.run(9.8)
    assert array.counts["failed"] == 0
    world.run(0.3)
    assert (array.counts["running"], array.counts["failed"]) == (2, 3)
    finish(world, array)
    reason = status(world, array).reason
    assert reason.startswith("3 of 5 tasks failed; task 2: gave up after its queue_timeout of 10s: waiting")
    assert call(world, api.Retry(array.id, "t")).changed == 3
    finish(world, array)
    assert (array.counts["succeeded"], array.counts["failed"]) == (4, 1)


def test_a_queue_timeout_counts_from_the_end_of_dependencies_and_anew_for_each_attempt():
    world = cluster(node("a"))
    first = submit(world, job(30))
    second = submit(world, job(30, 1, 0, after=(first.id,), retries=1, queue_timeout_s=5.0))
    finish(world, second)
    assert second.state == "succeeded"


def test_a_queue_timeout_survives_a_restart_and_an_outage_does_not_use_it_up():
    world = cluster(node("a", 1))
    submit(world, job(20))
    runnable = submit(world, job(1, queue_timeout_s=30.0))
    hopeless = submit(world, job(1, resources=ONE_GPU, queue_timeout_s=30.0))
    world.leader.alive = False
    world.run(60)
    world.start_requester()
    finish(world, runnable, hopeless)
    assert (runnable.state, hopeless.state) == ("succeeded", "failed")


def keep_small_tasks_coming(world, how, **fields):
    if how == "one old array":
        submit(world, job("7,9,11,13,20", count=100_000, resources=ONE_GPU, **fields))
    else:
        for n in range(100):
            spec = job([7, 9, 11, 13, 20][n % 5], resources=ONE_GPU, **fields)
            world.after(n, world.call, api.Submit([api.NewJob(f"small{n}", spec)]))
    world.run(15)


@pytest.mark.parametrize("how", ["one old array", "a stream of jobs"])
def test_a_large_task_starts_within_the_delay_and_the_longest_running_task(how):
    world = cluster(node("a", 16, 8), node("b", 16, 8) if how == "one old array" else node("b"))
    keep_small_tasks_coming(world, how)
    large = submit(world, job(1, resources=EIGHT_GPUS))
    world.run(28)
    assert not world.leader.machine.cluster.reserved
    world.run(2)
    assert "reserved for it" in why(world, large).summary
    assert len(world.leader.machine.cluster.reserved) == 1
    finish(world, large)
    assert started_at(large) - large.submitted_at <= 30 + 20
    world.run(0.1)
    assert all(
        node_state.room.gpu_milli == (0,) * len(node_state.room.gpu_milli)
        for node_state in world.leader.machine.cluster.nodes.values()
    )


def test_without_a_reservation_it_would_starve():
    world = cluster(node("a", 16, 8), reserve_after_s=FOREVER)
    keep_small_tasks_coming(world, "one old array")
    large = submit(world, job(1, resources=EIGHT_GPUS), wait=200)
    assert large.state == "queued"


def reserved_node():
    """Six GPUs stand idle for a large job, which can start at 100 s."""
    world = cluster(node("a", 16, 8), reserve_after_s=5.0)
    submit(world, job(FOREVER, count=2, resources=ONE_GPU, timeout_s=100.0, kill_grace_s=0.0))
    return world, submit(world, job(1, resources=EIGHT_GPUS), wait=6)


def test_only_a_task_whose_timeout_ends_in_time_backfills():
    world, large = reserved_node()
    endless, long, short = (submit(world, job(5, resources=ONE_GPU, timeout_s=s)) for s in (None, 90.0, 60.0))
    assert [it.state for it in (endless, long, short)] == ["queued", "queued", "running"]
    assert f"reserved for job {large.id}" in why(world, long).summary
    assert why(world, long).ahead == 2
    promised = why(world, large).starts_by.timestamp()
    finish(world, large, endless, long)
    assert started_at(large) == pytest.approx(promised, abs=0.1)


def test_a_higher_priority_passes_a_reservation():
    world, _ = reserved_node()
    assert submit(world, job(5, resources=ONE_GPU, priority=1)).state == "running"


def test_a_reservation_goes_with_its_job():
    world, large = reserved_node()
    small = submit(world, job(5, resources=ONE_GPU))
    call(world, api.Cancel(large.id))
    world.run(1.1)
    assert small.state == "running"


def test_no_node_is_reserved_behind_a_service_or_for_a_job_that_never_fits():
    world = cluster(node("a", 16, 8), reserve_after_s=1.0)
    submit(world, job(FOREVER, type="service", resources=ONE_GPU))
    large = submit(world, job(1, resources=EIGHT_GPUS))
    submit(world, job(1, resources=Resources(gpu_milli=9000)), wait=5)
    assert submit(world, job(5, resources=ONE_GPU)).state == "running"
    assert why(world, large).starts_by is None


def choosy_node(check_job):
    world = cluster(node("a", 16, 8), reserve_after_s=5.0)
    world.machines[0].check_job = check_job
    world.machines[0].restart_agent(0)
    world.run(0.1)
    return world


def test_a_job_that_every_node_refuses_does_not_starve_an_equal_one_behind_it():
    world = choosy_node(lambda job, spec: CheckResult(spec.name or None, for_good=bool(spec.name)))
    submit(world, job(1, resources=EIGHT_GPUS, name="refused"))
    keep_small_tasks_coming(world, "one old array")
    large = submit(world, job(1, resources=EIGHT_GPUS), wait=6)
    assert f"reserved for job {large.id}" in why(world, submit(world, job(1, resources=ONE_GPU))).summary
    world.run(21)
    assert large.state == "succeeded"


@pytest.mark.parametrize("relents", [True, False])
def test_a_node_that_declined_a_job_is_reserved_for_it_ever_more_rarely(relents):
    world = choosy_node(lambda job, spec: CheckResult("not now" if spec.name and declining else None))
    view, declining = world.leader.machine.cluster, True
    large = submit(world, job(1, resources=EIGHT_GPUS, name="large"))
    declining = not relents
    submit(world, job("7,9,11", count=100_000, resources=ONE_GPU))
    reserved_s = sum(world.run(1) or bool(view.reserved) for _ in range(200))
    assert (large.state == "succeeded") == relents
    assert 0 < reserved_s < 60


def test_a_backlog_that_runs_out_of_time_together_fails_over_several_steps():
    world = cluster()
    call(world, api.Submit([api.NewJob(f"late{n}", job(1, queue_timeout_s=5.0)) for n in range(300)]))
    machine = world.leader.machine
    later = Now(world.now.mono + 6, world.now.wall + 6)
    failed = [len(machine.step([], later).records)]
    while machine.wake_at() <= later.mono:
        failed.append(len(machine.step([], later).records))
    assert sum(failed) == 300 and max(failed) <= 150


def test_a_job_that_never_fits_gets_each_advice_once_and_is_ahead_of_nobody():
    world = cluster(node("a", 1, 1), node("b", 1, 2), node("c", 1, 2))
    hopeless = submit(world, job(1, resources=EIGHT_GPUS))
    assert why(world, hopeless).summary == (
        "no node could ever take it: a task needs 8 GPUs but the node has 2 (2 nodes);"
        " a task needs 8 GPUs but the node has 1 (1 node). Ask for less, or add a node that has it"
    )
    assert why(world, submit(world, job(5, count=4))).ahead == 0
    world.add_machine(node("d"))
    world.run(0.1)
    assert "the node has none (1 node)" in why(world, hopeless).summary


def test_a_job_is_found_by_any_unique_prefix_and_another_owners_name_leads_to_its_id():
    world = cluster()
    call(world, api.Submit([api.NewJob(its_id, job(1, name="web")) for its_id in ("abc1", "abd2", "x")]))
    lookup = world.leader.machine.cluster.lookup
    assert [lookup.job("me", text).id for text in ("abc", "abd2", "x")] == ["abc1", "abd2", "x"]
    for text, words in (("a", "starts 2 ids"), ("ab", "starts 2 ids"), ("web", "someone has: use its id, x")):
        with pytest.raises(InputError, match=words):
            lookup.job("me", text)

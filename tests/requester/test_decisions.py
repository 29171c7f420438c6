"""The two state machines' decisions, in the simulated cluster with no faults but the one under test."""

import msgspec
import pytest

from bidwire_node.bidding import offers
from bidwire_node.check_result import CheckResult
from bidwire_requester.api import views
from bidwire_shared.errors import BidwireError
from bidwire_shared.model.job import MAX_TASKS
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api, messages
from tests.faults import promises
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, nodes_of, submit, why
from tests.faults.scenario import job, node
from tests.faults.world import World


def test_an_auction_asks_three_nodes_and_awards_one():
    world = cluster(*(node(name) for name in "abcde"))
    submit(world, job(1))
    assert sorted(event.event for event in world.bids) == ["asked"] * 3 + ["awarded"] + ["bid"] * 3


def test_one_auction_serves_many_tasks_with_one_ask_a_node():
    world = cluster(node("a", 4), node("b", 4))
    array = submit(world, job(FOREVER, count=6))
    assert sorted(event.node for event in world.bids if event.event == "asked") == ["a", "b"]
    assert sorted(task.attempts[0].node for task in array.tasks.values()) == list("aaabbb")


def test_equal_nodes_all_get_work_in_time():
    world = cluster(*(node(name) for name in "abc"))
    assert {nodes_of(submit(world, job(0.02)))[0] for _ in range(30)} == set("abc")


def test_a_surcharge_sends_tasks_to_a_cheaper_bidder():
    world = cluster(node("small", 2), node("big", 8))
    assert nodes_of(submit(world, job(0.02))) == ["small"]
    world.machines[0].agent.machine._check_job = lambda job, spec: CheckResult(surcharge=100.0)
    array = submit(world, job(FOREVER, count=3))
    assert [task.attempts[0].node for task in array.tasks.values()] == ["big"] * 3


def test_a_silent_runner_up_does_not_delay_the_award():
    world = cluster(node("small", 2), node("big", 8))
    world.cut_off.add(world.machines[1])
    assert nodes_of(submit(world, job(1))) == ["small"]


def test_a_silent_favourite_is_passed_over_until_it_speaks():
    world = cluster(node("small", 2), node("big", 8))
    world.cut_off.add(world.machines[0])
    assert nodes_of(submit(world, job(0.02), wait=3)) == ["big"]
    assert [event.node for event in world.bids if event.event == "no_reply"] == ["small"]
    assert nodes_of(submit(world, job(0.02))) == ["big"]
    world.heal()
    world.run(1.1)
    assert nodes_of(submit(world, job(0.02))) == ["small"]


def test_a_declined_job_is_asked_again_with_backoff_and_blocks_no_other():
    world = cluster(node("a"))
    picky = world.machines[0].agent.machine
    picky._check_job = lambda job, spec: CheckResult("not you" if spec.name == "odd" else None)
    odd = submit(world, job(0.02, name="odd"))
    assert submit(world, job(0.02)).state == "succeeded"
    world.run(60)
    assert 5 <= sum(event.event == "declined" for event in world.bids) <= 12
    assert "declined: not you" in why(world, odd).summary
    picky._check_job = lambda job, spec: CheckResult()
    finish(world, odd)


def test_jobs_start_by_priority_then_age_across_shapes():
    world = cluster(node("a", 1))
    submit(world, job(5))
    specs = [job(1), job(1, resources=Resources(900)), job(1), job(1, priority=1)]
    jobs = [submit(world, spec) for spec in specs]
    assert why(world, jobs[2]).ahead == 3
    assert why(world, jobs[2]).summary.endswith("behind 3 jobs: 1 node is busy, with too little CPU free")
    finish(world, *jobs)
    assert sorted(range(4), key=lambda i: jobs[i].ended_at) == [3, 0, 1, 2]


def test_a_job_that_never_fits_says_so_and_runs_when_a_node_joins():
    world = cluster(node("a", 2))
    [receipt] = call(world, api.Submit([api.NewJob("big", job(1, resources=Resources(4000)))]))
    assert "CPU" in receipt.never_fits
    world.add_machine(node("b", 4))
    finish(world, world.journal.committed.jobs["big"])


def test_a_selector_on_the_name_picks_among_nodes_of_one_kind():
    world = cluster(*(node(name) for name in "abc"))
    assert [nodes_of(submit(world, job(0.02, select=f"name={name}"))) for name in "cab"] == [
        ["c"],
        ["a"],
        ["b"],
    ]


def test_retries_go_round_the_nodes_and_then_start_afresh():
    world = cluster(node("a"), node("b"))
    failing = submit(world, job(0.02, 3, retries=5))
    finish(world, failing)
    tried = nodes_of(failing)
    assert [sorted(tried[at : at + 2]) for at in (0, 2, 4)] == [["a", "b"]] * 3
    assert why(world, failing).summary.startswith("exit code 3 on")


def test_a_task_is_lost_three_times_at_most():
    world = cluster(node("a"))
    unlucky = submit(world, job(FOREVER))
    while not unlucky.ended_at:
        world.machines[0].crash_keeper()
        world.run(1)
    assert [attempt.state for attempt in unlucky.tasks[0].attempts] == ["lost"] * 4
    assert unlucky.state == "failed"


def test_a_returning_attempt_is_adopted_if_it_was_not_replaced():
    world = cluster(node("a"))
    long = submit(world, job(30))
    world.cut_off.add(world.machines[0])
    world.run(10)
    assert long.state == "queued"
    world.heal()
    finish(world, long)
    assert [attempt.state for attempt in long.tasks[0].attempts] == ["succeeded"]


def test_loss_pauses_when_many_nodes_fall_silent_together():
    world = cluster(*(node(name, 1) for name in "abcd"), restart_grace_s=100.0)
    array = submit(world, job(FOREVER, count=4))
    world.cut_off.update(world.machines[:3])
    world.run(90)
    assert array.counts["running"] == 4
    world.run(20)
    assert array.counts["running"] == 1


def test_a_node_ignores_a_deposed_leader():
    world = cluster(node("a"))
    running = submit(world, job(FOREVER))
    old = world.leader.machine.cluster.leader
    world.start_requester()
    world.run(1)
    machine = world.machines[0]
    machine.receive(messages.Down(old, machine.node_id, machine.incarnation, 0, [messages.Stop([1])]))
    world.run(5)
    assert running.state == "running"


@pytest.mark.parametrize("kind", [*messages.UpItem.__args__, *messages.DownItem.__args__])
def test_dropping_each_kind_of_message_for_a_while_reruns_nothing(kind):
    world = World()
    world.drops = lambda item: isinstance(item, kind)
    world.start_requester()
    world.add_machine(node("a", 2, gpus=1))
    array = submit(world, job("0.002,0.002,0.002,0.5", count=12))
    cancelled = submit(world, job(FOREVER, resources=Resources(0, gpu_milli=500)), wait=1)
    call(world, api.Cancel(cancelled.id))
    world.run(3)
    world.drops = lambda item: False
    assert world.run(60, lambda: promises.is_at_rest(world))
    assert (array.state, cancelled.state) == ("succeeded", "cancelled")
    assert all(len(task.attempts) == 1 for task in array.tasks.values())


@pytest.mark.parametrize("slots", [1, 2])
def test_short_tasks_get_follow_on_work_and_long_ones_do_not(slots):
    world = cluster(node("a", slots))
    short, long = submit(world, job(0.002, count=200), 5), submit(world, job(0.5, count=8), 5)
    assert sum(task.attempts[0].follow_on for task in short.tasks.values()) > 150
    assert not any(task.attempts[0].follow_on for task in long.tasks.values())


def test_no_task_waits_behind_a_long_one_while_another_node_is_idle():
    world = cluster(node("a", 1), node("b", 1))
    mixed = submit(world, job(",".join(["0.002"] * 50 + ["60"] + ["0.002"] * 49), count=100), wait=0.6)
    assert (mixed.counts["succeeded"], mixed.counts["running"]) == (99, 1)
    assert sum(event.tasks for event in world.bids if event.event == "awarded") > 100, "none was handed back"


def test_follow_on_work_does_not_keep_a_node_from_a_more_urgent_job():
    world = cluster(node("a", 1))
    submit(world, job(0.002, count=100_000), wait=0.2)
    assert submit(world, job(0.02, priority=1, resources=Resources(900)), wait=0.2).state == "succeeded"


def test_a_million_tasks_stay_ranges():
    world = cluster(node("a"))
    huge = submit(world, job(FOREVER, count=MAX_TASKS))
    assert call(world, api.Cancel(huge.id, ((10, 20),))).changed == 10
    assert call(world, api.Cancel(huge.id)).changed == MAX_TASKS - 10
    finish(world, huge)
    assert len(world.journal.committed.snapshot()) < 2000


def test_a_job_retried_while_others_wait_runs_once():
    world = cluster(node("a", 1))
    jobs = [submit(world, job(2)) for _ in range(4)]
    call(world, api.Cancel(jobs[2].id))
    assert call(world, api.Retry(jobs[2].id, "t")).changed == 1
    finish(world, *jobs)
    assert [job.state for job in jobs] == ["succeeded"] * 4


def test_a_repeated_submission_or_retry_does_nothing_more():
    world = cluster(node("a"))
    failed = submit(world, job(0.02, 1))
    call(world, api.Submit([api.NewJob(failed.id, failed.spec)]))
    assert call(world, api.Submit([api.NewJob(failed.id, job(5))])).code == "conflict"
    for _ in range(2):
        call(world, api.Retry(failed.id, "same"))
        world.run(1)
    assert len(failed.tasks[0].attempts) == 2


def test_a_batch_with_one_bad_job_is_refused_whole():
    world = cluster(max_queued_jobs=2)
    jobs = [api.NewJob("good", job(1)), api.NewJob("bad", job(1, select="=="))]
    assert isinstance(call(world, api.Submit(jobs)), BidwireError)
    assert call(world, api.Submit([api.NewJob(name, job(1)) for name in "xyz"])).code == "queue_full"
    assert not world.journal.committed.jobs


def test_finished_jobs_are_forgotten_by_count_and_by_age():
    world = cluster(node("a"), keep_jobs=2, keep_jobs_s=100.0)
    running = submit(world, job(FOREVER))
    done = [submit(world, job(0.02, name="same")) for _ in range(4)]
    world.run(2)
    assert list(world.journal.committed.jobs) == [running.id, done[2].id, done[3].id]
    world.run(100)
    assert list(world.journal.committed.jobs) == [running.id]
    assert call(world, api.Cancel("same")).code == "not_found"


def test_only_the_owner_and_the_winner_see_env_values():
    world = cluster(node("a"))
    seen = []
    world.machines[0].agent.machine._check_job = lambda job, spec: seen.append(spec.env) or CheckResult()
    secret = submit(world, job(1, env={"TOKEN": "hunter2"}))
    assert seen == [{"TOKEN": ""}]
    for trusted in (True, False):
        assert (
            b"hunter2"
            in msgspec.json.encode(
                views.job_status(world.leader.machine.cluster, secret, trusted, None, [], 0)
            )
        ) == trusted


@pytest.mark.parametrize("settled", [10**10, 2**53, 2**56])
def test_a_node_that_was_told_of_awards_never_made_still_gets_work(settled):
    world = cluster(node("a"))
    machine = world.machines[0]
    machine.receive(
        messages.Down(messages.Leader("other", 1), machine.node_id, machine.incarnation, settled, [])
    )
    later = submit(world, job(1))
    finish(world, later)
    assert later.state == "succeeded" and nodes_of(later) == ["a"]


def test_many_shapes_on_many_nodes_that_open_together_start_in_order():
    world = cluster(*(node(f"n{number}", 1) for number in range(80)))
    submit(world, job(5, count=80))
    needs = [Resources(1000, number) for number in range(400)]
    call(
        world, api.Submit([api.NewJob(f"s{n}", job(FOREVER, resources=need)) for n, need in enumerate(needs)])
    )
    world.run(6)
    running = [known.id for known in world.journal.committed.jobs.values() if known.state == "running"]
    assert running == [f"s{number}" for number in range(80)]


def test_a_node_that_was_busy_is_asked_again_as_soon_as_a_task_ends_there(monkeypatch):
    world = cluster(node("a"))
    submit(world, job(0.1))
    with monkeypatch.context() as patch:
        patch.setattr(offers, "answer", lambda ask, *_: messages.Decline(ask.auction, "busy", busy=True))
        second = submit(world, job(0.02), wait=0.01)
    assert world.bids[-1].event == "declined"
    world.run(0.1)
    assert second.state == "succeeded"


def test_nodes_that_return_one_by_one_after_an_outage_lose_nothing():
    world = cluster(*(node(name, 1) for name in "abcdef"), restart_grace_s=900.0)
    array = submit(world, job(FOREVER, count=6, on_lost="fail"))
    world.cut_off.update(world.machines)
    world.run(20)
    for machine in world.machines:
        world.cut_off.discard(machine)
        world.run(0.5)
    world.run(10)
    assert array.counts["running"] == 6


def test_room_that_an_auction_held_for_nothing_goes_to_the_next_job():
    world = cluster(node("a", 4))
    jobs = [
        api.NewJob("first", job(FOREVER, count=4)),
        api.NewJob("next", job(0.02, resources=Resources(900))),
    ]
    world.call(api.Submit(jobs))
    world.after(0.0001, world.call, api.Cancel("first", ((1, 4),)))
    world.run(0.2)
    assert world.journal.committed.jobs["next"].state == "succeeded"


def test_hundreds_of_declined_jobs_do_not_starve_the_one_behind_them(monkeypatch):
    monkeypatch.setattr(promises, "check_books", lambda requester, thoroughly: None)
    world = cluster(node("a", 16))
    world.machines[0].agent.machine._check_job = lambda job, spec: CheckResult(spec.name or None)
    call(world, api.Submit([api.NewJob(f"d{number}", job(1, name="no")) for number in range(400)]))
    assert submit(world, job(0.02), wait=15).state == "succeeded"


def test_retries_start_afresh_on_the_only_node_that_will_take_the_job():
    world = cluster(node("a"), node("b"))
    world.machines[1].agent.machine._check_job = lambda job, spec: CheckResult("no such folder")
    failing = submit(world, job(0.02, 3, retries=5))
    finish(world, failing)
    assert nodes_of(failing) == ["a"] * 6


def test_cancelled_reruns_do_not_hold_up_the_others():
    world = cluster(node("a", 8))
    failed = submit(world, job(0.02, 1, 0, count=200), wait=2)
    call(world, api.Drain("a"))
    call(world, api.Retry(failed.id, "again"))
    call(world, api.Cancel(failed.id, ((0, 199),)))
    call(world, api.Resume("a"))
    world.run(0.1)
    assert failed.task_state(199) == "succeeded"


def test_finished_jobs_are_forgotten_by_their_number_of_tasks():
    world = cluster(node("a", 8), keep_tasks=12)
    done = [submit(world, job(0.02, count=5)) for _ in range(3)]
    world.run(2)
    assert list(world.journal.committed.jobs) == [done[1].id, done[2].id]

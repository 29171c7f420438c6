"""Races that seeds have found, each told as one short story."""

import pytest

from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.protocol import api, messages
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, nodes_of, restart_requester, submit
from tests.faults.later_starts import DAY_S
from tests.faults.scenario import job, node

EACH_MINUTE = "CRON_TZ=UTC * * * * *"


def made(world):
    return [each.spec.name for each in world.journal.committed.jobs.values() if not each.spec.cron]


def test_a_timeout_that_changes_while_an_attempt_is_lost_reaches_it_once_it_is_adopted():
    world = cluster(node("a"))
    run = submit(world, job(30, timeout_s=20.0))
    world.cut_off.add(world.machines[0])
    assert world.run(10, lambda: run.state == "queued")
    call(world, api.Update(run.id, JobUpdate(timeout_s=60.0)))
    world.heal()
    finish(world, run)
    assert (run.state, nodes_of(run)) == ("succeeded", ["a"])


def test_a_submission_may_be_repeated_after_an_update():
    world = cluster(node("a"))
    run = submit(world, job(FOREVER))
    call(world, api.Update(run.id, JobUpdate(priority=3)))
    [receipt] = call(world, api.Submit([api.NewJob(run.id, job(FOREVER))]))
    assert (receipt.id, run.spec.priority) == (run.id, 3)


def test_a_node_that_is_labelled_during_an_auction_wins_nothing_that_it_no_longer_matches():
    world, late = cluster(node("a")), []
    world.drops = lambda item: isinstance(item, messages.Bid) and not late.append(item)
    run = submit(world, job(1, select="!closed"))
    call(world, api.Label("a", {"closed": "yes"}))
    world.drops = lambda item: False
    world.machines[0].agent.machine._send(late[0])
    world.run(5)
    assert "bid" in [event.event for event in world.bids] and not run.tasks


def test_a_firing_that_waits_for_the_last_job_is_not_put_off_by_a_clock_that_was_ahead():
    world = cluster(node("a"))
    submit(world, job(70, cron=EACH_MINUTE))
    world.run(125)
    world.wall_offset += 3600
    world.run(2)
    world.wall_offset -= 3600
    world.run(8)
    assert len(made(world)) == 2


def test_a_schedule_that_is_taken_up_again_repeats_no_firing_after_the_clock_was_set_back():
    world = cluster(node("a"))
    schedule = submit(world, job(1, cron=EACH_MINUTE))
    world.run(65)
    world.wall_offset -= 30
    call(world, api.Cancel(schedule.id))
    call(world, api.Retry(schedule.id, "again"))
    world.run(95)
    assert len(set(made(world))) == len(made(world)) == 2


@pytest.mark.parametrize("restart", [False, True])
def test_a_schedule_goes_on_once_a_wrong_date_is_corrected(restart):
    world = cluster(node("a"))
    submit(world, job(1, cron=EACH_MINUTE))
    world.wall_offset += 365 * DAY_S
    world.run(3)
    world.wall_offset -= 365 * DAY_S
    if restart:
        restart_requester(world)
    world.run(125)
    assert len(made(world)) == 3

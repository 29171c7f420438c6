"""`after_any`, `at` and `cron`, in the simulated cluster."""

from datetime import datetime

import pytest

from bidwire_shared.model.cron import next_firing
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, restart_requester, submit, why
from tests.faults.scenario import job, node

EACH_MINUTE = "CRON_TZ=UTC * * * * *"


def made(world):
    return [each for each in world.journal.committed.jobs.values() if not each.spec.cron]


@pytest.mark.parametrize("ending", ["succeeded", "failed", "cancelled"])
def test_after_any_starts_once_the_other_has_ended_however(ending):
    world = cluster(node("a"))
    first = submit(world, job(5, int(ending == "failed")))
    clean_up = submit(world, job(0.1, after_any=(first.id,)))
    assert f"waiting for job {first.id} to end" in why(world, clean_up).summary
    if ending == "cancelled":
        call(world, api.Cancel(first.id))
    finish(world, clean_up)
    assert (first.state, clean_up.state) == (ending, "succeeded")
    assert clean_up.tasks[0].attempts[0].started_at >= first.ended_at
    call(world, api.Retry(first.id, "again"))
    finish(world, first, submit(world, job(0.1, after_any=(first.id,))))


def test_a_job_starts_at_its_time_across_a_restart_and_its_queue_timeout_counts_from_then():
    world = cluster(node("a"))
    at = world.now.wall + 100
    later = submit(world, job(0.1, start_at=at, queue_timeout_s=5))
    assert "it starts in 1m40s" in why(world, later).summary
    world.run(50)
    restart_requester(world)
    finish(world, later)
    assert later.state == "succeeded" and at <= later.tasks[0].attempts[0].started_at < at + 2


def test_each_firing_makes_one_job_across_restarts():
    world = cluster(node("a"))
    schedule = submit(world, job(0.1, cron=EACH_MINUTE, name="nightly"))
    for _ in range(45):
        world.run(4)
        restart_requester(world)
    assert [each.spec.name for each in made(world)] == [f"nightly-20270115-080{n}" for n in (1, 2, 3)]
    assert {each.state for each in made(world)} == {"succeeded"} and not schedule.tasks
    call(world, api.Cancel("nightly"))
    world.run(120)
    assert (schedule.state, len(made(world))) == ("cancelled", 3)
    call(world, api.Retry("nightly", "again"))
    world.run(5)
    assert len(made(world)) == 3
    world.run(60)
    assert len(made(world)) == 4


def test_firings_missed_in_an_outage_make_one_job():
    world = cluster(node("a"))
    submit(world, job(0.1, cron=EACH_MINUTE))
    world.leader.alive = False
    world.run(610)
    world.start_requester()
    world.run(30)
    assert len(made(world)) == 1


def test_a_firing_waits_for_the_last_job_and_a_clock_set_back_repeats_none():
    world = cluster(node("a"))
    schedule = submit(world, job(FOREVER, cron=EACH_MINUTE))
    world.run(250)
    (first,) = made(world)
    assert f"once job {first.id}" in why(world, schedule).summary
    call(world, api.Cancel(first.id))
    world.run(15)
    _, second = made(world)
    call(world, api.Cancel(second.id))
    world.wall_offset -= 200
    world.run(200)
    assert len(made(world)) == 2


def test_a_wrong_date_that_is_corrected_to_before_the_last_firing_repeats_none():
    world = cluster(node("a"))
    schedule, days_s = submit(world, job(0.1, cron=EACH_MINUTE)), 3 * 86400
    world.run(70)
    call(world, api.Cancel(schedule.id))
    world.wall_offset += days_s
    call(world, api.Retry(schedule.id, "again"))
    world.run(2)
    world.wall_offset -= days_s + 60
    world.run(120)
    assert [each.spec.name[-4:] for each in made(world)] == ["0801", "0802"]


def test_a_schedule_takes_another_line_and_nothing_may_wait_for_its_success():
    world = cluster(node("a"))
    schedule = submit(world, job(0.1, cron="CRON_TZ=UTC @yearly"))
    assert "is a schedule" in call(world, api.Submit([api.NewJob("x", job(1, after=(schedule.id,)))])).message
    call(world, api.Update(schedule.id, JobUpdate(cron=EACH_MINUTE)))
    world.run(70)
    assert len(made(world)) == 1


@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T12:00+01:00", ["2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"]),
        ("30 2 * * *", "2027-10-30T12:00+02:00", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", ["2027-11-01T02:30+01:00"]),
        ("30 * * * *", "2027-10-31T02:00+02:00", ["2027-10-31T02:30+02:00", "2027-10-31T02:30+01:00"]),
    ],
)
def test_a_time_of_day_fires_once_when_the_clocks_change(line, start, expected):
    at = datetime.fromisoformat(start).timestamp()
    for moment in expected:
        at = next_firing(f"CRON_TZ=Europe/Oslo {line}", at)
        assert at == datetime.fromisoformat(moment).timestamp()

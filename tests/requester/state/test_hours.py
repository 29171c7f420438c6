"""Each owner's hours: their sums, their size, and what a new leader makes of them."""

from datetime import UTC, datetime

import pytest

from bidwire_requester.api.users import owner_usage
from bidwire_requester.state.entities import Attempt, Job
from bidwire_requester.state.hours import Account, Span, span_of
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol.api import GetOwnerUsage
from tests.faults.calm import FOREVER
from tests.faults.driving import cluster, finish, restart_requester, submit
from tests.faults.scenario import job, node

HOUR, DAY = 3600, 86400
START = datetime(2030, 1, 1, tzinfo=UTC).timestamp()


def between(account, since, until):
    return sum(part.gpu_milli_s for span in account.spans.values() if (part := span.within(since, until)))


def test_years_of_use_stay_small_and_keep_their_sums():
    account, end = Account(), START + 1000 * DAY
    for at in range(int(START), int(end), 4 * HOUR):
        account.add(Span(at + 60, at + 70, 0, 0, 10), at + 70)
    assert len(account.spans) < 700
    assert account.gpu_milli_s == between(account, 0, end) == 60_000
    assert between(account, START + 31 * DAY, START + 59 * DAY) == 28 * 60
    assert between(account, end - 300 * DAY, end - 299 * DAY) == 60
    assert between(account, end - 48 * HOUR, end - 47 * HOUR) == 10


def test_a_long_attempt_is_spread_over_its_whole_time():
    account, end = Account(), START + 500 * DAY + 1800
    account.add(Span(START, end, 0, 0, end - START), end)
    for since, seconds in (START + DAY, 40 * DAY), (end - 9 * DAY, 10), (end - 60, 60):
        assert between(account, since, since + seconds) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("started_at", "ended_at", "expected"),
    [
        (10, 70, (START, START + 60)),
        (9e9, 9e9 + 60, (START + 40, START + 100)),
        (1, 9e9, (START, START + 100)),
    ],
)
def test_a_wrong_clock_charges_only_within_the_jobs_life(started_at, ended_at, expected):
    attempt = Attempt("j", 0, 1, "a", 1, started_at=started_at, ended_at=ended_at)
    span = span_of(Job("j", "ada", JobSpec(), 1, START, {}), attempt, START + 100)
    assert (span.start, span.end) == expected


def test_an_attempt_that_was_lost_and_adopted_is_charged_once():
    world = cluster(node("a"))
    long = submit(world, job(30))
    world.cut_off.add(world.machines[0])
    assert world.run(20, lambda: long.state == "queued")
    world.cut_off.clear()
    finish(world, long)
    assert [attempt.state for attempt in long.tasks[0].attempts] == ["succeeded"]
    [row] = owner_usage(world.journal.replay(), GetOwnerUsage(), long.ended_at)
    assert row.cpu_hours * HOUR == pytest.approx(30, abs=0.1)


def test_a_new_leader_knows_the_recent_use():
    def recent():
        shares = world.leader.machine.cluster.queue.shares
        return shares.recent(shares.owner(ended.owner))

    world = cluster(node("a", 4, gpus=2))
    submit(world, job(FOREVER))
    finish(world, ended := submit(world, job(60, resources=Resources(1000, 2**20, gpu_milli=2000))))
    before = recent()
    restart_requester(world)
    assert min(before) > 0
    assert recent() == pytest.approx(before, rel=0.02)

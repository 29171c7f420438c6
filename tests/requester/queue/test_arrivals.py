"""Short jobs that stream in one by one enter the queue in groups, and no other job is held or overtakes."""

import pytest

from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, restart_requester, submit, why
from tests.faults.scenario import job, node


def stream(world, seconds=0.002, gap_s=0.001, jobs=9):
    return [submit(world, job(seconds), wait=gap_s) for _ in range(jobs)]


def held(world):
    view = world.leader.machine.cluster
    return [world.journal.committed.jobs[queued.job.id] for queued in view.queue.arriving]


def test_a_stream_of_short_jobs_shares_journal_writes_and_keeps_its_order(monkeypatch):
    def writes():
        world = cluster(node("a", 8))
        jobs = stream(world, jobs=100)
        finish(world, *jobs)
        starts = [job.tasks[0].attempts[0].started_at for job in jobs]
        assert starts == sorted(starts)
        return len(world.journal.payloads)

    grouped = writes()
    monkeypatch.setattr("bidwire_requester.queue.waiting._STREAM_GAP_S", 0)
    assert grouped < 0.9 * writes()


@pytest.mark.parametrize(("seconds", "gap_s"), [(0.002, 0.01), (0.05, 0.001)])
def test_jobs_that_come_slowly_or_run_long_are_never_held(seconds, gap_s):
    world = cluster(node("a", 64))
    submit(world, job(FOREVER))
    for _ in range(60):
        submit(world, job(seconds), wait=gap_s)
        assert not held(world)


def test_no_job_is_held_while_another_waits():
    world = cluster(node("a", 8))
    submit(world, job(1, resources=Resources(9000)))
    stream(world)
    assert not held(world)


def test_a_later_job_does_not_take_the_room_of_a_held_one():
    world = cluster(node("a", 8))
    jobs = stream(world)
    assert held(world)
    submit(world, job(FOREVER, resources=Resources(8000)), wait=1)
    assert {job.state for job in jobs} == {"succeeded"}


def test_a_held_job_is_explained_can_be_cancelled_and_survives_a_restart():
    world = cluster(node("a", 8))
    stream(world)
    cancelled, *others = held(world)
    assert why(world, cancelled).summary.startswith("just submitted")
    assert call(world, api.Cancel(cancelled.id)).changed == 1
    restart_requester(world)
    finish(world, *others)
    assert (cancelled.state, {job.state for job in others}) == ("cancelled", {"succeeded"})

"""A task that exits with its job's `requeue_on` is queued again, and has not failed."""

from bidwire_requester.attempts import reports
from tests.faults.driving import cluster, finish, submit
from tests.faults.scenario import job, node


def test_a_task_that_asks_runs_again_at_no_cost_in_retries():
    world = cluster(node("a"))
    asking = submit(world, job(0.3, 75, 75, 1, requeue_on=75))
    finish(world, asking)
    assert [attempt.state for attempt in asking.tasks[0].attempts] == ["cancelled", "cancelled", "failed"]
    assert asking.state == "failed"


def test_a_task_that_only_ever_asks_fails_in_the_end(monkeypatch):
    monkeypatch.setattr(reports, "MAX_RETRIES", 3)
    world = cluster(node("a"))
    asking = submit(world, job(0.3, *[75] * 10, requeue_on=75))
    finish(world, asking)
    assert (asking.state, len(asking.tasks[0].attempts)) == ("failed", 4)

"""`update`, in the simulated cluster."""

from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api, messages
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, homes, nodes_of, submit
from tests.faults.scenario import job, node


def update(world, its_job, **changes):
    return call(world, api.Update(its_job.id, JobUpdate(**changes)))


def test_a_higher_priority_moves_a_job_ahead():
    world = cluster(node("a", 1))
    _, second, third = (submit(world, job(2)) for _ in range(3))
    update(world, third, priority=5)
    finish(world, second, third)
    assert third.ended_at < second.ended_at


def test_a_job_that_fits_nowhere_runs_with_other_resources_or_another_selector():
    world = cluster(node("a", 2))
    large = submit(world, job(1, resources=Resources(8000), select="zone=moon"))
    assert "labels" in update(world, large, resources=Resources(2000)).never_fits
    assert update(world, large, select="").never_fits is None
    finish(world, large)
    assert large.state == "succeeded"


def test_bids_for_the_old_job_win_nothing():
    world = cluster(node("a", 2), node("b", 8))
    late = []
    world.drops = lambda item: isinstance(item, messages.Bid) and not late.append(item)
    moved = submit(world, job(1, select="name=a"))
    update(world, moved, select="name=b")
    world.drops = lambda item: False
    world.machines[0].agent.machine._send(late[0])
    finish(world, moved)
    assert "a" in [event.node for event in world.bids if event.event == "bid"]
    assert nodes_of(moved) == ["b"]


def test_running_tasks_still_count_against_a_new_max_running():
    world = cluster(node("a", 8))
    sweep = submit(world, job(FOREVER, count=8, max_running=2))
    update(world, sweep, max_running=5)
    world.run(1)
    assert len(homes(sweep)) == 5


def test_a_change_that_cannot_apply_is_refused_and_changes_nothing():
    world = cluster(node("a"))
    running, done = submit(world, job(FOREVER, timeout_s=100)), submit(world, job(0.01))
    world.run(30)
    before = running.spec
    for changes, why in [
        ({"resources": Resources(2000)}, "running with the old resources"),
        ({"select": "zone=eu"}, "no task that waits"),
        ({"timeout_s": 10, "priority": 3}, "has run for 30s"),
        ({"start_at": world.now.wall + 5}, "started already"),
        ({"cron": "CRON_TZ=UTC @daily"}, "cannot become a schedule"),
        ({"queue_timeout_s": 0}, "queue_timeout of 0"),
    ]:
        assert why in update(world, running, **changes).message
    assert running.spec == before
    assert "bidwire rerun" in update(world, done, priority=1).message


def test_a_new_timeout_is_repeated_to_the_node():
    world = cluster(node("a"))
    running, sent = submit(world, job(FOREVER, timeout_s=100)), []
    world.drops = lambda item: isinstance(item, messages.NewTimeout) and not sent.append(item)
    update(world, running, timeout_s=500)
    world.run(3)
    assert len(sent) > 1 and {(tuple(item.seqs), item.timeout_s) for item in sent} == {((1,), 500)}


def test_retry_takes_the_changes_too():
    world = cluster(node("a", 2), node("b", 8))
    failed = submit(world, job(0.1, 1, 0, select="name=a"))
    finish(world, failed)
    call(world, api.Retry(failed.id, "again", None, JobUpdate(select="", resources=Resources(4000))))
    finish(world, failed)
    assert (failed.state, nodes_of(failed)) == ("succeeded", ["a", "b"])

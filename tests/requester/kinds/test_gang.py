"""Tasks across nodes, in the simulated cluster: where they go, and what a member's end means."""

import pytest

from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, status, submit
from tests.faults.scenario import job, node


def three(**config):
    return cluster(*(node(name) for name in "abc"), **config)


def members(its_job, number=-1, index=0):
    return [member.node for member in its_job.tasks[index].attempts[number].members]


def states(its_job):
    return [(a.state, [member.state for member in a.members]) for a in its_job.tasks[0].attempts]


def machine(world, name):
    return next(each for each in world.machines if each.info.name == name)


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

"""What a waiting job says of many nodes, and when `run` gives up on it."""

import pytest
from msgspec.structs import replace

from bidwire.cli.giving_up import PATIENCE_S, Patience
from bidwire_node.check_result import CheckResult
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, status, submit, why
from tests.faults.scenario import job, node


def decline(machine, cause):
    machine.agent.machine._check_job = lambda job, spec: CheckResult("no such folder", cause=cause)


def test_the_one_node_that_declines_is_not_hidden_by_the_many_that_are_busy_or_away():
    world = cluster(*(node(f"n{number}", 1) for number in range(8)))
    decline(world.machines[0], "workdir")
    submit(world, job(FOREVER, count=7))
    call(world, api.Drain("n1"))
    waiting = submit(world, job(1))
    world.run(2)
    summary = why(world, waiting).summary
    assert "of the 8 nodes that suit it, 6 are busy" in summary
    assert "1 declines it (no such folder)" in summary
    assert "1 is draining" in summary


def test_a_job_that_never_fits_hears_only_of_the_nodes_that_it_selects():
    world = cluster(node("a", 1), node("b", 2), node("c", 8))
    hopeless = submit(world, job(1, select="name=b", resources=Resources(3000)))
    assert why(world, hopeless).summary.startswith(
        "no node that it selects could ever take it: a task needs 3 CPUs but the node has 2 (1 node). Ask"
    )


@pytest.mark.parametrize(
    ("causes", "fields", "gives_up"),
    [
        (["workdir", "input"], {}, True),
        (["workdir", "input"], {"queue_timeout_s": 3600}, False),
        (["workdir", "bid_hook"], {}, False),
        (["workdir", "busy"], {}, False),
    ],
)
def test_run_gives_up_after_a_while_only_if_no_decline_will_pass(causes, fields, gives_up):
    world = cluster(node("a"), node("b"), node("away"))
    call(world, api.Drain("away"))
    for machine, cause in zip(world.machines[:2], causes, strict=True):
        decline(machine, cause)
    waiting, patience, spent = submit(world, job(1, **fields)), Patience(temporary=False), []
    for second in range(int(PATIENCE_S) + 1):
        world.run(1)
        declined = world.leader.machine.explainer.declined(waiting)
        spent.append(patience.is_spent(replace(status(world, waiting), declined=declined), second))
    assert spent == [False] * int(PATIENCE_S) + [gives_up]

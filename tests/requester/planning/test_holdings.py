"""A node that has a task's environment or checkpoint bids lower, in the simulated cluster."""

import pytest
from msgspec.structs import replace

from bidwire_shared.model.requirements import Requirements
from bidwire_shared.model.resources import Resources
from bidwire_shared.pricing.holdings import checkpoint_key, environment_key
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, homes, nodes_of, submit
from tests.faults.scenario import job, node

PACKAGES = Requirements("/project/requirements.txt", "a" * 64)


def fifty(**hardware):
    world = cluster(*(node(f"n{number}", **hardware) for number in range(50)))
    finish(world, first := submit(world, job(0.02)))
    return world, first.owner


def hold(world, number, *keys):
    machine = world.machines[number]
    machine.info = replace(machine.info, holds=keys)
    machine.receive(machine.info)
    world.run(0.1)


def on(name, seconds=FOREVER, **need):
    return job(seconds, select=f"name={name}", resources=Resources(**need))


@pytest.mark.parametrize(("gpus", "gpu_milli"), [(0, 0), (4, 0), (2, 1000), (1, 500)])
def test_among_fifty_equal_nodes_the_one_with_the_environment_wins_while_it_has_room(gpus, gpu_milli):
    world, owner = fifty(cpus=2, gpus=gpus)
    spec = job(FOREVER, count=3, requirements=PACKAGES, resources=Resources(gpu_milli=gpu_milli))
    hold(world, 37, environment_key(owner, spec))
    placed = submit(world, replace(spec, count=1))
    assert nodes_of(placed) == ["n37"]
    said = {(event.event, event.node) for event in world.bids if event.reason == "has its environment"}
    assert said == {("asked", "n37"), ("bid", "n37"), ("awarded", "n37")}
    assert list(homes(submit(world, spec)).values()).count("n37") == 1


@pytest.mark.parametrize("gpus", [0, 8])
def test_it_also_beats_a_node_that_is_merely_fuller(gpus):
    world, owner = fifty(cpus=64, gpus=gpus)
    need = {"gpu_milli": 1000} if gpus else {}
    submit(world, on("n3", **need))
    spec = job(FOREVER, resources=Resources(**need))
    assert nodes_of(submit(world, spec)) == ["n3"]
    spec = replace(spec, requirements=PACKAGES)
    hold(world, 37, environment_key(owner, spec))
    assert nodes_of(submit(world, spec)) == ["n37"]


def test_a_small_cluster_gives_it_a_whole_node_for_which_no_task_has_asked():
    world = cluster(*(node(f"n{number}", cpus=64, gpus=8) for number in range(4)))
    for _ in range(40):
        finish(world, submit(world, job(0.02, resources=Resources(gpu_milli=1000))))
    owner = submit(world, on("n3", gpu_milli=1000)).owner
    spec = job(FOREVER, requirements=PACKAGES, resources=Resources(gpu_milli=1000))
    hold(world, 1, environment_key(owner, spec))
    assert nodes_of(submit(world, spec)) == ["n1"]


def test_fragmentation_still_decides_a_real_difference():
    world, owner = fifty(cpus=16, gpus=2)
    finish(world, submit(world, job(0.02, count=20, resources=Resources(gpu_milli=2000))))
    submit(world, on("n3", gpu_milli=500))
    world.run(60)
    spec = job(FOREVER, requirements=PACKAGES, resources=Resources(gpu_milli=500))
    hold(world, 37, environment_key(owner, spec))
    assert nodes_of(submit(world, spec)) == ["n3"]


def test_other_jobs_and_owners_and_a_chosen_placement_are_not_drawn_to_it():
    world, owner = fifty(cpus=8)
    spec = job(FOREVER, count=8, requirements=PACKAGES)
    hold(world, 37, environment_key(owner, spec))
    hold(world, 38, environment_key("someone else", spec))
    assert len(set(homes(submit(world, replace(spec, placement="spread"))).values())) == 8
    world.bids.clear()
    submit(world, replace(spec, requirements=replace(PACKAGES, sha256="b" * 64)))
    submit(world, job(FOREVER, count=50))
    assert not any(event.reason for event in world.bids)


def test_a_node_that_has_dropped_it_is_preferred_no_more():
    world, owner = fifty(cpus=8)
    submit(world, on("n3"))
    spec = job(FOREVER, requirements=PACKAGES)
    hold(world, 37, environment_key(owner, spec))
    hold(world, 37)
    assert nodes_of(submit(world, spec)) == ["n3"]


def test_each_task_goes_back_to_the_node_with_its_checkpoint():
    world, _ = fifty(cpus=8)
    run = submit(world, job(FOREVER, count=5, checkpoint="state"), wait=1)
    before = homes(run)
    for index, name in before.items():
        hold(world, int(name[1:]), checkpoint_key(run.id, index, 1))
    call(world, api.Cancel(run.id))
    finish(world, run)
    submit(world, on(next(f"n{n}" for n in range(50) if f"n{n}" not in before.values())))
    call(world, api.Retry(run.id, "once"))
    world.run(1)
    assert homes(world.journal.committed.jobs[run.id]) == before
    assert sum(event.event == "awarded" and event.reason == "has its checkpoint" for event in world.bids) == 5

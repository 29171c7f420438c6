"""Local volumes as room, in the simulated cluster."""

import pytest
from msgspec.structs import replace

from bidwire_requester.api.doctor import node_findings
from bidwire_requester.autoscale.packing import Packing
from bidwire_shared.model.resources import whole_room
from tests.faults.calm import FOREVER
from tests.faults.driving import cluster, finish, homes, restart_requester, status, submit, why
from tests.faults.scenario import job, node
from tests.faults.volumes import asking, with_volumes

GIB = 2**30


def host(name, *volumes, **fields):
    return with_volumes(node(name, 16, **fields), *((kind, size * GIB) for kind, size in volumes))


def needing(*wanted, seconds=FOREVER, **fields):
    return asking(job(seconds, **fields), *((size * GIB, kind) for size, kind in wanted))


def places(world, its_job):
    return [
        (part.node, *part.volumes)
        for task in status(world, its_job).tasks
        for a in task.attempts
        for part in a.parts
    ]


@pytest.mark.parametrize("gpus", [0, 2])
@pytest.mark.parametrize("kind", ["shared", "ssd"])
def test_the_closest_fit_wins(kind, gpus):
    world = cluster(*(host(f"n{size}", (kind, 900), (kind, size), gpus=gpus) for size in (400, 100, 20, 200)))
    assert places(world, submit(world, needing((50, kind)))) == [("n100", "/mnt/1")]


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ([(1, "hdd")], "a task needs an hdd volume of 1GiB but the node has none"),
        ([(1, "ssd"), (1, "ssd")], "needs ssd volumes of 1GiB + 1GiB but the node has 100GiB"),
        ([(1, "ssd"), (60, "shared")], "needs a shared volume of 60GiB but the node has 50GiB + 50GiB"),
    ],
)
def test_why_names_what_no_node_could_hold(wanted, said):
    world = cluster(host("a", ("ssd", 100), ("shared", 50), ("shared", 50)))
    [verdict] = why(world, submit(world, needing(*wanted))).nodes
    assert [name for name, rank in verdict.ranks.items() if rank < 0] == ["volumes"]
    assert said in verdict.reason


def test_an_older_node_gets_no_such_job():
    world = cluster(host("a", ("ssd", 100), version="0.1.0"))
    assert why(world, submit(world, needing((1, "ssd")))).nodes[0].ranks["min_version"] == -1


def test_a_disk_stays_taken_through_restarts_of_both_sides():
    world = cluster(host("a", ("ssd", 100), ("ssd", 200)))
    small, large = (submit(world, needing((1, "ssd"), seconds=s), wait=1) for s in (2, FOREVER))
    finish(world, small)
    restart_requester(world)
    world.machines[0].restart_agent(0.1)
    world.run(2)
    waiting = submit(world, needing((150, "ssd")), wait=1)
    assert "too little ssd volume free" in why(world, waiting).summary
    assert [volume.free_bytes for volume in world.machines[0].agent.machine.table.room.volumes] == [
        100 * GIB,
        0,
    ]
    assert (places(world, large), places(world, submit(world, needing((1, "ssd"))))) == (
        [("a", "/mnt/1")],
        [("a", "/mnt/0")],
    )


def test_a_volume_is_counted_by_its_folder_when_the_nodes_flags_change():
    world = cluster(host("a", ("ssd", 100)))
    submit(world, needing((1, "ssd")), wait=1)
    machine = world.machines[0]
    machine.info = replace(host("a", ("ssd", 100), ("ssd", 100)), volume_ids=("/new", "/mnt/0"))
    machine.restart_agent(0.1)
    world.run(2)
    assert places(world, submit(world, needing((1, "ssd"), count=2), wait=1)) == [("a", "/new")]


def test_a_withheld_volume_waits_and_comes_back():
    info = host("a", ("shared", 100))
    world = cluster(replace(info, withheld_volumes={0: "its disk is read-only"}))
    waiting = submit(world, needing((1, "shared"), seconds=1))
    assert "a volume is not on offer: its disk is read-only" in why(world, waiting).summary
    assert any("/mnt/0 is not on offer" in each.text for each in node_findings(world.leader.machine.cluster))
    world.machines[0].receive(info)
    finish(world, waiting)


def test_small_tasks_do_not_starve_one_that_needs_a_whole_shared_volume():
    world = cluster(host("a", ("shared", 100)), reserve_after_s=2.0)
    submit(world, needing((30, "shared"), seconds="1,1.7,2.3", count=10_000), wait=1)
    large = submit(world, needing((100, "shared"), seconds=1))
    assert world.run(20, lambda: large.ended_at)


def test_only_the_holder_of_the_wanted_disk_is_preempted():
    world = cluster(host("a", ("ssd", 100), ("ssd", 200)), min_runtime_s=0)
    spared, holder = (submit(world, needing((1, "ssd"), preemptible=True), wait=1) for _ in range(2))
    urgent = submit(world, needing((150, "ssd"), priority=1), wait=6)
    assert places(world, urgent) == [("a", "/mnt/1")]
    assert [[a.state for a in each.tasks[0].attempts] for each in (spared, holder)] == [
        ["running"],
        ["preempted"],
    ]


def test_a_task_moves_to_a_smaller_disk_to_free_a_large_one():
    world = cluster(host("a", ("ssd", 200)), min_runtime_s=0, reserve_after_s=1.0)
    moved = submit(world, needing((1, "ssd"), preemptible=True), wait=1)
    world.add_machine(host("b", ("ssd", 100)))
    large = submit(world, needing((150, "ssd")), wait=10)
    assert (homes(moved), homes(large)) == ({0: "b"}, {0: "a"})


def test_each_member_of_a_task_across_nodes_has_its_own():
    world = cluster(host("a", ("hdd", 9), ("ssd", 9)), host("b", ("hdd", 9)), host("c", ("ssd", 9)))
    gang = submit(world, needing((1, "ssd"), nodes=2, count=2), wait=1)
    assert places(world, gang) == [("a", "/mnt/1"), ("c", "/mnt/0")]


@pytest.mark.parametrize(("wanted", "nodes"), [([(1, "ssd")], 6), ([(40, "shared")], 4), ([(1, "hdd")], 0)])
def test_the_autoscaler_counts_the_nodes_that_the_volumes_need(wanted, nodes):
    hardware = host("a", ("ssd", 9), ("ssd", 9), ("shared", 100), ("shared", 50)).hardware
    packing = Packing(hardware, whole_room(hardware))
    for tasks in 5, 7:
        packing.add(needing(*wanted).resources, tasks, 100)
    assert packing.nodes == nodes

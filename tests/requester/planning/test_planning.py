"""Planning answers "what if" and changes nothing, and room is never held for longer than it is needed."""

import pytest

from bidwire_requester.planning.plan import plan_job
from bidwire_shared.model.job import Input
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, homes, restart_requester, submit, why
from tests.faults.scenario import job, node

AN_INPUT = (Input("", "data", b"x"),)


def all_that_could_change(view):
    queue = [(q.wanted, dict(q.placed), list(q.due), q.in_line) for q in view.queue.jobs.values()]
    nodes = [
        (each.room, dict(each.claims), view.node_index.offered.get(each)) for each in view.nodes.values()
    ]
    return view.state.snapshot(), queue, nodes, list(view.node_index.opened), list(view.output.records)


def test_a_plan_places_on_several_nodes_names_only_the_stops_it_needs_and_changes_nothing():
    world = cluster(node("a", 4), node("b", 4), node("c", 4))
    submit(world, job(FOREVER, count=12))
    large = submit(world, job(1, count=2, resources=Resources(3000)))
    view = world.leader.machine.cluster
    queued, before = view.queue.jobs[large.id], all_that_could_change(view)
    assert plan_job(view, queued, None, 100)[:3] == ([], [], True)

    running = [attempt for live in view.state.live.values() for attempt in live.values()]
    plan = plan_job(view, queued, None, 100, stoppable=running)
    (lot,) = plan.lots
    planned = sorted(placement.entry.node.name for placement in lot.placements)
    assert len(set(planned)) == 2 and not plan.no_room
    assert sorted(attempt.node for attempt in plan.stops) == sorted(planned * 3)
    assert all_that_could_change(view) == before


def test_an_auction_over_several_nodes_is_one_record():
    world = cluster(node("a"), node("b"))
    view, written = world.leader.machine.cluster, []
    follow = view.on_record
    view.on_record = lambda record, ended: (written.append(record), follow(record, ended))
    submit(world, job(5, count=4))
    (placed,) = [record for record in written if hasattr(record, "awards")]
    assert sorted((award.node, len(award.grants)) for award in placed.awards) == [("a", 2), ("b", 2)]


def reserved_world(timeout_s=None):
    """A job of four CPUs waits for a task that holds two of the node's five."""
    world = cluster(node("a", 5), reserve_after_s=2.0)
    small = submit(world, job(FOREVER, resources=Resources(2000), timeout_s=timeout_s, kill_grace_s=0.0))
    large = submit(world, job(1, resources=Resources(4000)), wait=4)
    assert why(world, large).summary.endswith(f"In its way on a: 1 task of job {small.id}")
    return world, large


@pytest.mark.parametrize("fields", [{"type": "ops"}, {"type": "daemon"}, {}])
def test_a_task_that_needs_nothing_runs_on_a_reserved_node(fields):
    world, _ = reserved_world()
    free = submit(world, job(0.3, resources=Resources(0), **fields), wait=3)
    runs = [attempt for attempt in free.tasks[0].attempts if attempt.state == "succeeded"]
    assert len(runs) > 1 if fields.get("type") == "daemon" else free.state == "succeeded"


def test_only_as_many_tasks_as_fit_beside_a_reservation_start():
    world, _ = reserved_world()
    tasks = submit(world, job(FOREVER, count=3), wait=3)
    later = submit(world, job(FOREVER, timeout_s=1e5), wait=3)
    assert (len(homes(tasks)), homes(later)) == (1, {})
    assert "reserved for job" in why(world, later).summary


@pytest.mark.parametrize(
    ("fields", "backfills"), [({}, True), ({"outputs": ("out",)}, True), ({"inputs": AN_INPUT}, False)]
)
def test_backfill_counts_the_time_that_a_task_may_take_to_prepare(fields, backfills):
    world, _ = reserved_world(timeout_s=65.0)
    short = submit(world, job(5, resources=Resources(2000), timeout_s=10.0, **fields), wait=2)
    assert bool(short.tasks) == backfills


def test_a_nodes_room_is_free_while_a_task_publishes():
    world = cluster(node("a", 1))
    world.machines[0].publishing_s = 300.0
    first = submit(world, job(1, outputs=("out",)))
    second = submit(world, job(1), wait=3)
    assert (first.state, second.state) == ("running", "succeeded")
    restart_requester(world)
    assert submit(world, job(1), wait=2).state == "succeeded"


def test_a_queue_timeout_starts_anew_when_a_preparing_task_is_handed_back():
    world = cluster(node("a"))
    world.machines[0].preparing_s = 300.0
    waiting = submit(world, job(1, outputs=("out",), queue_timeout_s=10.0), wait=60)
    call(world, api.Drain("a", evict=True))
    world.run(9)
    assert waiting.state == "queued"
    world.run(3)
    assert waiting.state == "failed"


@pytest.mark.parametrize("drained", [False, True])
def test_a_node_that_was_long_away_is_still_drained_or_gets_its_daemons_again(drained):
    world = cluster(node("a"), node("b"), keep_jobs_s=10.0)
    daemon = submit(world, job(FOREVER, type="daemon"), wait=1)
    if drained:
        call(world, api.Drain("b"))
    world.machines[1].switch_off()
    world.run(60)
    assert ("b" in world.journal.committed.nodes) == drained
    world.add_machine(node("b"))
    world.run(5)
    assert world.journal.committed.nodes["b"].draining == drained
    assert sorted(homes(daemon).values()) == (["a"] if drained else ["a", "b"])

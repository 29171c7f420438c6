"""A history, made by the requester and by agents' state machines under a fake clock, and then replayed."""

import itertools

import msgspec
import pytest

from bidwire.simulator.buying.candidates import Candidate
from bidwire.simulator.buying.search import search
from bidwire.simulator.buying.trial import Goal
from bidwire.simulator.history import from_history
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import TraceNode
from bidwire_requester.api.caller import Caller
from bidwire_requester.api.history import cluster_history
from bidwire_requester.config.settings import User
from bidwire_requester.state_machine import Call
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import PoolShare, Verify
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from bidwire_shared.protocol.history_views import ClusterHistory
from bidwire_shared.wire import encode
from tests.faults.calm import FOREVER
from tests.faults.driving import cluster
from tests.faults.scenario import job, node

_ids = itertools.count()


def gpus(each, seconds, **fields):
    return job(seconds, resources=Resources(100, gpu_milli=each * 1000), **fields)


def tell(world, owner, command, admin=False):
    world.leader.put(Call(None, owner, command, admin))
    world.run(0.5)


def submit(world, owner, spec, admin=False):
    tell(world, owner, api.Submit([api.NewJob(job_id := f"h{next(_ids)}", spec)]), admin)
    return job_id


def history(world, span_s=86400):
    *_, found = cluster_history(world.leader.machine.cluster, Caller("root", True), span_s, world.now.wall)
    return msgspec.msgpack.decode(encode(found), type=ClusterHistory)


def replayed(world, span_s=86400):
    workload = from_history(history(world, span_s))
    return replay(workload.nodes, workload.jobs_on(workload.nodes), "auto", timing=workload.timing), workload


def weights(world):
    submit(world, "cy", gpus(4, 5))
    submit(world, "bob", gpus(1, 10, count=6))
    submit(world, "ada", gpus(1, 10, count=6))


def priorities(world):
    submit(world, "bob", gpus(4, 10))
    for owner, priority, admin in (
        ("bob", 0, False),
        ("bob", 5, False),
        ("cy", 200, False),
        ("bob", 100, True),
    ):
        submit(world, owner, gpus(4, 5, priority=priority), admin)


def backfill(world):
    submit(world, "bob", gpus(3, 30, timeout_s=35, kill_grace_s=0))
    submit(world, "bob", gpus(4, 5))
    world.run(12)
    submit(world, "bob", gpus(1, 5))
    submit(world, "bob", gpus(1, 5, timeout_s=6, kill_grace_s=0))


def limits(world):
    submit(world, "bob", gpus(1, "4,9", count=6, max_running=2))
    submit(world, "limited", gpus(1, 6, count=3))


def dependencies(world):
    submit(world, "bob", gpus(4, 8))
    first = submit(world, "bob", gpus(2, 8))
    second = submit(world, "bob", gpus(4, 3, after=(first,)))
    submit(world, "bob", gpus(1, 3, after_any=(second,)))
    submit(world, "bob", gpus(2, 15, start_at=world.now.wall + 3))


def gangs_and_places(world):
    submit(world, "bob", job(13, select="name=b", resources=Resources(2000)))
    submit(world, "bob", job(5, nodes=2, resources=Resources(2000)))
    submit(world, "bob", job(5, select="name=b"))
    submit(world, "bob", job(3, count=3, pools={"default": PoolShare(max=1)}))
    submit(world, "bob", job(2, type="ops"))


def cancels(world):
    submit(world, "bob", gpus(3, 25))
    wide = submit(world, "bob", gpus(4, 5))
    submit(world, "bob", gpus(4, 5, queue_timeout_s=14))
    world.run(12)
    submit(world, "bob", gpus(1, 5))
    world.run(6)
    tell(world, "bob", api.Cancel(wide))


def preemption(world):
    submit(world, "bob", gpus(4, 30, preemptible=True))
    submit(world, "cy", gpus(1, 5))


@pytest.mark.parametrize(
    "story", [weights, priorities, backfill, limits, dependencies, gangs_and_places, cancels, preemption]
)
def test_each_task_waits_as_long_as_it_did(story):
    users = {"ada": User(3), "limited": User(gpu_milli=1000)}
    world = cluster(node("a", gpus=4), node("b"), users=users, reserve_after_s=10, min_runtime_s=8)
    story(world)
    assert world.run(200, lambda: not world.leader.machine.cluster.queue.jobs)
    run, workload = replayed(world)
    assert max(workload.real_waits.values()) > 4
    assert run.waits == pytest.approx(dict(workload.real_waits), abs=1.1)
    assert run.summary.rejected == 0


def test_work_that_is_under_way_at_either_end_counts():
    world = cluster(node("a", gpus=2))
    submit(world, "bob", gpus(1, 1))
    submit(world, "bob", gpus(1, FOREVER, type="service"))
    submit(world, "ada", gpus(1, 30, count=3))
    submit(world, "bob", job(1, cron="0 3 1 1 *"))
    world.run(44)
    run, workload = replayed(world, 25)
    assert [(task.owner, task.runs_s and round(task.runs_s)) for task, _ in run.placements] == [
        ("bob", None),
        ("ada", 10),
        ("ada", 20 + 10),
        ("ada", 30),
    ]
    assert run.waits == pytest.approx({0: 0, 1: 0, 2: 10, 3: 40}, abs=0.6)
    assert workload.notes == ("guessed the run time of 2 tasks that never started or had not ended",)


def test_a_verified_tasks_replicas_all_take_room():
    world = cluster(node("a"), node("b"))
    submit(world, "bob", job(2, verify=Verify(2, 2)))
    world.run(5)
    assert replayed(world)[0].summary.placed == 2


def test_a_plan_follows_selectors_and_forgives_a_mistake_that_was_soon_cancelled():
    world = cluster(node("a", gpus=1, labels={"zone": "eu"}))
    tell(world, "bob", api.Cancel(submit(world, "bob", gpus(100, 5))))
    submit(world, "bob", gpus(1, 10, count=3, select="zone=eu", name="sweep"))
    world.run(35)
    hardware = node("", gpus=1).hardware
    offers = [Candidate(TraceNode(zone, hardware, {"zone": zone})) for zone in ("eu", "us")]
    found = [each.purchase for each in search(from_history(history(world)), offers, Goal(5))]
    assert [(each.count, each.unplaceable) for each in found] == [(2, []), (None, ["sweep"])]


def test_it_says_when_the_store_has_less_than_was_asked_for():
    world = cluster(node("a"))
    first, second, third = (submit(world, "bob", job(0.1)) for _ in range(3))
    (note,) = from_history(history(world)).notes
    assert note.startswith("the history has only ") and "of the last 1d" in note
    tell(world, "bob", api.Remove([second]))
    assert "the store has lost 1 job of the last 1d" in from_history(history(world)).notes[0]
    tell(world, "bob", api.Remove([first]))
    (note,) = from_history(history(world)).notes
    assert "the store may have only " in note and "2 jobs from before" in note
    tell(world, "bob", api.Remove([third]))
    with pytest.raises(InputError, match="keeps no job in the last 1d"):
        from_history(history(world))


def test_it_has_no_command_and_no_value():
    world = cluster(node("a"))
    submit(
        world,
        "bob",
        job("{{s}}", env={"KEY": "hush"}, matrix={"s": ("0.125",), "x": ("hush",)}, workdir="/hush"),
    )
    found = history(world)
    assert found.jobs and not any(text in encode(found) for text in (b"hush", b"{{s}}"))

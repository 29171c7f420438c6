"""A journal and a snapshot in format 1 open whole. Never regenerate the fixture: add one for a new format."""

import random
from pathlib import Path

import msgspec
import pytest

from bidwire_requester.api.users import owner_usage
from bidwire_requester.clock import Now
from bidwire_requester.state.durable import State
from bidwire_requester.state.records import Fragment, Record
from bidwire_requester.state_machine import Requester
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import Input, Origin, PoolShare, Verify
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol.api import GetOwnerUsage
from bidwire_shared.protocol.messages import Leader
from tests.faults.world import CONFIG

STORED = msgspec.msgpack.decode((Path(__file__).parent / "format_1.msgpack").read_bytes())


def replayed():
    state = State()
    for payload in STORED["journal"]:
        state.apply(payload)
    return state


def loaded():
    state = State()
    state.load(STORED["snapshot"])
    return state


def test_the_fixture_has_every_kind_of_record_of_its_format():
    kinds = {record["type"] for payload in STORED["journal"] for record in msgspec.msgpack.decode(payload)}
    since_format_2 = {
        "published",
        "fetched",
        "results_removed",
        "logs_removed",
        "placed",
        "shared",
        "audited",
    }
    since_format_2 |= {"labelled", "released", "secret_set", "secret_removed", "restored", "audited"}
    since_format_2 |= {"due", "fired", "updated", "checkpoint_saved", "checkpoint_not_saved", "preempted"}
    since_format_2 |= {"notified", "secrets_revoked"}
    assert kinds | since_format_2 == {kind.__struct_config__.tag for kind in (Record | Fragment).__args__}


@pytest.mark.parametrize("opened", [replayed, loaded])
def test_format_1_opens_whole(opened):
    state = opened()
    jobs = state.jobs
    assert {name: job.state for name, job in jobs.items()} == {
        "adopted": "running",
        "mixed": "succeeded",
        "flaky": "succeeded",
        "failed": "failed",
        "big": "running",
        "sweep": "failed",
        "later": "queued",
        "web": "queued",
        "agent": "queued",
    }
    spec = jobs["flaky"].spec
    assert (spec.name, spec.env, spec.origin) == ("né", {"A": "1"}, Origin("m", "/data", "/bin"))
    assert (spec.retries, spec.priority, spec.timeout_s, spec.kill_grace_s) == (1, 2, 60, 10)
    assert (spec.count, spec.on_lost, spec.placement, spec.resources.cpu_milli) == (1, "retry", "auto", 1000)
    assert [(a.state, a.exit_code) for a in jobs["flaky"].tasks[0].attempts] == [
        ("failed", 1),
        ("succeeded", 0),
    ]
    assert (jobs["failed"].tasks[0].forgiven, jobs["failed"].retry_token) == (1, "t1")
    big = jobs["big"]
    assert big.spec.resources == Resources(1000, 1 << 30, gpu_milli=600, gpu_models=("T4",))
    assert (big.unstarted, big.dropped) == ([(2, 10), (20, 1000)], [(10, 20)])
    assert sorted(task.attempts[0].gpu_ids for task in big.tasks.values()) == [("gpu-0",), ("gpu-1",)]
    assert {name: (n.draining, n.stopped) for name, n in state.nodes.items()} == {
        "gpu": (True, False),
        "cpu": (False, True),
        **dict.fromkeys(["v1", "v2", "v3"], (False, False)),
    }
    view = Requester(state, CONFIG, Leader("cluster", 2), random.Random(0), Now(0, 0)).cluster
    assert (view.nodes["gpu"].room.gpu_milli, view.nodes["cpu"].room.cpu_milli) == ((400, 400), 1500)


@pytest.mark.parametrize("opened", [replayed, loaded])
def test_format_1_keeps_sweeps_votes_dependencies_services_and_instances(opened):
    state = opened()
    sweep, later, web, agent = (state.jobs[name] for name in ("sweep", "later", "web", "agent"))
    spec = sweep.spec
    assert (spec.values_of(1), spec.max_running, spec.queue_timeout_s) == (("0.01",), 3, 60)
    assert (spec.image, spec.entrypoint, later.spec.module) == ("python:3.12", ("python",), "m.wasm")
    assert spec.inputs == (Input("upload:/src", ".", b"", "ab" * 32), Input("", "a.txt", b"\xff", ""))
    assert (spec.outputs, spec.publish, web.spec.publish) == (("out",), "s3://b/p", "cluster")
    assert (spec.verify, spec.pools) == (Verify(3, 2), {"eu": PoolShare(2, 1, 10)})
    assert sweep.tasks[0].accepted().result == "s3://b/p/0/2"
    assert [attempt.rejected for attempt in sweep.tasks[0].attempts] == [True, False, False]
    assert (sweep.task_state(1), sweep.expiry) == ("failed", "waited too long")
    assert (list(later.awaits), list(state.dependants["sweep"])) == (["sweep"], ["later"])
    assert (web.scaled_to, web.unstarted, agent.tasks[0].node) == (3, [(0, 3)], "v2")
    [past], [present] = state.fleet.lifetimes, state.fleet.instances.values()
    assert (past.pool, past.node_s, past.cpu_s, past.gpu_s) == ("eu", 3600, 8 * 3600, 3600)
    assert (present.node, present.ids, present.provider, state.fleet.last_serial) == (
        "eu-2",
        ("i-2",),
        "ec2",
        2,
    )


def test_the_snapshot_and_the_journal_agree():
    states = replayed(), loaded()
    [first], [second] = (owner_usage(state, GetOwnerUsage(), 2e9) for state in states)
    assert first.cpu_hours == pytest.approx(second.cpu_hours)
    # A snapshot of format 1 tells only of the jobs that it has kept, and of no adoption or forgotten node.
    assert loaded().hours.accounts
    for state in states:
        state.hours.accounts.clear()
        state.forgotten_seq = 0
        state.jobs["adopted"].tasks[0].attempts[0].charged_until = 0.0
    assert states[0].snapshot() == states[1].snapshot()


def test_a_record_that_does_not_follow_is_reported_as_damage():
    with pytest.raises(ClusterError, match="damaged"):
        State().apply(STORED["journal"][-2])

"""The simulator has no agents, runners-up or periodic reviews. A cluster with them must decide the same."""

import random

import pytest

from bidwire.simulator import inputs
from bidwire.simulator.cluster import Timing
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import gpu_capacity, inflate
from bidwire_node.agent.state_machine import ComputeNode
from bidwire_node.check_result import CheckResult
from bidwire_node.keeper.protocol import Inventory
from bidwire_requester.clock import Now
from bidwire_requester.config.settings import Config
from bidwire_requester.state.durable import State
from bidwire_requester.state_machine import Call, FromNode, Requester
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Leader
from bidwire_shared.protocol.subjects import subject_id
from tests.bidwire.simulator import test_reservations as timed
from tests.faults import scenario
from tests.requester.test_decisions import cluster, submit

NOW = Now(1.0, 1.0)


def auctioned(nodes, jobs, seed, at_once=1):
    """Each job's node and shares, or None, from the requester's and the nodes' own state machines."""
    rng = random.Random(seed)
    requester = Requester(State(), Config(), Leader("cluster", 1), rng, NOW)
    agents, places = {}, [None] * len(jobs)

    def settle(events):
        while events or requester.wake_at() <= NOW.mono:
            downs, events = requester.step(events, NOW).downs, []
            for subject, down in downs:
                output = agents[subject].step([down], NOW.mono)
                for launch in output.launches:
                    places[int(launch.job)] = (agents[subject].info.name, launch.grant.shares)
                events += [FromNode(subject, output.up)] if output.up else []

    for node in rng.sample(nodes, len(nodes)):
        info = NodeInfo(node.name, node.hardware, tuple(map(str, range(len(node.hardware.gpus)))))
        subject = subject_id(node.name)
        agents[subject] = ComputeNode(node.name, 1, "", 0, info, lambda job, spec: CheckResult())
        settle([FromNode(subject, agents[subject].step([Inventory(attempts=[])], NOW.mono).up)])
    new = [api.NewJob(str(n), JobSpec(("true",), resources=job.need)) for n, job in enumerate(jobs)]
    for start in range(0, len(new), at_once):
        settle([Call(None, "someone", api.Submit(new[start : start + at_once]))])
    return places


def test_real_auctions_give_every_job_the_node_and_gpus_that_the_simulator_does():
    nodes = inputs.read_nodes(inputs.SAMPLE_NODES)
    jobs = inflate(inputs.read_jobs(inputs.SAMPLE_JOBS, nodes), gpu_capacity(nodes), 1.3, seed=1)
    assert auctioned(nodes, jobs, 1) == [p and p[:2] for _, p in replay(nodes, jobs, "auto", 1).placements]


@pytest.mark.parametrize("timeouts", [False, True])
@pytest.mark.parametrize(
    ("gpus", "jobs"),
    [
        ([2], [(1, 0, 100), (2, 5, 10), (1, 45, 70), (1, 50, 20), (1, 55, 15)]),
        ([4, 3], [(3, 0, 60), (2, 5, 150), (3, 10, 30), (4, 12, 20), (1, 50, 200), (1, 55, 10)]),
        ([4], [*((1, 5 * n, 42 + 7 * (n % 3)) for n in range(12)), (4, 60, 10)]),
    ],
)
def test_a_timed_run_starts_each_job_when_the_requester_does(gpus, jobs, timeouts):
    nodes, jobs = timed.nodes(*gpus), [timed.job(*one) for one in jobs]
    world = cluster(*(scenario.node(f"n{count}", 64, count) for count in gpus), reserve_after_s=30)
    zero, live = world.now.wall, []
    for one in jobs:
        world.run(zero + one.arrives_s - world.now.wall)
        limit = {"timeout_s": one.runs_s + 0.1, "kill_grace_s": 0} if timeouts else {}
        live.append(submit(world, scenario.job(one.runs_s, resources=one.need, **limit)))
    assert world.run(1000, lambda: all(one.ended_at for one in live))
    started = [one.tasks[0].attempts[0].started_at - zero for one in live]
    assert started == pytest.approx(timed.starts(nodes, jobs, Timing(30, timeouts)), abs=1)
    assert timeouts or started != pytest.approx(timed.starts(nodes, jobs, Timing(1e9)), abs=1)

"""The map, the timeline and the rankings, in the simulated cluster."""

import pytest

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.cluster_map import cluster_map
from bidwire_requester.api.rankings import rankings
from bidwire_requester.api.timeline import timeline
from bidwire_requester.api.views import job_page, node_view
from bidwire_requester.server.shared_answers import SharedAnswers
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.usage import GpuUse, Usage
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Measured
from tests.faults.calm import FOREVER
from tests.faults.driving import call, cluster, finish, nodes_of, restart_requester, submit
from tests.faults.scenario import job, node


def test_a_gpu_is_stranded_by_what_is_held_and_never_on_an_empty_node():
    world = cluster(node("a", gpus=1), node("b", gpus=1))
    submit(world, job(FOREVER, select="name=none"))
    held = submit(world, job(FOREVER, select="name=a", resources=Resources(gpu_milli=700)))
    *_, found = cluster_map(world.leader.machine.cluster, 0)
    assert [each.stranded_gpu_milli for each in found.nodes] == [300, 0]
    (holding,) = found.nodes[0].gpus[0].holdings
    assert (found.jobs[holding.job].id, holding.amount, found.queued_tasks) == (held.id, 700, 1)


def test_jobs_that_need_no_gpu_strand_none_of_an_idle_node():
    world = cluster(node("a", gpus=2))
    finish(world, submit(world, job(1)))
    state = world.leader.machine.cluster
    assert node_view(state, state.nodes["a"]).stranded_gpu_milli == 0
    submit(world, job(FOREVER, resources=Resources(gpu_milli=700)))
    assert node_view(state, state.nodes["a"]).stranded_gpu_milli == 300


def test_a_list_of_jobs_has_a_command_only_for_those_who_may_read_it():
    world = cluster(node("a"))
    its = submit(world, job(1))

    def listed(client, admin=False):
        return job_page(world.leader.machine.cluster, Caller(client, admin), api.ListJobs()).jobs[0].command

    assert listed(its.owner) == listed("ops", admin=True) == " ".join(its.spec.command)
    assert listed("bo") is None
    call(world, api.Share(its.id, True))
    assert listed("bo") == listed(its.owner)


@pytest.mark.parametrize(("idle_s", "is_idle"), [((90, 90), True), ((90, 0), False)])
def test_a_gpu_is_idle_once_all_its_holders_have_left_it_so(idle_s, is_idle):
    world = cluster(node("a", gpus=1))
    submit(world, job(FOREVER, count=2, resources=Resources(gpu_milli=500)))
    state = world.leader.machine.cluster
    its = state.nodes["a"]
    its.gpu_use = {0: GpuUse(0, 3)}
    for seq, seconds in zip(state.state.live["a"], idle_s, strict=True):
        its.measured[seq] = Measured(seq, Usage(), gpus=[GpuUse(0, idle_s=seconds)])
    *_, found = cluster_map(state, 0)
    assert [(gpu.used_percent, gpu.idle) for gpu in found.nodes[0].gpus] == [(3, is_idle)]


def test_the_timeline_adds_up_to_what_was_held_and_waited_also_after_a_restart():
    world = cluster(node("a", gpus=1))
    finish(world, sweep := submit(world, job(20, count=3, resources=Resources(2000, gpu_milli=500))))
    restart_requester(world)
    *_, found = timeline(world.leader.machine.cluster, "10m", sweep.ended_at + 100)
    assert sum(found.gpus[sweep.owner]) * found.step_s == pytest.approx(30, rel=0.01)
    assert sum(found.cpus[sweep.owner]) * found.step_s == pytest.approx(120, rel=0.01)
    assert sum(found.queued_tasks) * found.step_s == pytest.approx(20 + 40, rel=0.02)
    assert (max(found.cpus[sweep.owner]), found.cpus[sweep.owner][-1]) == (2, 0)


def test_rankings_give_each_auctions_own_ranks_after_a_failure():
    world = cluster(node("a"), node("b"), node("c"))
    finish(world, flaky := submit(world, job(1, 1, 0, retries=1, select="name!=c")))
    asks = [event for event in world.bids if event.event == "asked" and event.node == nodes_of(flaky)[0]]
    assert len({ask.rank - ask.tiebreak for ask in asks}) == 2
    for ask in asks:
        request = api.RankNodes(flaky.id, [ask.node], ask.time.timestamp())
        found = rankings(world.leader.machine.cluster, flaky, request)
        assert found.verdicts[0].total == ask.rank - ask.tiebreak
        assert [group.examples for group in found.excluded] == [["c"]]


@pytest.mark.anyio
async def test_a_dear_answer_is_made_once_for_all_who_ask():
    made, answers = [], SharedAnswers()

    def make():
        made.append(sum(range(1_000_000)))
        yield from (None, "answer")

    assert await answers.answer("map", make) == await answers.answer("map", make)
    assert len(made) == 1

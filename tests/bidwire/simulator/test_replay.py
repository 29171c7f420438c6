from collections import Counter

import pytest

from bidwire.simulator import inputs
from bidwire.simulator.cluster import Timing
from bidwire.simulator.policies import POLICIES
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import TraceJob, TraceNode, gpu_capacity, inflate
from bidwire.simulator.waits import Waits
from bidwire_shared.model.resources import Device, Hardware, Resources, share_of, whole_room

NODES = inputs.read_nodes(inputs.SAMPLE_NODES)
JOBS = inputs.read_jobs(inputs.SAMPLE_JOBS, NODES, timed=True)
PAIR = [TraceNode("n", Hardware(8000, 0, 0, (Device("T4"),) * 2))]


def job(gpu_milli, arrives_s=None, runs_s=None):
    return TraceJob("j", Resources(gpu_milli=gpu_milli), None, arrives_s, runs_s)


def inflated(nodes, seed):
    return inflate(JOBS, gpu_capacity(nodes), 1.3, seed)


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_overfills_a_node_and_the_figures_add_up(policy):
    nodes = NODES[12::4]
    run = replay(nodes, inflated(nodes, 1), policy)
    hardware = {node.name: node.hardware for node in nodes}
    rooms = {name: whole_room(one) for name, one in hardware.items()}
    for task, place in run.placements:
        if place:
            assert rooms[place.node].holds(task.need, place.shares)
            assert (
                sum(share_of(hardware[place.node].gpus[i], task.need) for i, _ in place.shares)
                == task.need.gpu_milli
            )
            rooms[place.node] = rooms[place.node].take(task.need, place.shares)
    free = sum(sum(room.gpu_milli) for room in rooms.values())
    assert sum(run.summary.fragmentation.values()) == pytest.approx(free, abs=0.01)
    assert run.summary.allocation_final == pytest.approx(100 - 100 * free / gpu_capacity(nodes), abs=0.001)
    assert run.summary.rejected == sum(place is None for _, place in run.placements)


def test_allocation_at_100_is_taken_at_the_last_arrival_within_capacity():
    summary = replay(PAIR, [job(600), job(600), job(600), job(300), job(400)], "best-fit").summary
    assert (summary.allocation_at_100, summary.allocation_final) == (60, 95)
    assert (summary.placed, summary.rejected) == (4, 1)


def test_auto_packs_the_sample_tighter_than_the_others():
    def mean(policy, bidders=None):
        runs = (replay(NODES, inflated(NODES, seed), policy, seed, bidders=bidders) for seed in range(3))
        return sum(run.summary.allocation_final for run in runs) / 3

    assert mean("auto") > max(mean("fgd"), mean("best-fit"), mean("auto", bidders=2))


def test_auto_does_not_see_the_future():
    jobs = inflated(NODES, 1)
    assert replay(NODES, jobs, "auto").placements[:150] == replay(NODES, jobs[:150], "auto").placements


def test_a_seed_reproduces_a_run():
    first, again, other = (replay(NODES, JOBS[:200], "random", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_inflating_uses_every_job_before_it_draws_and_stops_at_the_ratio():
    jobs = inflate(JOBS[:50], 200_000, 1.3, seed=1)
    assert jobs[:50] != JOBS[:50] and Counter(jobs[:50]) == Counter(JOBS[:50])
    assert 252_000 < sum(one.need.gpu_milli for one in jobs) <= 260_000


def test_a_timed_job_waits_for_room_and_then_runs_its_full_length():
    jobs = [job(2000, 20, 50), job(2000, 0, 100), job(1000, 30, 10), job(4000, 40, 10), job(2000, 160, 0)]
    summary = replay(PAIR, jobs, "auto", timing=Timing()).summary
    assert summary.waits == Waits(queued=2, mean_s=50, p50_s=0, p95_s=120, max_s=120)
    assert (summary.placed, summary.rejected) == (4, 1)


def test_a_small_job_passes_a_large_one_and_one_that_never_starts_is_rejected():
    run = replay(PAIR, [job(1000, 0, None), job(2000, 1, 5), job(1000, 2, 5)], "auto", timing=Timing())
    assert [place is not None for _, place in run.placements] == [True, False, True]
    assert run.summary.waits.max_s == 0

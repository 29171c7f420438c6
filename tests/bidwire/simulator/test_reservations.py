import math
import random

import pytest

from bidwire.simulator.cluster import Cluster, Timing
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire_requester.planning.forecast import MAX_RESERVATIONS
from bidwire_requester.state_machine import Requester
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Device, Hardware, Resources


def nodes(*gpus, model="T4"):
    return [
        TraceNode(f"{model}-{n}", Hardware(64_000, 0, 0, (Device(model),) * g)) for n, g in enumerate(gpus)
    ]


def job(gpus, arrives_s, runs_s, *models):
    return TraceJob("j", Resources(gpu_milli=int(gpus * 1000), gpu_models=models), None, arrives_s, runs_s)


def starts(cluster_nodes, jobs, timing):
    """When each job starts, or None. The jobs are in order of arrival."""
    cluster = Cluster(cluster_nodes, jobs, "best-fit", 0, timing, None)
    for number, one in enumerate(jobs):
        cluster.run_until(one.arrives_s)
        cluster.submit(number, 1)
    cluster.run_until(math.inf)
    waits = cluster.wait_log.of_started
    return [one.arrives_s + waits[n] if n in waits else None for n, one in enumerate(jobs)]


@pytest.mark.parametrize("timeouts", [False, True])
def test_a_stream_of_small_jobs_holds_a_large_one_for_the_delay_and_one_run_at_most(timeouts):
    rng = random.Random(1)
    jobs = [job(1, 20 * n, rng.randint(25, 100)) for n in range(500)] + [job(8, 205, 10)]

    def wait(delay):
        return replay(nodes(8), jobs, "auto", timing=Timing(delay, timeouts)).summary.waits_of_largest.max_s

    assert 30 < wait(30) <= 30 + 100
    assert wait(math.inf) > 9000


def test_only_a_job_whose_timeout_ends_in_time_backfills():
    jobs = [job(1, 0, 100), job(2, 1, 10), job(1, 40, 61), job(1, 41, 20), job(1, 42, 39), job(1, 43, 1)]
    assert starts(nodes(2), jobs, Timing(30, timeouts=True)) == [0, 100, 110, 41, 61, 110]
    assert starts(nodes(2), jobs, Timing(30)) == [0, 100, 110, 110, 130, 169]


def test_the_node_that_will_be_free_first_is_reserved_and_the_other_stays_open():
    jobs = [job(3, 0, 500), job(3, 0, 100), job(4, 1, 10), job(1, 40, 1000), job(1, 41, 1000)]
    assert starts(nodes(4, 4), jobs, Timing(30, timeouts=True)) == [0, 0, 100, 40, 110]


def test_a_job_that_starts_elsewhere_gives_its_node_up_at_once():
    # Without timeouts, the node with fewer jobs in the way looks the better.
    jobs = [job(3, 0, 1000), job(2, 0, 100), job(2, 0, 100), job(4, 1, 500), job(1, 40, 10)]
    assert starts(nodes(4, 4), jobs, Timing(30)) == [0, 0, 0, 100, 100]


def test_jobs_that_suit_one_reserved_node_share_it_and_others_get_their_own():
    def third(*models):
        jobs = [job(1, 0, 100, "T4"), job(1, 0, 100, "A10"), job(2, 1, 10, "T4"), job(2, 2, 10, *models)]
        return starts(nodes(2) + nodes(2, model="A10"), [*jobs, job(1, 50, 5)], Timing(30))[-1]

    assert (third(), third("A10")) == (50, 110)


def test_no_more_than_eight_nodes_are_reserved():
    models = [f"M{n}" for n in range(MAX_RESERVATIONS + 1)]
    cluster = [node for model in models for node in nodes(2, model=model)]
    jobs = [job(gpus, gpus, 100, model) for gpus in (1, 2) for model in models]
    assert starts(cluster, jobs + [job(1, 50, 10, model) for model in models[-2:]], Timing(30))[-2:] == [
        201,
        50,
    ]


def test_no_node_is_held_behind_a_job_that_never_ends():
    jobs = [job(1, 0, None), job(4, 1, 10), job(1, 50, 10)]
    assert starts(nodes(4), jobs, Timing(30)) == [0, None, 50]


def test_the_cost_of_a_reservation_is_reported():
    jobs = [job(1, 0, 100), job(2, 0, 50), job(1, 40, 1000), job(0, 100, 0)]
    held, free = (replay(nodes(2), jobs, "auto", timing=Timing(s)).summary for s in (30, math.inf))
    assert (held.allocation_mean, held.reserved_idle, held.waits_of_largest.max_s) == (50, 35, 100)
    assert (free.allocation_mean, free.reserved_idle, free.waits_of_largest.max_s) == (80, 0, 1040)


@pytest.mark.parametrize("seed", range(8))
def test_every_job_runs_and_no_gpu_is_ever_overfilled(seed):
    rng = random.Random(seed)
    cluster_nodes = nodes(8, 4, 2) + nodes(8, 2, model="A10")
    sizes, models = [0, 0.3, 0.5, 1, 1, 2, 4, 8], [(), (), ("A10",), ("T4",)]
    jobs = [
        job(
            gpus := rng.choice(sizes),
            n // 2 * 9,
            rng.choice([0, 0.001, 7, 90]),
            *rng.choice(models) * (gpus > 0),
        )
        for n in range(120)
    ]
    timing = Timing(rng.choice([0, 30]), timeouts=seed % 3 > 0)
    cluster = Cluster(
        cluster_nodes, jobs, "random" if seed % 2 else "auto", seed, timing, rng.choice([None, 2])
    )
    for number, one in enumerate(jobs):
        cluster.run_until(one.arrives_s)
        cluster.submit(number, 1)
        assert all(min(node.room.gpu_milli) >= 0 for node in cluster.node_index.offered)
    cluster.run_until(math.inf)
    assert len(cluster.places) == len(jobs) and any(cluster.wait_log.of_started.values())
    assert cluster.allocated == cluster.demand == 0


def test_months_of_waiting_take_only_a_few_steps(monkeypatch):
    steps, step = [], Requester.step
    monkeypatch.setattr(Requester, "step", lambda *args: steps.append(args) or step(*args))
    assert starts(nodes(2), [job(1, 0, 10**7), job(2, 1, 10)], Timing()) == [0, 10**7]
    assert len(steps) < 50


def test_times_past_the_calendar_are_refused():
    with pytest.raises(InputError, match="give their times in seconds"):
        starts(nodes(1), [job(1, 0, 10**10)] * 30, Timing())

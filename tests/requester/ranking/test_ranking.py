import random

import pytest

from bidwire_requester.ranking.chain import demand_of, draw_tiebreak, rank_node
from bidwire_requester.ranking.ranker import History
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import Features, JobLimits, NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources
from bidwire_shared.wire import MAX_REASON

GIB = 2**30
T4 = Device("Tesla T4", 16 * GIB)
A100 = Device("NVIDIA A100-SXM4-80GB", 80 * GIB)


def node(name="a", gpus=(), memory=32 * GIB, **fields):
    return NodeInfo(
        name,
        Hardware(8000, memory, 100 * GIB, gpus),
        gpu_ids=tuple(map(str, range(len(gpus)))),
        labels={"name": name, "zone": "eu", "disk": "ssd"},
        **fields,
    )


def demand(cluster_min_version="", **fields):
    return demand_of(JobSpec(command=("true",), **fields), cluster_min_version)


def test_the_chain_adds_every_rank_and_merit_leaves_out_luck():
    info = node(
        version="0.1.0",
        job_limits=JobLimits(8000, GIB, GIB, 0),
        features=Features(("process",), (), ("cluster",), ()),
    )
    ranking = rank_node(demand("0.1.0", select="zone=eu"), info, tiebreak=3)
    tens = ("labels", "max_usage", "min_version", "engines", "storages", "publishers", "verifiers")
    assert ranking.ranks == dict.fromkeys(tens, 10) | {
        "confinement": 0,
        "volumes": 0,
        "previous_executions": 30,
        "random": 3,
    }
    assert (ranking.total, ranking.rank, ranking.exclusion) == (103, 100, None)
    assert ranking.reasons.keys() == ranking.ranks.keys()
    assert all(ranking.reasons.values())
    assert ranking.reasons["engines"] == "its engines include 'process'"


def test_an_exclusion_gives_every_cause_and_is_the_same_for_equal_nodes():
    wanted = demand(select="name=c", resources=Resources(cpu_milli=9000))
    first, second = (rank_node(wanted, node(name), tiebreak=tiebreak) for tiebreak, name in enumerate("ab"))
    assert (first.total, first.rank) == (-1, -1)
    assert first.exclusion == second.exclusion
    assert "name=c" in first.exclusion
    assert "needs 9 CPUs but the node has 8" in first.exclusion


@pytest.mark.parametrize(
    ("select", "rank"),
    [
        ("", 0),
        ("zone=eu, disk", 10),
        ("zone=eu, disk=hdd", -1),
        ("favour_disk=ssd", 10),
        ("favour_disk=hdd", 0),
        ("zone=eu, favor_disk=ssd", 20),
        ("zone=eu, favour_disk=ssd, favour_rack", 10),
        ("zone=us, favour_disk=ssd", -1),
    ],
)
def test_labels_exclude_and_favour(select, rank):
    assert rank_node(demand(select=select), node()).ranks["labels"] == rank


LIMITS = JobLimits(2000, 4 * GIB, GIB, 500)


@pytest.mark.parametrize(
    ("need", "limits", "rank", "reason"),
    [
        (Resources(), None, 0, "states no"),
        (Resources(0), LIMITS, 0, "asks for no"),
        (Resources(2000, 4 * GIB, GIB, 500), LIMITS, 10, "fits"),
        (Resources(2001), LIMITS, -1, "--max-job-cpu"),
        (Resources(memory_bytes=5 * GIB), LIMITS, -1, "--max-job-memory"),
        (Resources(disk_bytes=2 * GIB), LIMITS, -1, "--max-job-disk"),
        (Resources(gpu_milli=1000), LIMITS, -1, "--max-job-gpu"),
        (Resources(gpu_memory_bytes=40 * GIB), LIMITS, 10, "fits"),
        (Resources(gpu_memory_bytes=60 * GIB), LIMITS, -1, "needs 0.75 GPU"),
        (Resources(memory_bytes=64 * GIB), None, -1, "64GiB of memory but the node has 32GiB"),
        (Resources(gpu_milli=4000), None, -1, "needs 4 GPUs but the node has 2"),
        (Resources(gpu_milli=2000, gpu_models=("T4",)), None, -1, "has 1 of the wanted model"),
        (Resources(gpu_milli=500, gpu_models=("A10",)), None, -1, "GPU model A10 but the node has NVIDIA"),
        (Resources(gpu_memory_bytes=20 * GIB, gpu_models=("T4",)), None, -1, "have at most 16GiB"),
    ],
)
def test_max_usage_names_what_is_too_large(need, limits, rank, reason):
    ranking = rank_node(demand(resources=need), node(gpus=(T4, A100), job_limits=limits))
    assert ranking.ranks["max_usage"] == rank
    assert reason in ranking.reasons["max_usage"]


def test_a_node_without_gpus_says_so():
    assert "has none" in rank_node(demand(resources=Resources(gpu_milli=100)), node()).exclusion


def test_a_near_miss_is_not_hidden_by_rounding():
    ranking = rank_node(demand(resources=Resources(memory_bytes=16 * GIB)), node(memory=16 * GIB - 2**23))
    assert "16384MiB of memory but the node has 16376MiB" in ranking.exclusion


@pytest.mark.parametrize(
    ("version", "job", "cluster", "rank", "reason"),
    [
        ("0.10.0", "0.9.0", "", 10, "at least"),
        ("0.9.0", "0.10.0", "0.1.0", -1, "job's minimum"),
        ("0.9.0", "0.1.0", "0.10.0", -1, "cluster's minimum"),
        ("1.0.0-rc.1", "1.0.0", "", -1, "older"),
        ("1.0.0+build5", "v1.0", "", 10, "at least"),
        ("0.0.0-dev", "5.0.0", "5.0.0", 10, "development"),
        ("", "5.0.0", "", 0, "no version"),
        ("nightly", "5.0.0", "", 0, "no readable version"),
    ],
)
def test_versions_compare_by_semver(version, job, cluster, rank, reason):
    ranking = rank_node(demand(cluster, min_version=job), node(version=version))
    assert ranking.ranks["min_version"] == rank
    assert reason in ranking.reasons["min_version"]


@pytest.mark.parametrize(
    ("engines", "rank"), [(None, 0), ((), -1), (("wasm",), -1), (("wasm", "process"), 10)]
)
def test_a_node_needs_the_engine_of_the_job(engines, rank):
    assert rank_node(demand(), node(features=Features(engines=engines))).ranks["engines"] == rank


@pytest.mark.parametrize(
    ("history", "rank"),
    [
        (History(), 30),
        (History(failures=1), 0),
        (History(failures=2), -1),
        (History(running=True), -1),
        (History(refused=""), -1),
        (History(rejected=True), -1),
    ],
)
def test_a_task_moves_away_from_where_it_went_wrong(history, rank):
    assert rank_node(demand(), node(), history).ranks["previous_executions"] == rank


def test_reasons_always_fit_a_message():
    ranking = rank_node(demand(select="zone=" + "x" * 5000), node(), History(refused="y" * MAX_REASON))
    assert max(map(len, [ranking.exclusion, *ranking.reasons.values()])) == MAX_REASON


def test_jobs_that_differ_only_in_what_they_run_share_a_demand():
    assert len({demand(name="a"), demand(env={"A": "1"}), demand(select="zone")}) == 2


def test_luck_runs_from_0_to_4_and_follows_the_seed():
    first, second = ([draw_tiebreak(rng) for _ in range(100)] for rng in (random.Random(1), random.Random(1)))
    assert first == second
    assert set(first) == {0, 1, 2, 3, 4}

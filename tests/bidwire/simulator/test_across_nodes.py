"""A trace's jobs across nodes."""

import pytest

from bidwire.simulator.cluster import Timing
from bidwire.simulator.inputs.trace_csv import read_jobs
from bidwire.simulator.replay import replay
from bidwire.simulator.report import tables
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import Device, Hardware, Resources

NODES = [TraceNode(name, Hardware(8000, 2**35, 0, (Device("T4"),) * 2)) for name in "abcd"]


def job(name, gpus, nodes=1, at=0, runs_s=100, owner=""):
    return TraceJob(name, Resources(gpu_milli=gpus * 1000), None, at, runs_s, owner=owner, node_count=nodes)


def test_the_column_may_be_empty_and_may_not_be_zero(tmp_path):
    (path := tmp_path / "jobs.csv").write_text(text := "name,nodes,cpu_milli,memory_mib,num_gpu,gpu_milli\n")
    path.write_text(text + "a,3,1,1,2,1000\nb,,1,1,1,500\n")
    assert [(each.node_count, each.gpu_demand) for each in read_jobs(path, False)] == [(3, 6000), (1, 500)]
    path.write_text(text + "a,0,1,1,2,1000\n")
    with pytest.raises(InputError, match=r"line 2.*runs on no node"):
        read_jobs(path, False)


@pytest.mark.parametrize("policy", ["auto", "fgd", "random"])
def test_packing_places_all_members_or_none_and_writes_a_row_for_each(policy, tmp_path):
    run = replay(NODES, [job("three", 2, 3), job("two", 2, 2), job("five", 1, 5)], policy)
    assert (run.summary.placed, run.summary.allocation_final) == (1, 75)
    tables.write_placements(path := tmp_path / "out.csv", run)
    rows = [line.split(",") for line in path.read_text().splitlines()[1:]]
    assert [(name, gpus) for name, _, gpus in rows] == [("three", "0|1")] * 3 + [("two", ""), ("five", "")]
    assert len({node for _, node, _ in rows[:3]}) == 3
    assert tables.misfits(NODES, run).startswith("too few nodes")


def test_it_waits_for_its_last_node():
    jobs = [job("early", 1, runs_s=50), job("late", 2, runs_s=80), job("gang", 2, 4, at=10)]
    assert replay(NODES, jobs, "auto", timing=Timing()).summary.waits_across_nodes.max_s == 70


def test_a_preemption_counts_once_and_wastes_the_work_of_every_member():
    jobs = [
        *(job("hers", 2, 2, runs_s=2000, owner="ada") for _ in range(2)),
        job("his", 1, at=1000, owner="bob"),
    ]
    summary = replay(NODES, jobs, "auto", timing=Timing(checkpoint_every_s=900)).summary
    wasted = 4 * (100 + 60)
    assert summary.preemptions == 1
    assert summary.lost_percent == pytest.approx(100 * wasted / (8 * 2000 + 100 + wasted), abs=0.001)

from collections import Counter

import pytest

from bidwire.simulator import inputs
from bidwire.simulator.cluster import Timing
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire_shared.model.resources import Device, Hardware, Resources

PLAIN = Hardware(16_000, 2**36, 0)
WITH_GPUS = Hardware(64_000, 2**36, 0, (Device("T4"),) * 8)
# Each leads with another resource.
CASES = [
    (PLAIN, Resources(1000), Resources(8000)),
    (PLAIN, Resources(100, 2**32), Resources(100, 2**35)),
    (WITH_GPUS, Resources(gpu_milli=1000), Resources(gpu_milli=4000)),
]


def homes(hardware, jobs, policy, **options):
    nodes = [TraceNode(name, hardware) for name in "abcd"]
    return [place.node for _, place in replay(nodes, jobs, policy, **options).placements]


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"bidders": 4}, {"timing": Timing()}])
@pytest.mark.parametrize(("hardware", "small", "half"), CASES)
def test_four_equal_nodes(hardware, small, half, options):
    eight = [TraceJob("t", small, group="job")] * 8
    for policy, counts in {"binpack": [8], "spread": [2] * 4, "balanced": [2] * 4}.items():
        assert list(Counter(homes(hardware, eight, policy, **options)).values()) == counts
    beside = [TraceJob("other", half, frozenset("c")), *eight]
    assert homes(hardware, beside, "balanced", **options)[1] == "c"
    assert homes(hardware, beside, "spread", **options)[1] != "c"


def test_tasks_that_have_ended_do_not_count_against_their_node():
    jobs = [TraceJob("other", Resources(8000), frozenset("c"), 0)]
    jobs += [TraceJob("t", Resources(), None, at, 10, "job") for at in (1, 2, 11)]
    _, first, second, third = homes(PLAIN, jobs, "balanced", timing=Timing())
    assert first == third == "c" != second


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("jobs.csv", "name,job,cpu_milli,memory_mib,num_gpu,gpu_milli\n" + "t,web,1000,0,0,0\n" * 8),
        (
            "jobs.yaml",
            "kind: Deployment\nmetadata: {name: web}\n"
            "spec: {replicas: 8, template: {spec: {containers: [{resources: {requests: {cpu: 1}}}]}}}\n",
        ),
    ],
)
def test_files_say_which_tasks_are_one_job(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    jobs = inputs.read_jobs(tmp_path / name, [TraceNode(name, PLAIN) for name in "abcd"])
    assert Counter(homes(PLAIN, jobs, "balanced")) == dict.fromkeys("abcd", 2)

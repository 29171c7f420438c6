"""What a job is told to ask for next time."""

import pytest

from bidwire_requester.api.advice import advise
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job, Node, Task
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources
from bidwire_shared.model.usage import Usage

GIB = 2**30
ONE_GPU = Resources(gpu_milli=1000)


def advice(need, *usages, seconds=100):
    state, hardware = State(), Hardware(8000, 64 * GIB, 0, (Device("L4", 24 * GIB),))
    state.nodes["a"] = Node("id", NodeInfo(name="a", hardware=hardware, gpu_ids=("g",), version="0.2.0"))
    job = Job("j", "ada", JobSpec(resources=need), 1, 0, {})
    for index, usage in enumerate(usages):
        held = ((0, min(need.gpu_milli, 1000)),), ("g",)
        attempt = Attempt("j", index, 1, "a", 1, "succeeded", *held, started_at=1, ended_at=1 + seconds)
        attempt.usage, job.tasks[index] = usage, Task("succeeded", [attempt])
    return advise(state, job)


@pytest.mark.parametrize(
    ("need", "usage", "expected"),
    [
        (ONE_GPU, Usage(90, 1, 10, int(5.1 * GIB)), "peak 5.1GiB of GPU memory: `--gpu 0.25` would do"),
        (ONE_GPU, Usage(90, 1, 95, 5 * GIB), "would do, but it kept the GPU 95% busy"),
        (ONE_GPU, Usage(90, 1, 0, 0), "it never used a GPU"),
        (Resources(gpu_milli=4000), Usage(90, 1, 22, GIB), "its 4 GPUs were 22% busy"),
        (Resources(memory_bytes=32 * GIB), Usage(90, 3 * GIB), "`--memory 4GiB` would do"),
        (Resources(), Usage(90, 3 * GIB), "with none asked for: `--memory 4GiB`"),
        (Resources(cpu_milli=8000), Usage(150, 1), "1.5 CPUs on average: `--cpu 2` would do"),
        (Resources(), Usage(390, 1), "ask for `--cpu 4`"),
    ],
)
def test_a_request_that_is_far_off_gets_its_flag(need, usage, expected):
    [found] = advice(need, usage)
    assert expected in found


def test_a_request_that_is_about_right_or_a_short_job_gets_none():
    need = Resources(4000, 8 * GIB, gpu_milli=500)
    assert not advice(need, Usage(250, 5 * GIB, 40, 7 * GIB))
    assert not advice(need, Usage(0.1, 1, 0, 0), seconds=1)


@pytest.mark.parametrize("other", [Usage(790, 30 * GIB, 90, 20 * GIB), None])
def test_a_task_that_needed_more_or_was_not_measured_stops_the_advice(other):
    need, modest = Resources(8000, 32 * GIB, gpu_milli=1000), Usage(90, GIB, 5, GIB)
    assert len(advice(need, modest, modest)) == 3
    assert not advice(need, modest, other)

"""Shares, memory and models of declared GPUs, from the flag to the task's environment."""

import pytest

from tests.e2e.scene import Held, attempts, finish, node, start


@pytest.fixture(scope="module")
def live(module_cluster):
    return start(
        module_cluster,
        left="--cpu 32 --gpus 8xT4:16GiB",
        right="--cpu 32 --gpus 8xT4:16GiB",
        mixed="--cpu 32 --gpus 1xA10:24GiB --gpus 1xA100:80GiB",
    )


def shares(cluster, job):
    return [(gpu["id"], gpu["gpu_milli"]) for attempt in attempts(cluster, job) for gpu in attempt["gpus"]]


def end(cluster, *held):
    for job in held:
        job.release()
    assert {state for job in held for _, state in finish(cluster, job.id)} == {"succeeded"}


def test_half_a_gpu_goes_to_a_half_used_one_when_whole_ones_are_in_demand(live):
    live.cli("run", "--count", 16, "--gpu", 1, "--gpu-model", "T4", "--", "true")
    first = Held(live, "--gpu", 0.5, "--gpu-model", "T4").started()
    second = Held(live, "--gpu", 0.5, "--gpu-model", "T4").started()
    assert shares(live, second.id) == shares(live, first.id)
    end(live, first, second)


def test_ten_tasks_of_six_tenths_run_at_once_on_ten_of_sixteen_gpus(live):
    job = Held(live, "--count", 10, "--gpu", 0.6, "--gpu-model", "T4").started(10)
    assert list(dict(shares(live, job.id)).values()) == [600] * 10
    free = [gpu["free_milli"] for name in ("left", "right") for gpu in node(live, name)["gpus"]]
    assert sorted(free) == [400] * 10 + [1000] * 6
    end(live, job)


def test_gpu_memory_takes_the_share_that_gives_it_on_each_card(live):
    small, large = (gpu["id"] for gpu in node(live, "mixed")["gpus"])
    job = Held(live, "--count", 6, "--gpu-memory", "20GiB").started(5)
    assert sorted(shares(live, job.id)) == sorted([(small, 834)] + [(large, 250)] * 4)
    assert "GPU" in live.json("status", job.id)["reason"]
    end(live, job)


@pytest.mark.parametrize("model", ["A10", "A100"])
def test_a_task_sees_only_the_model_that_it_asked_for(live, model):
    ids = {gpu["model"]: gpu["id"] for gpu in node(live, "mixed")["gpus"]}
    flags = ["--count", 2, "--gpu", 1, "--gpu-model", model.lower()]
    assert live.cli("run", *flags, "--", "printenv", "BIDWIRE_GPU_IDS").stdout.split() == [ids[model]] * 2

"""What a share of each kind of device means: for placement, for frameworks and as a limit."""

import os

import pytest

from bidwire_node.hardware.gpus.shares import over_their_share
from bidwire_node.hardware.gpus.variables import gpu_variables
from bidwire_requester.ranking.max_usage import _gpu_lack
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources, model_matches, share_of

GIB = 2**30
T4 = Device("Tesla T4", 16 * GIB)
SLICE = Device("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5 * GIB)


def node(*devices):
    ids = tuple(f"GPU-{index}" for index in range(len(devices)))
    indices = {index: index + 4 for index in range(len(devices))}
    return NodeInfo("a", Hardware(1000, GIB, GIB, devices), ids, cuda_indices=indices)


@pytest.mark.parametrize(
    ("env", "container", "visible", "order"),
    [
        ({}, False, "4,6", "PCI_BUS_ID"),
        ({}, True, "0,1", "PCI_BUS_ID"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, False, "4,6", "PCI_BUS_ID"),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, False, "GPU-0,GPU-2", "FASTEST_FIRST"),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, True, "0,1", "FASTEST_FIRST"),
    ],
)
def test_whole_gpus_are_named_by_index_where_that_is_sure(env, container, visible, order):
    assert gpu_variables(node(T4, T4, T4), ((0, 1000), (2, 1000)), env, container=container) == {
        "CUDA_VISIBLE_DEVICES": visible,
        "CUDA_DEVICE_ORDER": order,
        "BIDWIRE_GPU_IDS": "GPU-0,GPU-2",
    }


def test_frameworks_are_told_a_fraction_that_leaves_room_for_the_context():
    variables = gpu_variables(node(T4), ((0, 500),), {})
    assert variables["BIDWIRE_GPU_FRACTION"] == variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.4375"
    assert variables["PYTORCH_ALLOC_CONF"] == "per_process_memory_fraction:0.4375"
    assert variables["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert gpu_variables(node(T4), ((0, 1),), {})["BIDWIRE_GPU_FRACTION"] == "0.0005"


def test_a_unified_cards_fraction_is_of_the_whole_machine():
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    variables = gpu_variables(node(Device("GB10", GIB, unified=True)), ((0, 500),), {})
    assert float(variables["BIDWIRE_GPU_FRACTION"]) == pytest.approx(GIB / 4 / whole, abs=1e-4)


@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "TF_FORCE_GPU_ALLOW_GROWTH"),
    ],
)
def test_a_jobs_own_setting_stands(own, left_out):
    usual, given = (gpu_variables(node(T4), ((0, 500),), env) for env in ({}, {own: "x"}))
    assert usual.keys() - given.keys() == {left_out}


@pytest.mark.parametrize(
    "wanted", ["MIG", "A100 MIG", "1g.5gb", "A100 1g.5gb", "a100-mig-1g.5gb", SLICE.model]
)
def test_a_slice_is_had_by_naming_it(wanted):
    assert model_matches(wanted, SLICE.model)
    assert not model_matches(wanted, "NVIDIA A100-SXM4-40GB")


@pytest.mark.parametrize("wanted", ["A100", "NVIDIA", "A100-SXM4-40GB", "5gb", "H100 MIG", "A100 3g.20gb"])
def test_a_slice_does_not_pass_for_anything_else(wanted):
    assert not model_matches(wanted, SLICE.model)


def test_slices_do_not_pass_for_several_gpus():
    assert share_of(SLICE, Resources(gpu_milli=1000)) == 1000
    assert "only MIG slices" in _gpu_lack(Resources(gpu_milli=2000), node(SLICE, SLICE).hardware)


def test_all_of_a_tasks_processes_count_and_no_one_elses():
    shares, owners = {1: 250, 2: 250, 3: 250}, {10: 1, 11: 1, 20: 2, 30: 3, 99: None}
    sizes = {10: 3 * GIB, 11: 2 * GIB, 20: 4 * GIB, 30: None, 98: 5 * GIB, 99: 5 * GIB}
    assert over_their_share(T4, shares, sizes, owners) == {
        1: "out of GPU memory: the task held 5GiB of a shared Tesla T4, and its share of 0.25 is 4GiB;"
        " ask for --gpu-memory 5632MiB or --gpu 0.35"
    }
    assert over_their_share(Device("unknown"), shares, sizes, owners) == {}
    assert over_their_share(T4, shares, {10: 15 * GIB}, owners)[1].endswith("ask for --gpu 1")

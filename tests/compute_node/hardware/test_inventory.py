import ctypes
import os
import threading
import time

import msgspec
import pynvml
import pytest

from bidwire_node.hardware.gpus import health, nvml, outside, poll
from bidwire_node.hardware.gpus.record import write_record
from bidwire_node.hardware.gpus.variables import gpu_variables
from bidwire_node.hardware.gpus.xids import listen
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.settings import NodeSettings, node_settings
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.node_info import JobLimits, NodeInfo
from bidwire_shared.model.resources import Device, Hardware
from bidwire_shared.wire import encode
from tests.cluster import until
from tests.compute_node.hardware.fake_nvml import MIB, Card, Library

GIB = 2**30
IDLE = frozenset()


@pytest.fixture
def hardware_of(monkeypatch, tmp_path):
    def hardware(cards, visible=None, flags=None, in_container=False, **driver):
        monkeypatch.setattr(outside, "sees_host_pids", lambda: not in_container)
        library = Library(cards, **driver)
        monkeypatch.setattr(ctypes, "CDLL", {"libnvidia-ml.so.1": library}.__getitem__)
        monkeypatch.setattr(pynvml, "nvmlLib", library)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return HardwareInventory(node_settings(tmp_path, **flags or {}))

    return hardware


def three_cards():
    return [Card("GPU-aa11"), Card("GPU-aa22"), Card("GPU-bb33")]


def split_card():
    instances = {
        0: Card("MIG-one", "NVIDIA A100 MIG 1g.10gb", 10 * GIB),
        4: Card("MIG-two", "NVIDIA A100 MIG 3g.40gb", 40 * GIB),
    }
    return Card("GPU-split", "NVIDIA A100", instances=instances)


def test_flags_override_capacity_and_cap_one_task(tmp_path):
    flags = {"cpu": "8", "memory": "32GiB", "disk": "1TB", "gpus": ["2xT4:16GiB"], "max_job_cpu": "2"}
    hardware = HardwareInventory(node_settings(tmp_path, name="a", pool="p", max_job_gpu="4", **flags))
    info = hardware.info
    assert info.hardware == Hardware(8000, 32 * GIB, 10**12, (Device("T4", 16 * GIB),) * 2)
    assert info.job_limits == JobLimits(2000, 32 * GIB, 10**12, 2000)
    assert msgspec.msgpack.decode(encode(info), type=NodeInfo) == info
    assert not hardware.detected
    assert hardware.refresh(IDLE) is info


def test_the_nodes_own_labels_win(tmp_path):
    labels = {"name": "x", "os": "x", "zone": "eu"}
    info = HardwareInventory(NodeSettings(name="a", state_dir=tmp_path, labels=labels, gpus=())).info
    assert info.labels.pop("arch")
    assert info.labels == {"name": "a", "pool": "default", "os": os.uname().sysname.lower(), "zone": "eu"}


def test_declared_ids_are_stable_and_differ_between_nodes(tmp_path):
    a, again, b = (
        HardwareInventory(node_settings(tmp_path, name=name, gpus="4xT4")).info.gpu_ids for name in "aab"
    )
    assert a == again
    assert len({*a, *b}) == 8


def test_detects_id_model_and_memory(hardware_of, warnings_said):
    hardware = hardware_of(
        [Card("GPU-a"), Card("GPU-b", "NVIDIA GB10", total=None)], flags={"memory": "8GiB"}
    )
    assert hardware.info.gpu_ids == ("GPU-a", "GPU-b")
    assert hardware.info.hardware.gpus == (
        Device("Tesla T4", 16 * GIB),
        Device("NVIDIA GB10", 8 * GIB, unified=True),
    )
    assert hardware.detected
    assert hardware.refresh(IDLE).withheld_gpus == {}
    assert warnings_said == []


def test_mig_instances_stand_in_for_their_card(hardware_of):
    card = split_card()
    hardware = hardware_of([card, Card("GPU-empty", instances={}), Card("GPU-whole")])
    assert hardware.info.gpu_ids == ("MIG-one", "MIG-two", "GPU-whole")
    assert hardware.info.hardware.gpus[1] == Device("NVIDIA A100 MIG 3g.40gb", 40 * GIB)
    card.instances[4].compute = {7: GIB}
    assert list(hardware.refresh(IDLE).withheld_gpus) == [1]


def test_no_driver_means_no_gpus_and_no_word(monkeypatch, tmp_path, warnings_said):
    def absent(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", absent)
    hardware = HardwareInventory(node_settings(tmp_path))
    assert (hardware.info.hardware.gpus, hardware.detected, warnings_said) == ((), [], [])


def test_a_broken_driver_is_said_once(hardware_of, warnings_said):
    hardware = hardware_of(three_cards(), init_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert hardware.refresh(IDLE).hardware.gpus == ()
    assert len(warnings_said) == 1
    assert "version mismatch" in warnings_said[0]


@pytest.mark.parametrize("visible", [None, "0,1,2", "GPU-aa11,GPU-aa22,GPU-bb33"])
def test_a_card_broken_at_the_start_leaves_the_others_their_indices(hardware_of, warnings_said, visible):
    cards = three_cards()
    cards[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    hardware = hardware_of(cards, visible)
    hardware.refresh(IDLE)
    info = hardware.refresh(IDLE)
    assert info.gpu_ids[::2] == ("GPU-aa11", "GPU-bb33")
    assert list(info.withheld_gpus) == [1]
    assert len(warnings_said) == 1
    assert "GPU is lost" in warnings_said[0]


def test_a_card_that_breaks_under_a_task_is_withheld_until_it_recovers(hardware_of, warnings_said):
    cards = three_cards()
    hardware = hardware_of(cards)
    cards[2].error = pynvml.NVML_ERROR_GPU_IS_LOST
    broken = hardware.refresh(frozenset({2}))
    assert "GPU is lost" in broken.withheld_gpus[2]
    assert hardware.refresh(IDLE) is broken
    cards[2].error = 0
    assert hardware.refresh(IDLE).withheld_gpus == {}
    assert len(warnings_said) == 1


def test_cards_kept_from_this_process_are_not_counted(hardware_of, warnings_said):
    cards = three_cards()
    cards[0].error = pynvml.NVML_ERROR_NO_PERMISSION
    assert hardware_of(cards, "0").info.gpu_ids == ("GPU-aa22",)
    assert warnings_said == []


@pytest.mark.parametrize(
    ("use", "withheld"),
    [
        ({"compute": {9: 300 * MIB}}, True),
        ({"compute": {9: None}}, True),
        ({"unlisted": 15 * GIB}, False),
        ({"graphics": {9: 6 * GIB}}, True),
        ({"graphics": {9: 3 * GIB}}, False),
        ({"graphics": {9: 200 * MIB}, "compute": {9: 200 * MIB}}, False),
        ({"compute": {9: 30 * MIB}}, False),
    ],
    ids=["cuda", "size unknown", "pages left over", "game", "display", "browser", "idle MPS server"],
)
def test_outside_use_withholds_a_card_while_it_lasts(hardware_of, use, withheld):
    card = Card("GPU-a", **use)
    hardware = hardware_of([Card("GPU-idle"), card])
    assert list(hardware.info.withheld_gpus) == [1] * withheld
    assert hardware.refresh(IDLE) is hardware.info
    card.compute, card.graphics, card.unlisted = {}, {}, 0
    assert hardware.refresh(IDLE).withheld_gpus == {}


def test_a_tasks_own_use_is_no_outsiders_after_a_restart(hardware_of, warnings_said):
    hardware = hardware_of([Card("GPU-a", compute={9: 8 * GIB})])
    assert hardware.refresh(frozenset({0})).withheld_gpus == {}
    assert warnings_said == []


def test_an_old_driver_still_shows_outside_use(hardware_of):
    lacks = ("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMigMode", "nvmlDeviceGetComputeRunningProcesses_v3")
    hardware = hardware_of([Card("GPU-a"), Card("GPU-b", compute={9: 8 * GIB})], lacks=lacks)
    assert list(hardware.refresh(IDLE).withheld_gpus) == [1]


def test_a_card_is_not_broken_because_its_driver_fails_the_newer_question_on_memory(hardware_of, monkeypatch):
    monkeypatch.setattr(Library, "nvmlDeviceGetMemoryInfo_v2", lambda *_: pynvml.NVML_ERROR_UNKNOWN)
    monkeypatch.setattr("tests.compute_node.hardware.fake_nvml.RESERVED", 300 * MIB)
    hardware = hardware_of([Card("GPU-a"), Card("GPU-b", unlisted=8 * GIB)], in_container=True)
    assert list(hardware.refresh(IDLE).withheld_gpus) == [1]


@pytest.mark.parametrize(
    ("visible", "ids", "warned"),
    [
        ("2, 0", ["GPU-aa11", "GPU-bb33"], False),
        ("GPU-aa22", ["GPU-aa22"], False),
        ("GPU-BB,1,1", ["GPU-aa22", "GPU-bb33"], False),
        ("", [], False),
        ("0,-1,1", ["GPU-aa11"], False),
        ("0,7,1", ["GPU-aa11"], True),
        ("GPU-aa", [], True),
    ],
)
def test_an_inherited_cuda_visible_devices_is_honoured(hardware_of, warnings_said, visible, ids, warned):
    assert list(hardware_of(three_cards(), visible).info.gpu_ids) == ids
    assert len(warnings_said) == warned


@pytest.mark.parametrize(("visible", "ids"), [("MIG-t", ("MIG-two",)), ("GPU-split", ("MIG-one", "MIG-two"))])
def test_cuda_visible_devices_names_mig_instances(hardware_of, visible, ids):
    assert hardware_of([split_card(), Card("GPU-b")], visible).info.gpu_ids == ids


def test_indices_among_unequal_cards_get_a_warning(hardware_of, warnings_said):
    assert hardware_of([Card("GPU-a"), Card("GPU-b", "NVIDIA A10")], "1").info.gpu_ids == ("GPU-b",)
    assert "PCI_BUS_ID" in warnings_said[0]


@pytest.mark.parametrize(
    ("use", "allowed", "in_container", "withheld"),
    [
        ({"unlisted": 5 * GIB}, None, True, True),
        ({"unlisted": 2 * GIB}, None, True, False),
        ({"unlisted": 5 * GIB}, "6GiB", True, False),
        ({"compute": {9: 3 * GIB}}, "4GiB", False, False),
        ({"compute": {8: 2 * GIB, 9: 3 * GIB}}, "4GiB", False, True),
        ({"compute": {9: None}, "unlisted": 5 * GIB}, "4GiB", False, True),
        ({"compute": {9: 15 * GIB}}, "any", False, False),
        ({"graphics": {9: 400 * MIB}}, "0", False, True),
    ],
)
def test_the_owner_may_say_how_much_outside_use_is_fine(hardware_of, use, allowed, in_container, withheld):
    flags = {"allow_outside_gpu_use": allowed}
    reasons = hardware_of([Card("GPU-a", **use)], flags=flags, in_container=in_container).info.withheld_gpus
    assert ["--allow-outside-gpu-use" in reason for reason in reasons.values()] == [True] * withheld


def test_compute_modes_are_followed_as_they_change(hardware_of):
    cards = three_cards()
    hardware = hardware_of(cards)
    cards[0].mode, cards[1].mode = (
        pynvml.NVML_COMPUTEMODE_PROHIBITED,
        pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
    info = hardware.refresh(IDLE)
    assert list(info.withheld_gpus) == [0] and "PROHIBITED" in info.withheld_gpus[0]
    assert [device.exclusive for device in info.hardware.gpus] == [False, True, False]


def told(hardware):
    """Each device's CUDA_VISIBLE_DEVICES."""
    info = hardware.refresh(IDLE)
    every = range(len(info.gpu_ids))
    return [gpu_variables(info, ((device, 1000),), {})["CUDA_VISIBLE_DEVICES"] for device in every]


def test_indices_count_all_cards_that_cuda_can_open_in_the_order_of_their_addresses(hardware_of):
    assert told(hardware_of(three_cards(), "2,1")) == ["1", "2"]
    assert told(hardware_of([Card("GPU-a", bus=9), Card("GPU-b", bus=3)])) == ["1", "0"]
    assert told(hardware_of([Card("GPU-x", error=pynvml.NVML_ERROR_NO_PERMISSION), Card("GPU-b")])) == ["0"]


def test_uuids_stay_beside_mig_and_behind_a_broken_card(hardware_of):
    assert told(hardware_of([Card("GPU-a"), split_card()])) == ["GPU-a", "MIG-one", "MIG-two"]
    cards = three_cards()
    hardware = hardware_of(cards)
    hardware.failed(1, "Xid 48")
    assert told(hardware) == ["0", "1", "2"]
    cards[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert told(hardware)[::2] == told(hardware_of(cards))[::2] == ["0", "GPU-bb33"]


def test_a_broken_card_that_is_not_ours_also_leaves_uuids_behind_it(hardware_of):
    cards = three_cards()
    hardware = hardware_of(cards, "2")
    assert told(hardware) == ["2"]
    cards[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert told(hardware) == ["GPU-bb33"]
    assert hardware.info.withheld_gpus == {}


def test_declared_gpus_get_no_index_where_it_could_be_a_real_cards(hardware_of):
    hardware = hardware_of(three_cards(), flags={"gpus": "2xT4"})
    assert told(hardware) == list(hardware.info.gpu_ids)


@pytest.mark.parametrize(
    ("state", "fatal"),
    [
        ({"ecc_errors": 1}, True),
        ({"recovery_action": pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET}, True),
        ({"recovery_action": pynvml.NVML_GPU_RECOVERY_ACTION_BUS_RESET}, True),
        ({"recovery_action": pynvml.NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT}, True),
        ({"recovery_action": pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET}, False),
        ({"remapping": (1, 0)}, False),
        ({"remapping": (0, 1)}, False),
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, True),
        ({"error": pynvml.NVML_ERROR_UNKNOWN}, False),
    ],
    ids=str,
)
def test_polling_finds_a_fault_and_a_reset_ends_it(hardware_of, monkeypatch, state, fatal):
    sound = {"ecc_errors": 0, "recovery_action": 0, "remapping": (0, 0), "error": 0}
    card = Card("GPU-a", **sound)
    hardware = hardware_of([card])
    assert hardware.info.withheld_gpus == {}
    vars(card).update(state)
    assert list(hardware.refresh(frozenset({0})).withheld_gpus) == [0]
    assert hardware.faults[0].fatal == fatal
    later = time.monotonic() + health.REST_S + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert list(hardware.refresh(IDLE).withheld_gpus) == [0]
    vars(card).update(sound)
    assert hardware.refresh(IDLE).withheld_gpus == {}


def test_a_card_rests_after_an_xid_across_restarts_and_longer_each_time(hardware_of, monkeypatch, tmp_path):
    now, flags = [1000.0], {"state_dir": tmp_path}
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    hardware = hardware_of([Card("GPU-a")], flags=flags)
    for rest_s in health.REST_S, 4 * health.REST_S:
        hardware.failed(0, "Xid 74")
        write_record(tmp_path, hardware.record)
        hardware = hardware_of([Card("GPU-a")], flags=flags)
        now[0] += rest_s - 1
        assert "Xid 74" in hardware.refresh(IDLE).withheld_gpus[0]
        now[0] += 2
        assert hardware.refresh(IDLE).withheld_gpus == {}


def test_a_reboot_ends_a_rest_and_a_newer_record_is_refused(hardware_of, tmp_path):
    flags = {"state_dir": tmp_path}
    hardware = hardware_of([Card("GPU-a")], flags=flags)
    hardware.failed(0, "Xid 79")
    hardware.record.boot = "an earlier one"
    write_record(tmp_path, hardware.record)
    assert hardware_of([Card("GPU-a")], flags=flags).info.withheld_gpus == {}
    (tmp_path / "gpus.json").write_text('{"version": 2}')
    with pytest.raises(ClusterError, match="newer Bidwire"):
        hardware_of([Card("GPU-a")], flags=flags)


def test_a_card_that_hangs_holds_up_no_other(hardware_of, monkeypatch):
    cards = three_cards()
    hardware = hardware_of(cards)
    monkeypatch.setattr(poll, "HUNG_S", 0.5)
    monkeypatch.setattr(nvml, "_START_S", 1.0)
    cards[0].hangs, cards[2].compute = True, {9: GIB}
    try:
        until(lambda: list(hardware.refresh(IDLE).withheld_gpus) == [0, 2])
        assert "does not answer" in hardware.info.withheld_gpus[0]
        assert "as the node started" in hardware_of(cards).info.withheld_gpus[0]
    finally:
        cards[0].hangs = False
    until(lambda: list(hardware.refresh(IDLE).withheld_gpus) == [2])


def test_only_fatal_xids_are_heard_and_only_for_their_own_mig_instance(hardware_of):
    whole, split = Card("GPU-a"), split_card()
    gpus, heard, stop = hardware_of([whole, split]).detected, [], threading.Event()
    thread = threading.Thread(target=listen, args=(gpus, lambda *error: heard.append(error), stop))
    thread.start()
    try:
        until(lambda: len(pynvml.nvmlLib.told) == 2)
        for number in 13, 31, 43, 45, 68, 109, 63, 92, 79:
            whole.xid(number)
        whole.events.append((pynvml.nvmlEventTypeDoubleBitEccError, 0, 0))
        split.xid(94, instance=4)
        split.xid(119)
        until(lambda: (2, "Xid 119") in heard)
    finally:
        stop.set()
        thread.join()
    assert heard == [(0, "Xid 79"), (0, "an ECC error"), (2, "Xid 94"), (1, "Xid 119"), (2, "Xid 119")]


def test_declared_gpus_get_indices_on_a_machine_without_real_ones(monkeypatch, tmp_path):
    monkeypatch.setattr("bidwire_node.hardware.inventory._has_nvml", lambda: False)
    monkeypatch.setattr("bidwire_node.hardware.inventory._GPU_DEVICE_FILES", ())
    assert told(HardwareInventory(node_settings(tmp_path, gpus="2xT4"))) == ["0", "1"]


def test_a_card_whose_driver_garbles_its_name_is_offered(hardware_of):
    hardware = hardware_of([Card("GPU-aa11", os.fsdecode(b"\xf8\x95"))])
    assert [gpu.model for gpu in hardware.info.hardware.gpus] == ["unknown"]

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_requester.autoscale.decider import Facts, decide, state_of
from bidwire_requester.autoscale.packing import Packing
from bidwire_requester.config.settings import Autoscale
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources, fits, usable_devices, whole_room

NOW = 1000.0
JOINED = {"heard_at": NOW, "connected": True}
KINDS = {
    "asked": {"stage": "asked"},
    "absent": {"stage": "absent"},
    "pending": {"stage": "pending"},
    "starting": {"since": NOW - 200},
    "overdue": {"since": NOW - 201},
    "dud": {"since": NOW - 500},
    "busy": JOINED | {"working": True, "worked_at": NOW},
    "idle": JOINED | {"worked_at": NOW - 99},
    "long_idle": JOINED | {"worked_at": NOW - 100},
    "longest_idle": JOINED,
    "silent": {"heard_at": NOW - 299},
    "long_silent": {"heard_at": NOW - 300},
    "silent_with_tasks": {"heard_at": 0.0, "working": True},
    "stopped": {"stage": "stopped"},
    "reclaimed": JOINED | {"stage": "stopped", "working": True},
    "joined_unnamed": JOINED | {"stage": "absent", "worked_at": NOW},
}
STOPPED, IDLE, SILENT = "it has stopped", "idle for 1m40s", "disconnected for 5m"
DUD, UNNEEDED = "its agent never connected", "its launch did not go through, and it is no longer needed"


def settings(least=0, most=8):
    times = {"max_idle_s": 100, "max_starting_s": 200, "max_disconnected_s": 300}
    return Autoscale(provider="", node=NodeInfo("-", Hardware(0, 0, 0)), min=least, max=most, **times)


def instances(kinds):
    """Oldest first, each named by its place."""
    return [Facts(str(place), place, **KINDS[kind]) for place, kind in enumerate(kinds.split())]


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        ("asked", "launching"),
        ("absent", "launching"),
        ("pending", "pending"),
        ("starting", "starting"),
        ("overdue", "disconnected"),
        ("busy", "busy"),
        ("idle", "idle"),
        ("silent", "disconnected"),
        ("silent_with_tasks", "disconnected"),
        ("stopped", "stopped"),
        ("reclaimed", "stopped"),
        ("joined_unnamed", "idle"),
    ],
)
def test_each_state(kind, state):
    assert state_of(instances(kind)[0], settings(), NOW)[0] == state


@pytest.mark.parametrize(
    ("kinds", "wanted", "least", "most", "launch"),
    [
        ("", 0, 0, 8, 0),
        ("", 3, 0, 8, 3),
        ("busy busy", 3, 0, 8, 3),
        ("starting pending asked", 5, 0, 8, 2),
        ("starting starting", 1, 0, 8, 0),
        ("overdue silent", 1, 0, 8, 1),
        ("", 0, 2, 8, 2),
        ("", 1, 2, 8, 2),
        ("", 3, 2, 8, 3),
        ("busy starting", 0, 3, 8, 1),
        ("stopped long_silent busy", 0, 2, 8, 1),
        ("", 9, 0, 8, 8),
        ("busy silent pending", 9, 0, 4, 1),
        ("busy busy", 9, 0, 2, 0),
        ("busy busy busy", 9, 0, 2, 0),
        ("stopped busy", 9, 2, 2, 0),
        ("", 9, 0, 0, 0),
    ],
)
def test_the_launch_formula(kinds, wanted, least, most, launch):
    assert decide(settings(least, most), instances(kinds), wanted, NOW).launch == launch


def test_instances_that_are_still_being_terminated_count_against_the_maximum():
    assert decide(settings(most=3), instances("busy"), 9, NOW, going=1).launch == 1


@pytest.mark.parametrize(
    ("kinds", "wanted", "least", "expected"),
    [
        ("asked pending starting overdue busy idle silent silent_with_tasks", 0, 0, []),
        ("long_idle long_silent dud stopped", 0, 0, [(3, STOPPED), (2, DUD), (1, SILENT), (0, IDLE)]),
        ("stopped long_silent reclaimed", 0, 3, [(2, STOPPED), (0, STOPPED), (1, SILENT)]),
        ("long_idle longest_idle long_idle", 0, 2, [(1, IDLE)]),
        ("long_idle long_idle busy", 0, 1, [(1, IDLE), (0, IDLE)]),
        ("long_idle stopped long_silent", 0, 1, [(1, STOPPED), (2, SILENT)]),
        ("absent absent starting", 2, 0, [(1, UNNEEDED)]),
        ("absent absent", 0, 1, [(1, UNNEEDED)]),
        ("absent joined_unnamed", 1, 0, []),
    ],
)
def test_each_reason_to_terminate_in_order(kinds, wanted, least, expected):
    decision = decide(settings(least), instances(kinds), wanted, NOW)
    assert [(int(node), reason) for node, reason in decision.terminate.items()] == expected


@pytest.mark.parametrize("most", range(7))
def test_above_the_maximum_go_pending_then_idle_then_disconnected_then_the_newest(most):
    terminate = decide(
        settings(most=most), instances("pending idle silent busy starting busy"), 0, NOW
    ).terminate
    assert "".join(terminate) == "012543"[: 6 - most]
    assert set(terminate.values()) <= {f"the pool is above its maximum of {most}"}


def test_those_that_go_for_another_reason_bring_the_pool_down_first():
    assert decide(settings(most=2), instances("pending stopped busy"), 0, NOW).terminate == {"1": STOPPED}


HARDWARE = Hardware(8000, 32 << 30, 0, (Device("T4", 16 << 30),) * 2)
NEEDS = st.builds(
    Resources,
    cpu_milli=st.sampled_from([500, 1000, 3000, 8000]),
    memory_bytes=st.sampled_from([0, 5 << 30, 20 << 30]),
    gpu_milli=st.sampled_from([0, 0, 300, 600, 1000, 2000]),
    gpu_memory_bytes=st.sampled_from([0, 0, 7 << 30]),
)


@given(st.lists(st.tuples(NEEDS, st.integers(1, 12)), max_size=6), st.integers(0, 30))
def test_packing_counts_agree_with_placing_tasks_one_by_one(shapes, most):
    rooms, left, packing = [], Counter(), Packing(HARDWARE, whole_room(HARDWARE))
    for place, (need, count) in enumerate(shapes):
        for _ in range(count):
            if len(rooms) < most and not any(fits(HARDWARE, room, need) for room in rooms):
                rooms.append(whole_room(HARDWARE))
            at = next((at for at, room in enumerate(rooms) if fits(HARDWARE, room, need)), None)
            if at is None:
                left[place] += 1
            else:
                room = rooms[at]
                devices = sorted(
                    usable_devices(HARDWARE, room, need), key=lambda pair: room.gpu_milli[pair[0]]
                )
                rooms[at] = room.take(need, tuple(devices[: need.gpu_count]))
        assert (packing.add(need, count, most), packing.nodes) == (left[place], len(rooms))


def test_a_million_tasks_are_packed_by_arithmetic():
    packing = Packing(HARDWARE, whole_room(HARDWARE))
    assert (packing.add(Resources(3000), 10**6 + 1, 10**9), packing.nodes) == (0, 500_001)

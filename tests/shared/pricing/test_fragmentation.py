import json

import pytest

from bidwire.simulator.policies.measures import Lookahead, Skyline
from bidwire_shared.model.resources import Device, Hardware, Resources, Room
from bidwire_shared.pricing.mix import Mix, TaskSize, mix_of
from bidwire_shared.pricing.pricer import Pricer
from tests.places import DATA

VECTORS = DATA / "vectors/fragmentation.json"
TWO = Hardware(64_000, 0, 0, (Device("T4"),) * 2)


@pytest.fixture(scope="module")
def cases():
    if not VECTORS.exists():
        pytest.skip(f"the paper's vectors are not at {VECTORS}")
    vectors = json.loads(VECTORS.read_text())

    def shape(item):
        models = tuple(filter(None, item["gpu_spec"].split("|")))
        gpu = item["num_gpu"] * item["gpu_milli"]
        return TaskSize(Resources(item["cpu_milli"], gpu_milli=gpu, gpu_models=models), item["weight"])

    return [
        (
            Mix(shapes=tuple(map(shape, vectors["mixes"][case["mix"]]))),
            Hardware(128_000, 0, 0, (Device(case["model"]),) * len(case["gpu_milli_free"])),
            Room(case["cpu_milli_free"], 0, 0, tuple(case["gpu_milli_free"])),
            case,
        )
        for case in vectors["cases"]
    ]


def test_classes_match_the_papers_code(cases):
    assert len(cases) == 160
    for mix, hardware, room, case in cases:
        assert Pricer(mix).classes(hardware, room) == pytest.approx(case["classes"], abs=0.01)
        assert Pricer(mix).fragmentation(hardware, room) == pytest.approx(case["fragmentation"], abs=0.01)


def test_lookahead_matches_the_papers_code(cases):
    given = [case for case in cases if "lookahead" in case[3]]
    assert given
    for mix, hardware, room, case in given:
        waste = Lookahead(mix).waste(hardware, room.cpu_milli, room.gpu_milli)
        assert waste == pytest.approx(case["lookahead"], abs=0.01)


@pytest.mark.parametrize(
    ("need", "expected"),
    [
        (Resources(1000), {"xl_satisfied": 1300}),
        (Resources(9000), {"xr_lack_cpu": 1300}),
        (Resources(gpu_milli=500, gpu_models=("A100",)), {"no_access": 1300}),
        (Resources(1000, gpu_milli=2000), {"q2_lack_gpu": 1300}),
        (Resources(9000, gpu_milli=2000), {"q1_lack_both": 1300}),
        (Resources(1000, gpu_milli=500), {"q3_satisfied": 1000, "q2_lack_gpu": 300}),
        (Resources(9000, gpu_milli=500), {"q4_lack_cpu": 1300}),
    ],
)
def test_each_shape_puts_the_free_gpu_in_its_class(need, expected):
    classes = Pricer(mix_of({need: 1}, {})).classes(TWO, Room(8000, 0, 0, (300, 1000)))
    assert {name: milli for name, milli in classes.items() if milli} == expected


def test_only_the_other_models_of_a_mixed_node_are_out_of_reach():
    node = Hardware(8000, 0, 0, (Device("T4"), Device("A100"), Device("A100")))
    pricer = Pricer(mix_of({Resources(gpu_milli=500, gpu_models=("A100",)): 1}, {}))
    classes = pricer.classes(node, Room(8000, 0, 0, (700, 1000, -200)))
    assert (classes["no_access"], classes["q3_satisfied"], sum(classes.values())) == (700, 1000, 1700)


def test_nothing_is_fragmented_before_any_job_is_known():
    assert Pricer(Mix()).fragmentation(TWO, Room(0, 0, 0, (300, 1000))) == 0


def test_skyline_counts_a_node_only_when_no_smallest_shape_fits():
    needs = [Resources(1000, gpu_milli=800), Resources(4000, gpu_milli=200), Resources(8000, gpu_milli=900)]
    skyline = Skyline(mix_of(dict.fromkeys(needs, 1), {}))
    states = [(1000, (800, 0)), (4000, (200, 0)), (3000, (700, 100))]
    assert [skyline.waste(TWO, *state) for state in states] == [0, 0, 800]


def test_lookahead_follows_the_arrivals_until_one_does_not_fit():
    lookahead = Lookahead(mix_of({Resources(gpu_milli=300): 1, Resources(gpu_milli=1000): 1}, {}))
    assert lookahead.waste(TWO, 64_000, (700, 0)) == 700 / 2 + 400 / 4 + 100 / 4
    assert Lookahead(mix_of({Resources(0): 1}, {})).waste(TWO, 0, (1000, 1000)) == 0

"""Which volume each request gets."""

import itertools
import random

import pytest
from msgspec.structs import replace

from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.volumes import KINDS, MAX_VOLUMES, Volume, VolumeRequest, fit_on, pick_volumes


def picks(volumes, *wanted):
    return pick_volumes(
        tuple(Volume(*each) for each in volumes), tuple(VolumeRequest("", *w) for w in wanted)
    )


@pytest.mark.parametrize(
    ("volumes", "wanted", "expected"),
    [
        ([("shared", 100), ("shared", 200, 160), ("shared", 20)], [(30,)], (1,)),
        ([("ssd", 300), ("hdd", 100), ("ssd", 200), ("ssd", 50)], [(60, "ssd")], (2,)),
        ([("ssd", 300), ("ssd", 100)], [(10, "ssd"), (10, "ssd")], (1, 0)),
        ([("ssd", 300)], [(10, "ssd"), (10, "ssd")], None),
        ([("ssd", 300, 300)], [(10, "ssd")], None),
        ([("ssd", 300), ("hdd", 300)], [(10,)], None),
        ([("shared", 50), ("shared", 50)], [(60,)], None),
        # The tightest place for the 40 would leave none for a 30.
        ([("shared", 60), ("shared", 70)], [(30,), (40,), (30,), (25,)], (1, 1, 0, 0)),
        ([("shared", 60), ("shared", 65)], [(30,), (40,), (30,), (25,)], (0, 1, 0, 1)),
    ],
)
def test_a_request_gets_the_tightest_volume_of_its_kind(volumes, wanted, expected):
    assert picks(volumes, *wanted) == expected


def test_it_finds_a_way_whenever_there_is_one():
    rng = random.Random(0)
    for _ in range(300):
        kinds = rng.choice([KINDS[:1], KINDS[:2]])
        volumes = tuple(Volume(rng.choice(kinds), rng.randint(3, 12)) for _ in range(3))
        requests = tuple(
            VolumeRequest("", rng.randint(1, 7), rng.choice(kinds)) for _ in range(rng.randint(1, 4))
        )
        ways = [
            way for way in itertools.product(range(3), repeat=len(requests)) if fit_on(volumes, requests, way)
        ]
        assert pick_volumes(volumes, requests) in (ways or [None])


def test_a_hopeless_search_ends():
    volumes = [("shared", 1000 + at) for at in range(MAX_VOLUMES // 2 - 1)]
    assert picks(volumes, *((360 + at,) for at in range(MAX_VOLUMES))) is None


def test_a_task_with_a_volume_is_never_sent_ahead_since_such_an_award_names_none():
    spec = JobSpec(("true",), inputs=(Input(target="in"),))
    assert spec.starts_quickly
    assert not replace(spec, resources=Resources(volumes=(VolumeRequest("data", 1),))).starts_quickly

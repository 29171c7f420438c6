import random
import subprocess
import sys

import msgspec
import pytest

from bidwire_shared.model.resources import Device, Hardware, Resources
from bidwire_shared.pricing.mix import MAX_SHAPES, WINDOW, Mix, MixLearner, mix_of
from bidwire_shared.pricing.share_costs import best_fillings, share_costs
from bidwire_shared.wire import MAX_AMOUNT, MAX_MESSAGE_BYTES, encode

SMALL = Hardware(16_000, 2**36, 0, (Device("T4", 2**34),) * 2)
LARGE = Hardware(96_000, 2**39, 0, (Device("A100", 5 * 2**34),) * 8)
SUPPLY = {SMALL: 12, LARGE: 1}
HALF, WHOLE = Resources(gpu_milli=500), Resources(gpu_milli=1000)


def weights(mix):
    return {shape.need: shape.weight for shape in mix.shapes}


def learn(needs, seconds_apart):
    learner, mixes = MixLearner(), []
    for number, need in enumerate(needs):
        learner.observe(need, 1)
        if learner.due(number * seconds_apart) and (mix := learner.renew(SUPPLY, number * seconds_apart)):
            mixes.append(mix)
    return mixes


def test_the_first_shapes_enter_the_mix_at_once():
    first, second = learn([WHOLE, HALF], 0)
    assert (weights(first), weights(second)) == ({WHOLE: 1}, {WHOLE: 0.5, HALF: 0.5})
    assert not MixLearner().due(0)


@pytest.mark.parametrize("seconds_apart", [0, 3600])
def test_ten_thousand_jobs_renew_the_mix_some_tens_of_times(seconds_apart):
    rng = random.Random(1)
    needs = [
        Resources(rng.randrange(1, 9) * 1000, gpu_milli=rng.choice([250, 500, 1000])) for _ in range(10_000)
    ]
    assert 20 < len(learn(needs, seconds_apart)) < 80


def test_old_submissions_are_forgotten():
    assert weights(learn([WHOLE] * 500 + [HALF] * 2 * WINDOW, 0)[-1]) == {HALF: 1}


def test_an_unchanging_stream_stops_renewing_once_little_is_unseen():
    mixes = learn([WHOLE] * 2 * WINDOW, 0)
    assert mixes == learn([WHOLE] * WINDOW, 0)
    assert len(mixes) < 25 and mixes[0].unseen > 0.9 and mixes[-1].unseen < 0.03


def test_a_huge_array_does_not_erase_the_other_jobs():
    learner = MixLearner()
    learner.observe(WHOLE, 1)
    learner.observe(HALF, 1_000_000)
    assert 0.04 < weights(learner.renew(SUPPLY, 0))[WHOLE] < 0.5


def test_too_many_shapes_are_merged_so_that_a_rare_large_one_survives():
    demand = {Resources(1000 + extra, gpu_milli=500): 2 for extra in range(2000)}
    mix = mix_of(demand | {Resources(gpu_milli=8000): 1}, SUPPLY)
    assert len(mix.shapes) <= MAX_SHAPES
    assert sum(weights(mix).values()) == pytest.approx(1)
    assert any(need.gpu_milli == 8000 for need in weights(mix))


def test_any_mix_fits_a_message_and_decodes():
    models = tuple(f"{number:x>253}" for number in range(64))
    demand = {Resources(MAX_AMOUNT - n, gpu_milli=1 + n, gpu_models=models): 1 for n in range(600)}
    mix = mix_of(demand, {Hardware(n, 0, 0, (Device(f"m{n}", n),)): 1 for n in range(500)})
    assert len(encode(mix)) < MAX_MESSAGE_BYTES / 4
    assert msgspec.msgpack.decode(encode(mix), type=Mix) == mix


def test_reach_is_the_part_of_the_gpus_that_could_serve_a_shape():
    needs = [WHOLE, Resources(gpu_milli=8000), Resources(gpu_milli=500, gpu_models=("T4",))]
    assert [shape.reach for shape in mix_of(dict.fromkeys(needs, 1), SUPPLY).shapes] == [1, 0.25, 0.75]


def test_a_share_asked_as_memory_has_a_tariff_for_each_size_of_card():
    mix = mix_of({Resources(gpu_memory_bytes=10 * 2**30): 1}, SUPPLY)
    assert {t.device.model: t.costs for t in mix.tariffs} == {"T4": ((625, 1),), "A100": ((125, 0.125),)}


def test_a_share_that_only_fills_gaps_is_free():
    assert dict(share_costs(((810, 10), (150, 1)))) == {810: 1, 150: 0}
    assert dict(share_costs(((810, 1), (150, 10)))) == pytest.approx({810: 5 / 6, 150: 1 / 6}, abs=1e-5)


def test_share_costs_are_feasible_and_no_lower_than_the_shares_themselves():
    rng = random.Random(2)
    for _ in range(10):
        demand = tuple((share, rng.random()) for share in rng.sample(range(1, 1000), 12))
        costs = dict(share_costs(demand))
        assert best_fillings(costs.items())[0][-1] <= 1.001
        assert sum((costs[share] - share / 1000) * weight for share, weight in demand) >= -1e-4


def test_a_cluster_without_gpus_never_imports_numpy():
    code = """
import sys
from bidwire_shared.pricing.mix import mix_of
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.model.resources import Hardware, Resources, whole_room
node = Hardware(4000, 0, 0)
mix = mix_of({Resources(): 1, Resources(gpu_milli=500): 1}, {node: 1})
assert Pricer(mix).quotes(Resources(), [(node, whole_room(node))])[0]
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)

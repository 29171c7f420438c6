import math
import random
from collections import Counter

import pytest

from bidwire.simulator.policies import PLACEMENTS, POLICIES, RIVALS
from bidwire.simulator.policies.fgd import typical_demand
from bidwire.simulator.policies.node_index import RivalPricer
from bidwire_shared.model.resources import Device, Hardware, Resources, Room, fits, whole_room
from bidwire_shared.pricing.mix import Mix, MixLearner, mix_of
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.pricing.quote import device_choices, gpu_part
from bidwire_shared.wire import MAX_AMOUNT

GIB = 2**30
T4, A100 = Device("Tesla T4", 16 * GIB), Device("NVIDIA A100-SXM4-80GB", 80 * GIB)
HALF, WHOLE = Resources(gpu_milli=500), Resources(gpu_milli=1000)
NEEDS = [
    Resources(),
    Resources(0),
    Resources(4000, 8 * GIB, GIB, 300),
    HALF,
    Resources(8000, 32 * GIB, gpu_milli=1000),
    Resources(gpu_milli=2000),
    Resources(gpu_milli=3000, gpu_memory_bytes=8 * GIB),
    Resources(gpu_memory_bytes=12 * GIB),
    Resources(gpu_milli=250, gpu_models=("A100",)),
]


def node(*gpus, cpus=32):
    return Hardware(cpus * 1000, 256 * GIB, 100 * GIB, gpus)


def state(hardware, *free, cpus=None):
    cpu_milli = hardware.cpu_milli if cpus is None else cpus * 1000
    return hardware, Room(
        cpu_milli, hardware.memory_bytes, hardware.disk_bytes, free or whole_room(hardware).gpu_milli
    )


def random_states(count, sizes):
    rng = random.Random(1)
    nodes = [node(*rng.choices(rng.choice([[T4], [A100], [T4, A100]]), k=size)) for size in sizes * 3]
    levels = [-200, 0, 150, 500, 750, 1000, 1000, 1000]
    return [
        state(hardware, *rng.choices(levels, k=len(hardware.gpus)), cpus=rng.choice([-1, 0, 2, 8, 32]))
        for hardware in rng.choices(nodes, k=count)
    ]


def pricer_for(mix, policy):
    return RivalPricer(mix, policy) if policy in RIVALS else Pricer(mix)


def winner(pricer, need, states, **options):
    quotes = pricer.quotes(need, states, **options)
    return min((quote.price, place) for place, quote in enumerate(quotes) if quote)[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_quote_is_valid_and_the_same_alone_as_in_any_batch(policy, learned):
    states = (
        random_states(30, [0, 1, 2, 4]) if policy == "lookahead" else random_states(90, [0, 1, 4, 8, 9, 40])
    )
    mix = mix_of(dict.fromkeys(NEEDS, 1), {hardware: 1 for hardware, _ in states}) if learned else Mix()
    together, alone = pricer_for(mix, policy), pricer_for(mix, policy)
    placement = PLACEMENTS.get(policy, "auto")
    for need in NEEDS:
        quotes = together.quotes(need, states, placement)
        assert quotes[::-1] == [alone.quotes(need, [one], placement)[0] for one in states[::-1]]
        for (hardware, room), quote in zip(states, quotes, strict=True):
            assert (quote is not None) == fits(hardware, room, need)
            if quote:
                assert math.isfinite(quote.price)
                assert quote.shares in device_choices(hardware, room.gpu_milli, gpu_part(need))
                assert room.holds(need, quote.shares) and len(dict(quote.shares)) == need.gpu_count
    assert together.quotes(HALF, []) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("policy", ["auto", "fgd"])
def test_the_largest_and_smallest_amounts_have_prices_that_can_be_sent(policy):
    huge = Hardware(MAX_AMOUNT, MAX_AMOUNT, MAX_AMOUNT, (Device("x", MAX_AMOUNT),) * 256)
    needs = [Resources(0, gpu_milli=1), Resources(1, 1, 1, 256_000), Resources(*[MAX_AMOUNT] * 3, 1000)]
    for count in (1, 2, 3):
        pricer = pricer_for(mix_of(dict.fromkeys(needs[:count], 1), {huge: 1, node(T4): 10**6}), policy)
        assert all(abs(pricer.quotes(need, [state(huge)])[0].price) < 1e15 for need in needs)


def test_half_a_gpu_fills_a_half_used_one_before_it_breaks_a_free_one():
    rng = random.Random(3)
    for _ in range(200):
        used, other = (node(*[T4] * rng.choice([1, 2, 4, 8]), cpus=rng.choice([4, 8, 64])) for _ in range(2))
        whole = Resources(rng.choice([100, 1000, 2000]), gpu_milli=1000)
        half = Resources(rng.choice([100, 1000]), gpu_milli=500)
        pricer = Pricer(mix_of({whole: rng.randint(1, 9), half: rng.randint(1, 9)}, {used: 1, other: 1}))
        last = len(used.gpus) - 1
        taken = (used, whole_room(used).take(half, ((last, 500),)))
        fresh, filled = pricer.quotes(half, [state(other), taken])
        assert filled.shares == ((last, 500),) and filled.price < fresh.price


def test_auto_pairs_shares_that_fill_a_gpu_rather_than_take_the_tightest_gap():
    hardware = node(T4, T4)
    demand = {
        Resources(gpu_milli=share): weight for share, weight in {300: 1, 450: 3, 550: 2, 1000: 2}.items()
    }
    [quote] = Pricer(mix_of(demand, {hardware: 1})).quotes(
        Resources(gpu_milli=300), [state(hardware, 500, 800)]
    )
    assert quote.shares == ((1, 300),)


def test_auto_keeps_a_model_for_the_jobs_that_insist_on_it():
    states = [state(node(A100, A100)), state(node(T4, T4))]
    for wanted, spared in (("A100", 0), ("T4", 1)):
        demand = {WHOLE: 2, Resources(gpu_milli=1000, gpu_models=(wanted,)): 1}
        assert winner(Pricer(mix_of(demand, {h: 5 for h, _ in states})), WHOLE, states) != spared


def test_auto_keeps_the_only_large_node_for_large_jobs():
    large, small = node(*[T4] * 8, cpus=96), node(T4, T4, cpus=24)
    pricer = Pricer(mix_of({WHOLE: 50, Resources(gpu_milli=8000): 1}, {large: 1, small: 20}))
    assert winner(pricer, WHOLE, [state(large), state(small)]) == 1


def test_auto_keeps_free_gpus_together_once_tasks_want_several():
    hardware, small = node(*[T4] * 8, cpus=96), Resources(12_000, gpu_milli=1000)
    states = [state(hardware, 0, *[1000] * 7, cpus=92), state(hardware, *[0] * 5, *[1000] * 3, cpus=22)]
    singles = {small: 25, Resources(4000, gpu_milli=1000): 25}
    assert winner(Pricer(mix_of(singles, {hardware: 10})), small, states) == 0
    with_large = singles | {Resources(64_000, gpu_milli=8000): 1}
    assert winner(Pricer(mix_of(with_large, {hardware: 10})), small, states) == 1


def after_seeing(needs, nodes):
    learner = MixLearner()
    for need in needs:
        learner.observe(need, 1)
    return Pricer(learner.renew(Counter(nodes), 0))


def test_auto_keeps_the_largest_node_whole_before_any_task_has_asked_for_it():
    large, small = node(*[T4] * 8, cpus=96), node(T4, T4, cpus=16)
    # It would use the large node's CPU far better, and a node without GPUs has no say in what is large.
    task = Resources(12_000, gpu_milli=1000)
    pricer = after_seeing([task], [large, small, small, node(cpus=512)])
    assert winner(pricer, task, [state(large), state(small)]) == 1


def test_jobs_that_name_the_common_model_keep_others_off_it_and_not_off_a_rare_one():
    common, rare = node(*[A100] * 4), node(*[T4] * 4)
    picky = Resources(WHOLE.cpu_milli, gpu_milli=1000, gpu_models=("A100",))
    pricer = after_seeing([WHOLE, WHOLE, picky] * 500, [rare, *[common] * 3])
    assert winner(pricer, WHOLE, [state(common), state(rare)]) == 1


def test_auto_spares_a_rare_model_until_many_jobs_have_not_asked_for_it():
    rare, common = node(*[A100] * 4), node(*[T4] * 4)

    def surcharge(jobs):
        pricer = after_seeing([WHOLE] * jobs, [rare, *[common] * 3])
        dear, cheap = pricer.quotes(WHOLE, [state(rare), state(common)])
        return dear.price - cheap.price

    assert surcharge(5) > 1000 and 0 < surcharge(4000) < 20


def test_auto_does_not_strand_gpus_without_cpu():
    hardware, greedy = node(T4, T4), Resources(8000, gpu_milli=1000)
    pricer = Pricer(mix_of({greedy: 1, Resources(4000, gpu_milli=1000): 1}, {hardware: 2}))
    assert winner(pricer, greedy, [state(hardware, cpus=8), state(hardware, cpus=16)]) == 1


def test_a_task_without_gpus_prefers_a_node_without_them_however_many_siblings_it_has():
    states = [state(node(T4), 0), state(node())]
    pricer = Pricer(mix_of({WHOLE: 1}, {hardware: 1 for hardware, _ in states}))
    assert winner(pricer, Resources(), states, siblings=1000) == 1
    assert [pricer.counts_siblings("auto", hardware) for hardware, _ in states] == [False, True]
    assert pricer.counts_siblings("spread", node(T4))


def test_gpu_memory_takes_a_different_share_of_each_card():
    quotes = Pricer(Mix()).quotes(
        Resources(gpu_memory_bytes=20 * GIB), [state(node(T4, A100)), state(node(T4))]
    )
    assert [quote and quote.shares for quote in quotes] == [((1, 250),), None]


@pytest.mark.parametrize("policy", ["auto", "best-fit"])
def test_several_gpus_are_of_one_kind_where_the_node_allows(policy):
    mixed = state(node(T4, A100, A100))
    shares = [
        pricer_for(Mix(), policy).quotes(Resources(gpu_milli=n), [mixed])[0].shares for n in (2000, 3000)
    ]
    assert [list(dict(one)) for one in shares] == [[1, 2], [0, 1, 2]]


@pytest.mark.parametrize(
    ("placement", "place", "device"), [("spread", 0, 1), ("binpack", 1, 0), ("balanced", 1, 0)]
)
def test_a_jobs_placement_picks_the_node_and_the_device(placement, place, device):
    states = [state(node(T4, T4), 600, 1000), state(node(T4, T4), 600, 700)]
    assert winner(Pricer(Mix()), HALF, states, placement=placement, lead="gpu") == place
    assert Pricer(Mix()).quotes(HALF, states, placement)[place].shares == ((device, 500),)


def test_fgd_bids_the_papers_score_of_the_least_rise_in_fragmentation():
    states = random_states(60, [1, 4, 8])
    pricer = pricer_for(mix_of(dict(zip(NEEDS[2:], (3, 5, 7, 11, 13, 17, 19), strict=True)), {}), "fgd")
    for (hardware, room), quote in zip(states, pricer.quotes(HALF, states), strict=True):
        if quote:
            choices = device_choices(hardware, room.gpu_milli, gpu_part(HALF))
            after = min(pricer.fragmentation(hardware, room.take(HALF, shares)) for shares in choices)
            rise = round(after - pricer.fragmentation(hardware, room), 2)
            assert quote.price == -math.floor(100 / (1 + math.exp(rise / 1000)))


def test_the_papers_mix_ignores_memory_and_the_rarest_shapes():
    needs = [Resources(memory_bytes=n, gpu_milli=500) for n in range(60)] + [WHOLE] * 36 + [Resources()] * 4
    assert typical_demand(needs) == {HALF: 60, WHOLE: 36}


@pytest.mark.parametrize(
    ("policy", "price"),
    [
        ("best-fit", 7 / 32 + 1 / 4),
        ("dot-product", 8 / 32**2 + 3 / 64),
        ("cosine", 1 - 7 / math.sqrt(13 * 17 / 4)),
        ("random", 0),
    ],
)
def test_the_classic_rules_scale_by_the_largest_node(policy, price):
    pricer = pricer_for(mix_of({}, {node(T4, T4, T4, T4): 1}), policy)
    [quote] = pricer.quotes(HALF, [state(node(T4, T4, cpus=8), 500, 1000, cpus=8)])
    assert quote.price == pytest.approx(price, abs=1e-3)


def test_gpu_packing_takes_a_shared_gpu_then_a_used_node_then_an_unused_one():
    states = [state(node(T4, T4), 900, 1000), state(node(*[T4] * 8), 0, *[1000] * 7), state(node(T4))]
    first, second, third = (quote.price for quote in pricer_for(Mix(), "gpu-packing").quotes(HALF, states))
    assert first < second < third

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_requester.planning.pool_split import PoolTerms, capacity_weights, split
from tests.places import DATA

VECTORS = DATA / "vectors/pool_split.json"

NAMES = st.sampled_from("abcdefgh")
LIMIT = st.none() | st.integers(0, 60)
TERMS = st.builds(PoolTerms, st.integers(0, 1000), st.integers(0, 10), LIMIT, st.integers(0, 40), LIMIT)
POOLS = st.dictionaries(NAMES, TERMS)
COUNT = st.integers(0, 200)


def weighted(current=(), **weights):
    return {pool: PoolTerms(weight, current=dict(current).get(pool, 0)) for pool, weight in weights.items()}


def most(terms):
    return min(limit for limit in (terms.max, terms.capacity, 10**9) if limit is not None)


def test_splits_match_kubeadmirals_planner():
    if not VECTORS.exists():
        pytest.skip(f"KubeAdmiral's vectors are not at {VECTORS}")
    cases = json.loads(VECTORS.read_text())
    assert len(cases) == 60
    for case in cases:
        pools = {pool: PoolTerms(**terms) for pool, terms in case["pools"].items()}
        for job in ("one", "another", "a third"):
            assert split(job, case["count"], pools) == case["want"], case


@pytest.mark.parametrize(
    ("capacity", "free", "headroom", "weights"),
    [
        ((100, 100), (40, 10), 1.0, (714, 286)),
        ((0, 400, 200), (0, 100, 100), 1.0, (0, 600, 400)),
        ((100, 100), (40, 10), 1.4, (778, 222)),
        ((20, 30, 50), (20, 30, 50), 1.4, (200, 300, 500)),
        ((0, 0, 0), (0, 0, 0), 1.4, (334, 333, 333)),
        ((100, 100), (0, -5), 1.4, (500, 500)),
    ],
)
def test_weights_follow_free_capacity_up_to_a_limit(capacity, free, headroom, weights):
    capacity, free, weights = (dict(zip("abc", row, strict=False)) for row in (capacity, free, weights))
    assert capacity_weights(capacity, free, headroom) == weights


@given(st.lists(st.tuples(st.integers(0, 10**15), st.integers(0, 10**15)), min_size=1, max_size=8))
def test_weights_sum_to_a_thousand(pools):
    capacity = {str(n): used + free for n, (used, free) in enumerate(pools)}
    weights = capacity_weights(capacity, {str(n): free for n, (_, free) in enumerate(pools)})
    assert sum(weights.values()) == 1000 and min(weights.values()) >= 0


@pytest.mark.parametrize("pools", [64, 1500, 5000])
def test_many_equal_pools_get_nearly_equal_weights(pools):
    capacity = dict.fromkeys(map(str, range(pools)), 8)
    weights = capacity_weights(capacity, capacity).values()
    assert sum(weights) == 1000 and max(weights) - min(weights) == 1


def test_scaling_up_and_back_leaves_the_first_split():
    first = split("j", 10, weighted(a=200, b=300, c=500))
    grown = split("j", 20, weighted(first, a=200, b=300, c=500))
    assert (first, grown) == ({"a": 2, "b": 3, "c": 5}, {"a": 4, "b": 6, "c": 10})
    assert split("j", 10, weighted(grown, a=200, b=300, c=500)) == first


def test_a_full_pool_hands_its_part_to_the_others():
    pools = weighted(a=200, b=300) | {"c": PoolTerms(500, current=5, capacity=0)}
    assert split("j", 10, pools) == {"a": 4, "b": 6, "c": 0}


def test_a_pool_without_weight_takes_only_what_is_left_over():
    pools = {"a": PoolTerms(1, max=6), "b": PoolTerms(0)}
    assert [split("j", count, pools)["b"] for count in (6, 9)] == [0, 3]


def test_growth_meets_minimums_first():
    pools = {"a": PoolTerms(1, current=20), "b": PoolTerms(1, min=2), "c": PoolTerms(100)}
    assert split("j", 22, pools) == {"a": 20, "b": 2, "c": 0}


def test_ties_fall_evenly_over_jobs():
    totals = Counter()
    for job in range(300):
        totals.update(split(f"job{job}", 1, weighted(a=1, b=1, c=1)))
    assert min(totals.values()) > 70


def test_a_count_that_no_loop_could_reach_is_split_exactly():
    pools = {"a": PoolTerms(10**12, max=5), "b": PoolTerms(1), "c": PoolTerms(3, current=10**17)}
    assert split("j", 4 * 10**18 + 5, pools) == {"a": 5, "b": 10**18, "c": 3 * 10**18}


@given(COUNT, POOLS)
def test_every_task_is_placed_within_the_limits_or_every_pool_is_full(count, pools):
    found = split("j", count, pools)
    assert all(0 <= found[pool] <= most(terms) for pool, terms in pools.items())
    assert sum(found.values()) == min(count, sum(map(most, pools.values())))


@given(COUNT, POOLS)
def test_no_pool_grows_while_another_gives_up_a_task_that_it_could_keep(count, pools):
    found = split("j", count, pools)
    changes = [found[pool] - min(terms.current, most(terms)) for pool, terms in pools.items()]
    assert all(change >= 0 for change in changes) or all(change <= 0 for change in changes)


@given(COUNT, POOLS)
def test_a_split_stands_and_does_not_depend_on_the_order_of_pools(count, pools):
    found = split("j", count, pools)
    assert split("j", count, dict(reversed(pools.items()))) == found
    assert split("j", count, {pool: t._replace(current=found[pool]) for pool, t in pools.items()}) == found


@given(COUNT, POOLS)
def test_a_new_job_meets_every_minimum_that_its_count_allows(count, pools):
    least = {pool: min(terms.min, most(terms)) for pool, terms in pools.items()}
    fresh = {pool: terms._replace(current=0) for pool, terms in pools.items()}
    found = split("j", count + sum(least.values()), fresh)
    assert all(found[pool] >= least[pool] for pool in pools)

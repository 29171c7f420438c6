from hypothesis import given
from hypothesis import strategies as st

from bidwire_requester.state import ranges

pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=6)


def members(pairs):
    return {index for start, stop in pairs for index in range(start, stop)}


@given(pairs, pairs, st.integers(0, 50))
def test_ranges_behave_as_sets(some, others, n):
    merged = ranges.merged(some)
    inside, outside = ranges.split(merged, ranges.merged(others))
    assert members(inside) == members(some) & members(others)
    assert members(outside) == members(some) - members(others)
    assert (ranges.merged(inside), ranges.merged(outside)) == (inside, outside)
    assert ranges.size(merged) == len(members(some))
    assert ranges.first(merged, n) == sorted(members(some))[:n]
    assert ranges.contains(merged, n) == (n in members(some))

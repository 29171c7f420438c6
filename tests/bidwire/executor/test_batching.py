"""How many calls a worker gets at once."""

import pytest

from bidwire.executor.batching import Batching


def sizes(batching, call_s, round_trip_s=0.001):
    found = []
    for _ in range(15):
        found.append(size := batching.size)
        batching.ran(size, size * call_s, size * call_s + round_trip_s)
    return found


@pytest.mark.parametrize(
    ("call_s", "round_trip_s", "settled"),
    [(1e-6, 0.001, 1000), (0.0015, 0.001, 13), (0.0015, 0.02, 133), (1, 0.2, 1)],
)
def test_a_batch_doubles_until_it_takes_several_round_trips(call_s, round_trip_s, settled):
    assert sizes(Batching(), call_s, round_trip_s) == [min(2**step, settled) for step in range(15)]


def test_long_calls_or_a_pause_start_it_again_at_one():
    sizes(batching := Batching(), 1e-6)
    assert sizes(batching, 0.1)[:2] == [1000, 1]
    sizes(batching, 1e-6)
    batching.waited(1)
    assert batching.size == 1

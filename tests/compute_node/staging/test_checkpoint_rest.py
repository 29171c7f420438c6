"""When a checkpoint folder counts as whole, for writers with different rhythms, under a fake clock."""

import struct

import pytest

from bidwire_node.staging.checkpoints.rest import Rest
from bidwire_shared.files.safe_paths import Entry

LOOK_S = 0.01


def moments_at_rest(writes, until_s, interval_s=600):
    """For each state that was taken for whole, how often each file had been written. A `+` appends."""
    rest, entries, counts, found = Rest(interval_s, [], 0), {}, {}, []
    waiting = sorted(writes, reverse=True)
    for step in range(1, round(until_s / LOOK_S)):
        while waiting and waiting[-1][0] <= step * LOOK_S:
            at, written = waiting.pop()
            name, ns = written.rstrip("+"), round(at * 1e9) + 1
            counts[name] = counts.get(name, 0) + 1
            size = counts[name] if written.endswith("+") else 1
            entries[name] = Entry(name, "file", size, name, struct.pack(">4Q", 1, 1, ns, ns))
        rest.see(sorted(entries.values()), step * LOOK_S)
        state = {entry.name: counts[entry.name] for entry in rest.state}
        if state and rest.is_at_rest() and state not in found:
            found.append(state)
    return found


def rounds(count, period_s, gap_s):
    return [(n * period_s + at * gap_s, name) for n in range(count) for at, name in enumerate("abc")]


@pytest.mark.parametrize(("period_s", "gap_s"), [(60, 8), (20, 3), (5, 0.7), (1, 0.1), (0.1, 0.001)])
def test_a_folder_is_whole_between_the_rounds_and_never_between_the_files(period_s, gap_s):
    found = moments_at_rest(rounds(6, period_s, gap_s), 6 * period_s)
    assert all(len(state) == 3 and len(set(state.values())) == 1 for state in found)
    assert len(found) >= 4


def test_a_writer_that_is_held_up_amid_its_files_is_not_done():
    writes = [*rounds(4, 1, 0.01), (4, "a"), (7, "b"), (7.01, "c")]
    assert {"a": 5, "b": 4, "c": 4} not in moments_at_rest(writes, 8)


def test_many_shards_with_a_gap_after_each_are_one_checkpoint():
    shards = [(200 * n + 3 * at, f"shard-{at}") for n in range(3) for at in range(20)]
    found = moments_at_rest(shards, 500)
    assert [set(state.values()) for state in found] == [{1}, {2}, {3}] and len(found[0]) == 20


def test_a_writer_that_never_pauses_has_no_whole_moment():
    assert moments_at_rest(rounds(300, 0.15, 0.05), 44.9) == []


def test_a_new_file_for_each_step_is_whole_once_the_rhythm_is_known():
    assert moments_at_rest([(n / 2, f"step-{n}") for n in range(10)], 4.9, interval_s=1)


@pytest.mark.parametrize("log", ["train.log", "runs/events.out.tfevents.17.host", "metrics.csv", "log.txt"])
def test_a_log_that_grows_all_the_time_is_no_obstacle(log):
    writes = [(0, "model"), *((n / 50, f"{log}+") for n in range(600))]
    assert moments_at_rest(writes, 11) == [{"model": 1}]


def test_a_file_that_is_named_as_a_log_and_written_over_is_none():
    assert moments_at_rest([(0, "model"), (1, "history.csv"), (9, "history.csv")], 12) == []

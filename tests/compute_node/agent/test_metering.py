"""Adding up looks at a task, and following its file of metrics."""

import json
import math
import os

import msgspec
import pytest

from bidwire_node.agent.metering import metrics_file
from bidwire_node.agent.metering.metrics_file import MAX_LINE_BYTES, MetricsFile
from bidwire_node.agent.metering.processes import Processes
from bidwire_node.agent.metering.tally import Tally
from bidwire_node.hardware.gpus.reading import Reading
from bidwire_node.hardware.gpus.use import attribute
from bidwire_shared.model.usage import MAX_METRICS, MAX_POINTS, GpuUse, History, Metrics, Usage
from bidwire_shared.wire import encode


@pytest.fixture
def feed(tmp_path):
    """Appends, and gives the last values."""

    def append(data, final=False, mode="ab"):
        with open(append.path, mode) as file:
            file.write(data)
        append.file.read(append.path, 1.0, final)
        return append.file.last_values()

    append.path, append.file = str(tmp_path / "metrics"), MetricsFile()
    return append


def test_a_line_counts_once_it_is_whole_or_the_task_has_ended(feed):
    assert feed(b'\xef\xbb\xbf{"a": 1}\r\n\n{"a": 2') == Metrics({"a": 1})
    assert feed(b'5}\n{"b": true, "c": "0.5"}') == Metrics({"a": 25})
    assert feed(b"", final=True) == Metrics({"a": 25, "b": 1, "c": 0.5})


@pytest.mark.parametrize(
    "line",
    [
        b"oops",
        b"[1]",
        b"\xff\x00",
        b'{"a": "n/a"}',
        b'{"a": {"b": 2}}',
        b'{"\\u001b": 2}',
        b'{"\\ud800": 2}',
        b"[" * 50000,
        b'{"a": %s}' % (b"9" * 5000),
        b'{"%s": 2}' % (b"n" * 65),
        b" " * 2 * MAX_LINE_BYTES + b"1",
    ],
    ids=lambda line: repr(line[:12]),
)
def test_a_bad_line_is_counted_and_costs_no_other(feed, line):
    feed(b'{"a": 1}\n' + line)
    assert feed(b'\n{"b": 3}\n') == Metrics({"a": 1, "b": 3}, 1)


def test_numbers_that_json_lacks_replace_the_value_before_and_can_be_sent(feed):
    found = feed(b'{"a": 1, "b": 1}\n{"a": NaN, "b": null, "c": -Infinity, "d": 1%s}\n' % (b"0" * 400))
    a, b, c, d = msgspec.msgpack.decode(encode(found), type=Metrics).values.values()
    assert (math.isnan(a), math.isnan(b), c, d) == (True, True, -math.inf, math.inf)


def test_names_and_points_are_bounded_and_the_first_and_last_stay(feed):
    lines = [json.dumps({"step": step, "loss": -step}) for step in range(5000)]
    found = feed("\n".join([*lines, json.dumps({f"n{n}": n for n in range(99)})]).encode(), final=True)
    assert (len(found.values), found.skipped_lines) == (MAX_METRICS, 1)
    loss = msgspec.msgpack.decode(encode(History([], feed.file.series())), type=History).metrics["loss"]
    assert MAX_POINTS // 2 <= len(loss) <= MAX_POINTS + 1
    assert (loss[0].step, loss[-1].step) == (0, 4999)
    assert all(point.value == -point.step for point in loss)


def test_of_a_flood_the_start_and_the_end_are_read_and_the_disk_is_freed(feed, monkeypatch):
    monkeypatch.setattr(metrics_file, "MAX_READ_BYTES", 4096)
    found = feed(b'{"lr": 1}\n' + b'{"n": 123456}\n' * 700_000 + b'{"n": 7}\n')
    assert (found, feed.file.can_free) == (Metrics({"lr": 1, "n": 7}, 1), True)
    feed.file.free(feed.path)
    assert os.stat(feed.path).st_blocks * 512 < 2**20
    assert feed(b'{"n": 8}\n') == Metrics({"lr": 1, "n": 8}, 1)


def test_a_file_that_is_written_anew_is_read_anew(feed):
    for text in b'{"a": 11}\n', b'{"a": 22}\n', b'{"a": 3}\n', b'{"a": 4444}\n':
        assert feed(text, mode="wb") == Metrics(json.loads(text))


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_what_a_task_puts_in_its_files_place_is_not_read(feed, tmp_path, plant):
    (tmp_path / "private").write_text('{"secret": 1}\n')
    plant(tmp_path / "private", feed.path)
    feed.file.read(feed.path, 1.0, final=True)
    assert feed.file.last_values() is None


def test_a_long_series_is_thinned_and_keeps_its_mean_and_its_peak():
    tally = Tally(0.0)
    for second in range(1, 5001):
        tally.add(second, Processes({1: min(second, 2500)}, 900 if second == 77 else 100, 0))
    assert MAX_POINTS // 2 <= len(tally.samples) <= MAX_POINTS
    spans = zip([0, *(sample.at for sample in tally.samples)], tally.samples, strict=False)
    assert sum((it.at - start) * it.cpu_milli for start, it in spans) == pytest.approx(2_500_000, rel=0.001)
    assert max(sample.memory_bytes for sample in tally.samples) == 900
    assert tally.usage() == Usage(2500, 900)


def test_the_series_of_memory_reaches_the_peak_when_that_came():
    tally = Tally(0.0)
    for at, peak_bytes in enumerate([10, 10, 50, 50, 50], 1):
        tally.add(at, Processes({}, 4, peak_bytes, resident_bytes=10))
    assert [sample.memory_bytes for sample in tally.samples] == [10, 10, 50, 10, 10]
    assert (tally.now.memory_bytes, tally.usage().peak_memory_bytes) == (4, 50)
    for reaped_bytes, last_bytes in (50, 10), (80, 80):
        tally.add_last_peak(Usage(1.0, reaped_bytes))
        assert tally.samples[-1].memory_bytes == last_bytes


def test_an_orphans_time_counts_once_also_after_it_has_gone():
    tally = Tally(0.0, main_pid=1)
    for at, subtrees in enumerate([{1: 5.0}, {1: 2.0, 7: 4.0}, {1: 3.0}], 1):
        tally.add(at, Processes(subtrees, 0, 0))
    assert tally.usage().cpu_s == 7
    assert tally.usage(Usage(3.5), misses_orphans=True).cpu_s == 7.5
    assert tally.usage(Usage(7.6)).cpu_s == 7.6


def test_a_gpu_is_idle_from_its_last_work_on():
    tally = Tally(0.0)
    for at, percent in (1, 0), (2, 80), (3, 3), (63, 1):
        tally.add_gpus(at, [GpuUse(0, percent, 10), GpuUse(1, 100, 30)])
    assert [use.idle_s for use in tally.gpus] == [60, 0]
    assert tally.usage() == Usage(None, None, 60.5, 30)


@pytest.mark.parametrize(
    ("holders", "reading", "owners", "expected"),
    [
        # Alone, where NVML lists no processes, or not their memory.
        (1, {"compute": None}, {}, [(70, 500)]),
        (1, {"compute": {11: None}}, {11: 1}, [(70, 500)]),
        # An outsider's work is not the holder's.
        (1, {"compute": {99: 400}}, {99: None}, [(0, 0)]),
        (2, {"compute": {11: 100}}, {11: 1}, [(70, 100), (0, 0)]),
        (2, {"compute": {11: 100, 22: 200}, "percents": {22: 65}}, {11: 1, 22: 2}, [(0, 100), (65, 200)]),
        (2, {"compute": {11: 100, 22: 200}}, {11: 1, 22: 2}, [(None, 100), (None, 200)]),
        (2, {"compute": {11: 100, 22: 200}}, {}, [(None, None), (None, None)]),
    ],
)
def test_a_holder_gets_only_what_is_surely_its_own(holders, reading, owners, expected):
    shares = dict.fromkeys(range(1, holders + 1), ((0, 500),))
    look = attribute(shares, [Reading(0, answered=True, used_bytes=500, percent=70, **reading)], owners, True)
    assert [(use.percent, use.memory_bytes) for [use] in look.attempts.values()] == expected

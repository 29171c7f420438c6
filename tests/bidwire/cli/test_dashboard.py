"""The frames of `top`, without a cluster or a terminal."""

import io
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidwire.cli.display.dashboard import Dashboard, gauge
from bidwire.cli.display.snapshot import Snapshot
from bidwire.cli.display.terminal import console_for, width_of
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.node_views import Amounts, GpuView, NodeView
from bidwire_shared.protocol.views import JobSummary

NOW = datetime(2026, 3, 1, 12, tzinfo=UTC)


def node(name, used=(), state="ready", model="NVIDIA A100-SXM4-80GB"):
    """`used` has each GPU's thousandths, or None where it is withheld."""
    gpus = [
        GpuView(f"GPU-{at}", model, 1, 1000 - (milli or 0), "busy" if milli is None else None)
        for at, milli in enumerate(used)
    ]
    total = Amounts(64_000, 2**38, 0, 1000 * len(gpus))
    free = Amounts(32_000, 2**37, 0, sum(gpu.free_milli for gpu in gpus))
    return NodeView(name, name, state, True, "default", "1", {}, total, free, 3, gpus, 0, {})


def job(name, state="queued", age_s=90):
    counts = {"queued": 5, "running": 2 * (state == "running"), "succeeded": 3, "failed": 0, "cancelled": 0}
    return JobSummary(f"{age_s:016}", name, "me", state, counts, NOW - timedelta(0, age_s), None, 1, "batch")


def frame(nodes=(), jobs=(), bids=(), reasons=None, size=(80, 23), board=None):
    snapshot = Snapshot(NOW, list(nodes), list(jobs), False, reasons or {}, list(bids))
    console = console_for(io.StringIO())
    console.size = size
    return [line.plain.rstrip() for line in (board or Dashboard()).frame(snapshot, console, size[1])]


def row(lines, start):
    return next(line for line in lines if line.startswith(start))


def test_each_gpu_has_a_bar_and_a_withheld_one_is_crossed_out():
    line = row(frame([node("a", [1000, 500, 0, None], model="Tesla T4")], size=(120, 23)), "a ")
    assert line.split()[-5:] == ["████████", "████····", "········", "xxxxxxxx", "T4"]


@pytest.mark.parametrize("gpus", [1, 4, 8, 16])
def test_every_gpu_of_a_node_with_a_long_name_shows_at_80_columns(gpus):
    lines = frame([node("ip-10-0-0-1.eu-west-1.compute-17", [1000] * (gpus - 1) + [None], "draining")])
    line = row(lines, "ip-10")
    bars = line[row(lines, "NODE").index("GPUS") :]
    assert bars.count("█") == (gpus - 1) * bars.count("x") and "x" in bars
    assert line.split()[0].endswith("-17")


def test_a_thousand_nodes_leave_room_for_the_queue_and_the_bids_and_all_can_be_reached():
    nodes = [node(f"gpu-{n}", [1000 * (n == 700)] * 8, "lost" if n == 0 else "ready") for n in range(1000)]
    jobs = [job(f"sweep-{n}", "queued" if n == 30 else "running", 10 + n) for n in range(50)]
    bids = [BidEvent(NOW, "awarded", "j", f"gpu-{n}", price=1.25, tasks=2) for n in range(40)]
    board = Dashboard()
    lines = frame(nodes, jobs, bids, {jobs[30].id: "2 jobs are ahead"}, board=board)
    assert len(lines) == 23
    assert "1,000 nodes (1 lost)" in lines[0]
    assert row(lines, "gpu-").startswith("gpu-700 ")
    assert row(lines, "1-") == f"1-{board.page} of 1,000, busiest first"
    assert row(lines, "0000").split()[1:] == ["sweep-30", "queued", "40s", "2", "jobs", "are", "ahead"]
    assert lines[-1].split()[1:] == ["awarded", "j", "gpu-39", "1.250", "2", "tasks"]

    board.order, seen = "name", []
    for first in range(0, 1000, board.page):
        board.first = first
        seen += [line.split()[0] for line in frame(nodes, jobs, bids, board=board) if line.startswith("gpu-")]
    assert list(dict.fromkeys(seen)) == [f"gpu-{n}" for n in (*range(1, 1000), 0)]


def test_markup_and_emoji_codes_in_names_are_shown_as_typed():
    typed = "[b]x[/] :cat:"
    bids = [BidEvent(NOW, "declined", "j", typed, reason=typed, job_name=typed)]
    waiting = job(typed)
    lines = frame([node(typed, [0], model=typed)], [waiting], bids, {waiting.id: typed}, size=(120, 23))
    assert "".join(lines).count(typed) == 7


def test_an_empty_cluster_says_so():
    text = "\n".join(frame())
    assert "`bidwire node` starts one" in text
    assert "nothing runs or waits" in text


@settings(max_examples=60)
@given(
    st.lists(
        st.text(st.sampled_from("ab日é\x1b\n\r\t\x9b\u202e\u0301[]"), min_size=1, max_size=40), max_size=30
    ),
    st.integers(1, 200),
    st.integers(1, 60),
)
def test_no_name_and_no_size_of_screen_breaks_the_frame(names, width, height):
    nodes = [node(name, [500] * len(name), model=name) for name in names]
    bids = [BidEvent(NOW, "declined", "j", name, reason=name, job_name=name) for name in names]
    jobs = [job(name, age_s=at) for at, name in enumerate(names)]
    lines = frame(nodes, jobs, bids, {each.id: each.name for each in jobs}, (width, height))
    assert 0 < len(lines) <= height
    assert all(line.isprintable() and width_of(line) <= width for line in lines)


@pytest.mark.parametrize("width", [1, 2, 8])
def test_only_an_idle_bar_looks_empty_and_only_a_full_one_looks_full(width):
    drawn = [gauge(part, 1000, width) for part in (0, 1, 999, 1000)]
    assert (len(set(drawn)), {len(each) for each in drawn}) == (4, {width})

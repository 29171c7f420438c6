"""Retention and limits, as a user meets them."""

import sys

import pytest

from tests.cluster import until
from tests.e2e.scene import attempts, look, start


@pytest.fixture(scope="module")
def live(module_cluster):
    return start(module_cluster, "keep_jobs = 2\nmax_queued_jobs = 2", a="--cpu 4 --max-log 64KiB")


def test_a_task_past_its_memory_fails_and_is_told_the_limit(live):
    hog = "import time; held = b'x' * 200_000_000; time.sleep(50)"
    result = live.cli("run", "--name", "hog", "--memory", "64MiB", "--", sys.executable, "-c", hog, code=137)
    (attempt,) = attempts(live, "hog")
    for said in result.stderr, attempt["error"]:
        assert "out of memory" in said and "64MiB" in said


def test_output_past_the_limit_keeps_its_head_and_tail_and_says_what_is_missing(live):
    printed = live.cli("run", "--name", "loud", "--", "seq", 200_000, code=125).stdout
    whole = "".join(f"{n}\n" for n in range(1, 200_001))
    assert printed.startswith(whole[:65536]) and printed.endswith(whole[-16384:])
    assert "truncated at the limit of 64KiB" in printed
    assert f"{len(whole) - 65536 - 16384} bytes left out" in printed
    assert live.cli("logs", "loud", code=125).stdout == printed


def test_a_full_queue_names_its_limit_and_opens_again(live):
    waiting = [live.submit("--select", "name=absent", "--", "true") for _ in range(2)]
    assert "2 unfinished jobs (max_queued_jobs)" in live.cli("submit", "--", "true", code=125).stderr
    live.cli("cancel", *waiting)
    live.cli("run", "--", "true")


def test_only_the_newest_finished_jobs_are_kept_also_after_a_restart(live):
    live.submit("--name", "waiting", "--select", "name=absent", "--", "true")
    for name in "one", "two", "three":
        live.cli("run", "--name", name, "--", "echo", name)

    def names():
        return [job["name"] for job in look(live, "jobs")]

    until(lambda: names() == ["three", "two", "waiting"], "the oldest to go")
    live.requester.restart()
    assert names() == ["three", "two", "waiting"]
    assert live.cli("logs", "two").stdout == "two\n"
    live.cli("logs", "one", code=2)
    live.cli("cancel", "waiting")


def test_finished_jobs_go_after_their_time(cluster):
    start(cluster, 'keep_jobs_for = "1s"')
    kept, ended = cluster.submit("--", "true"), cluster.submit("--", "true")
    cluster.cli("cancel", ended)
    until(lambda: [job["id"] for job in look(cluster, "jobs")] == [kept], "the cancelled job to go")

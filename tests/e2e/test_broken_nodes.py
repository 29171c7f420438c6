"""One broken node of three, with real processes."""

from collections import Counter

import pytest

from tests.cluster import until
from tests.e2e.scene import attempts, finish, lines, look, node, start


@pytest.fixture(scope="module")
def live(module_cluster):
    return start(module_cluster, bad="--cpu 2", b="--cpu 2", c="--cpu 2")


def suspended(cluster):
    return [found["name"] for found in look(cluster, "nodes") if found["suspended"]]


def test_a_job_that_fails_everywhere_fails_with_its_own_error_and_takes_no_node_out(live):
    done = live.cli("run", "--", "no-such-program", code=127)
    assert "command not found: 'no-such-program'" in done.stderr
    job = live.submit("--count", "30", "--", "sh", "-c", "exit 3")
    assert [state for _, state in finish(live, job)] == ["failed"] * 30
    assert not suspended(live)


def test_a_sweep_loses_few_tasks_that_die_on_one_node_and_runs_none_twice(live):
    runs, gate = live.work / "runs", live.work / "gate"
    script = (
        f'echo $BIDWIRE_TASK_INDEX >> {runs}; [ "$BIDWIRE_NODE" != bad ] || no-such-program || exit;'
        f" until [ -e {gate} ]; do sleep 0.1; done"
    )
    job = live.submit("--count", "60", "--", "sh", "-c", script)
    until(lambda: node(live, "bad")["suspended"], "the suspension")
    listing = live.cli("nodes").stdout
    assert listing.count("suspended") == 2 and f"bad is suspended for job {job}" in listing
    assert "Node bad is suspended" in live.cli("why", job).stdout
    gate.touch()
    ends = Counter(finish(live, job))
    assert ends["b", "succeeded"] + ends["c", "succeeded"] == 60 - ends["bad", "failed"] >= 52
    assert sorted(map(int, lines(runs))) == list(range(60))
    assert live.cli("resume", "bad").stdout == "bad is ready\n"


@pytest.mark.parametrize("how", ["--", "--shell"])
def test_a_sweep_loses_nothing_to_a_node_that_lacks_its_program(cluster, how):
    start(cluster, bad="--cpu 2", b="--cpu 2", c="--cpu 2")
    folder = cluster.folder / "bin"
    for name in "bc":
        (folder / name).mkdir(parents=True)
        (folder / name / "train").write_text("#!/bin/sh\nsleep 0.05\n")
        (folder / name / "train").chmod(0o755)
    job = cluster.submit("--count", "60", "--env", f"PATH={folder}/$BIDWIRE_NODE:$PATH", how, "train")
    ends = Counter(finish(cluster, job))
    assert look(cluster, "status", job)["state"] == "succeeded" and 1 <= ends["bad", "failed"] <= 10
    assert {attempt["exit_code"] for attempt in attempts(cluster, job)} == {0, 127}

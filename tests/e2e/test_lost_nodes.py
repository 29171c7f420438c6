"""What becomes of tasks when a node falls silent, returns, has a twin, or is replaced."""

import os
import signal

import pytest

from bidwire_node.keeper.layout import Layout
from tests.cluster import until
from tests.e2e.scene import Held, attempts, finish, is_gone, look, node, paused, start


@pytest.fixture(scope="module")
def live(module_cluster):
    state = module_cluster.folder / "a"
    return start(module_cluster, 'lost_after = "2s"', a=f"--cpu 4 --state-dir {state}", b="--cpu 4")


def test_a_lost_nodes_tasks_move_fail_or_are_adopted_when_it_returns(live):
    moving = Held(live, "--select", "favour_name=a")
    fragile = Held(live, "--select", "favour_name=a", "--on-lost", "fail")
    bound = Held(live, "--select", "name=a")
    moving.started(), fragile.started(), bound.started()
    with paused(live.nodes["a"]):
        moving.started(2)
        assert node(live, "a")["state"] == "lost"
        assert finish(live, fragile.id) == [("a", "lost")]
        assert look(live, "status", bound.id)["state"] == "queued"
    superseded = moving.pids[0]
    until(lambda: is_gone(superseded) and is_gone(fragile.pids[0]), "the returning node to kill them")
    moving.release(), bound.release()
    assert finish(live, moving.id) == [("a", "lost"), ("b", "succeeded")]
    assert finish(live, bound.id) == [("a", "succeeded")]
    assert len(bound.pids) == len(fragile.pids) == 1
    assert live.cli("logs", bound.id).stdout == "before\nafter\n"
    assert (a := node(live, "a"))["free"] == a["total"]


def test_a_result_from_while_its_node_was_lost_counts_if_nothing_replaced_it(live):
    job = Held(live, "--select", "name=a", code=7).started()
    live.nodes["a"].kill()
    until(lambda: node(live, "a")["state"] == "lost", "the loss")
    job.run_out()
    live.nodes["a"].start()
    assert finish(live, job.id) == [("a", "failed")]
    assert attempts(live, job.id)[0]["exit_code"] == 7 and len(job.pids) == 1


def test_a_twin_is_refused_and_disturbs_nothing(live):
    job, before = Held(live, "--select", "name=a").started(), node(live, "a")["id"]
    for folder, cause in ("a", "already running"), ("twin", "already has the name"):
        assert cause in live.cli("node", "--name", "a", "--state-dir", live.folder / folder, code=125).stderr
    job.release()
    assert finish(live, job.id) == [("a", "succeeded")]
    assert node(live, "a")["id"] == before


def test_a_killed_keepers_task_is_killed_before_it_runs_again(live):
    job = Held(live, "--select", "name=a").started()
    with open(Layout(live.folder / "a").lock) as lock:
        os.kill(int(lock.read()), signal.SIGKILL)
    job.started(2)
    assert is_gone(job.pids[0])
    job.release()
    assert finish(live, job.id) == [("a", "lost"), ("a", "succeeded")]


def test_a_new_machine_takes_a_busy_nodes_name_only_once_that_is_forgotten(live):
    job, old = Held(live, "--select", "name=b").started(), live.nodes["b"]
    old.stop()
    said = live.cli("node", "--name=b", "--state-dir", live.folder / "new-b", code=125).stderr
    assert "may be running tasks" in said and len(job.pids) == 1
    live.cli("forget", "b")
    live.add_node("b", "--state-dir", live.folder / "new-b")
    job.started(2)
    old.launch()
    assert old.process.wait(60) == 125
    until(lambda: is_gone(job.pids[0]), "the old machine to kill its task")
    job.release()
    assert finish(live, job.id) == [("b", "lost"), ("b", "succeeded")]

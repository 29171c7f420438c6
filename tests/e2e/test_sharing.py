"""Several owners on real nodes: the order, limits, preemption, moves and hours."""

import contextlib
import time
from datetime import UTC, datetime

import pytest

import bidwire
from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import start

CONFIG = """
reserve_after = "1s"
[users.cy]
gpus = 1
weight = 2
[preemption]
min_runtime = "0s"
"""
# Counts on from its checkpoint, which it writes only when it is asked to stop.
COUNTS = """
n=$(cat ckpt/n 2>/dev/null || echo 0); echo from $n
trap 'echo $n > ckpt/n; echo until $n; exit 0' TERM
while :; do n=$((n + 1)); [ $n != 1 ] || echo counting; sleep 0.1; done
"""


class Team:
    def __init__(self, cluster, stack):
        self.cluster, self._tokens = cluster, {}
        for name in ("ada", "bob", "cy", "boss"):
            token = self._tokens[name] = cluster.token("client", name, admin=name == "boss")
            setattr(self, name, stack.enter_context(bidwire.Client(token.address(), patience_s=PATIENCE_S)))

    def env(self, name):
        return {"BIDWIRE_TOKEN": self._tokens[name].encode()}

    def user(self, name):
        return next(user for user in self.boss.users() if user.owner == name)


@pytest.fixture(scope="module")
def running_team(module_cluster):
    flags = "--cpu 4 --gpus 2xT4:16GiB --trust ada --trust bob --trust cy --trust boss"
    with contextlib.ExitStack() as stack:
        yield Team(start(module_cluster, CONFIG, a=flags, b=flags), stack)


@pytest.fixture
def team(running_team):
    yield running_team
    unfinished = [job.id for job in running_team.boss.jobs() if not job.ended_at]
    for job in unfinished:
        running_team.boss.cancel(job, force=True)
    for job in unfinished:
        running_team.boss.wait(job, PATIENCE_S)


def runs(job, tasks=1):
    def started():
        latest = [task.attempts[-1] for task in job.status().tasks if task.attempts]
        return sum(each.state == "running" and each.started_at is not None for each in latest) == tasks

    until(started, f"{tasks} tasks to run")
    return job


def says(job, words):
    return until(lambda: words in (reason := job.status().reason or "") and reason, words)


def printed(job, task, attempt):
    return b"".join(piece.data for piece in job.logs(task=task, attempt=attempt)).decode().split()


@pytest.mark.filterwarnings("ignore:each task starts in an empty folder")
def test_a_colleague_starts_within_the_grace_and_the_victim_resumes(team):
    sweep = team.ada.submit(COUNTS, name="sweep", count=4, gpu=1, checkpoint="ckpt", kill_grace="50s")
    until(lambda: all("counting" in printed(sweep, index, 1) for index in range(4)), "all four to count")
    assert (team.user("ada").held.gpu_milli, team.user("ada").preemptible_gpu_milli) == (4000, 4000)
    quick = team.bob.submit("true", name="quick", gpu=1).wait(PATIENCE_S)
    assert quick.state == "succeeded"
    assert (quick.tasks[0].attempts[0].started_at - quick.submitted_at).total_seconds() < 50
    [victim] = [task for task in runs(sweep, 4).status().tasks if len(task.attempts) > 1]
    first = victim.attempts[0]
    assert first.state == "preempted"
    assert (first.preemption.job, first.preemption.owner, first.preemption.moved) == (quick.id, "bob", False)
    stopped_at = printed(sweep, victim.index, 1)[-1]
    assert int(stopped_at) > 0
    assert until(lambda: printed(sweep, victim.index, 2))[:2] == ["from", stopped_at]
    team.bob.rm(quick.id)
    shown = team.cluster.cli("status", sweep.id, env=team.env("ada")).stdout
    assert f"preempted for bob's job {quick.id} (quick), which cost" in shown


def test_both_sides_are_told_while_a_task_is_being_stopped(team):
    gate = team.cluster.work / "gate"
    script = (
        f"trap 'until [ -e {gate} ]; do sleep 0.1; done; exit 0' TERM; echo ready;"
        " [ $BIDWIRE_ATTEMPT = 1 ] || exit 0; while :; do sleep 0.1; done"
    )
    flags = "--name=low", "--preemptible", "--gpu=2", "--select=name=a", "--kill-grace=1h", "--shell"
    following = team.cluster.popen("run", *flags, "--", script, env=team.env("ada"))
    assert following.stdout.readline() == "ready\n"
    low = team.ada.status("low")
    high = team.ada.submit("true", name="high", gpu=1, select="name=a", priority=1)
    assert says(high, "being stopped") == (
        f"1 task of ada's job {low.id} (low) is being stopped for it on a, with a grace of 15m"
    )
    assert team.ada.status("low").reason == f"it is being preempted for ada's job {high.id} (high)"
    with pytest.raises(bidwire.InputError, match="1 task running"):
        team.ada.update("low", preemptible=False)
    gate.touch()
    stdout, stderr = following.communicate(timeout=PATIENCE_S)
    assert (following.returncode, stdout) == (0, "ready\n")
    assert f"attempt 1 was preempted for ada's job {high.id} (high), which cost" in stderr


def test_a_thousand_tasks_and_a_huge_priority_do_not_hold_up_a_colleague(team):
    flood = runs(team.ada.submit("sleep 600", count=1004, gpu=1, priority=10**9), 4)
    one = team.bob.submit("sleep 600", gpu=1)
    says(one, "you hold 0 of 4 GPUs, and one other is waiting; ada holds 4 of 4 GPUs, in tasks that cannot")
    says(flood, "you hold 4 of 4 GPUs, and one other is waiting")
    assert "ada holds 4 of 4 GPUs, and one" in team.boss.why(flood.id).summary
    users = {user["owner"]: user for user in team.cluster.json("users", env=team.env("bob"))}
    assert [users["ada"][key] for key in ("share", "running", "queued")] == [0.5, 4, 1000]
    assert [users["cy"][key] for key in ("share", "weight", "gpu_limit_milli")] == [0.5, 2, 1000]
    flood.cancel(tasks=0)
    runs(one)
    assert flood.status().counts["queued"] == 1000
    urgent = team.boss.submit("sleep 600", gpu=1, priority=100)
    assert urgent.status().urgent and not flood.status().urgent


def test_a_limit_holds_back_only_tasks_that_cannot_be_preempted(team):
    limited = runs(team.cy.submit("sleep 600", count=2, gpu=1))
    says(limited, "at cy's limit of 1 GPU for tasks that cannot be preempted: you hold 1 GPU")
    large = team.cy.submit("true", gpu=2)
    assert "a task needs 2 GPUs, and cy's limit is 1 GPU" in large.never_fits
    waiting = team.cy.submit("true", gpu=2, preemptible=True, at="+1h")
    said = team.cluster.cli("update", waiting.id, "--no-preemptible", env=team.env("cy"))
    assert "updated --no-preemptible" in said.stdout and "cy's limit" in said.stderr
    team.cluster.cli("update", large.id, "--preemptible", env=team.env("cy"))
    assert large.wait(PATIENCE_S).state == "succeeded"
    assert limited.status().counts["running"] == 1
    limited.cancel(tasks=0)
    until(lambda: limited.status().tasks[1].state == "running")


def test_a_task_moves_to_make_one_piece_of_what_is_free(team):
    small = runs(team.ada.submit("sleep 600", count=2, gpu=1, preemptible=True, placement="spread"), 2)
    assert {task.attempts[0].node for task in small.status().tasks} == {"a", "b"}
    large = runs(team.ada.submit("sleep 600", gpu=2))
    [moved] = [task for task in runs(small, 2).status().tasks if len(task.attempts) > 1]
    old, new = moved.attempts
    assert (old.state, old.preemption.moved, old.preemption.job) == ("preempted", True, large.id)
    assert large.status().tasks[0].attempts[0].node == old.node != new.node
    stream = team.cluster.cli("bids", "--job", large.id, env=team.env("bob")).stdout
    assert f"stops={small.id[:8]}/{moved.index}" in stream
    assert "moved to make room for" in team.cluster.cli("status", small.id, env=team.env("ada")).stdout


def test_hours_count_running_tasks_and_outlive_the_job_and_the_requester(team):
    def hours(**more):
        rows = team.bob.usage(by="owner", **more)
        return next(((row.cpu_hours, row.gpu_hours) for row in rows if row.owner == "boss"), (0, 0))

    before = hours()
    job = runs(team.boss.submit("sleep 600", gpu=0.5, cpu=2))
    until(lambda: hours()[1] > before[1])
    job.cancel()
    [attempt] = job.wait(PATIENCE_S).tasks[0].attempts
    ran = (attempt.ended_at - attempt.started_at).total_seconds() / 3600
    team.boss.rm(job.id)
    team.cluster.requester.restart()
    assert hours() == pytest.approx((before[0] + 2 * ran, before[1] + ran / 2), abs=2e-6)
    assert hours(pool="default") == hours()
    assert hours(pool="other") == hours(since=datetime.fromtimestamp(time.time() + 1, UTC)) == (0, 0)
    assert "\nboss " in team.cluster.cli("usage", "--since", "1d").stdout

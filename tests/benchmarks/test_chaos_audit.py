"""The chaos run's audits find each fault that they are there for."""

from collections import defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.chaos_audit import Entry, Evidence, SeenSave, result_faults, run_faults, save_faults
from benchmarks.chaos_trainer import STEPS, step_in, write_save
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.views import AttemptView, MemberView, TaskView

SPEC = JobSpec(("train",), nodes=2, checkpoint="ckpt", outputs=("model",))
AT = datetime.fromtimestamp(100, UTC)


def attempt(number, state, error=None):
    members = [MemberView(rank, node, 0, state, error, []) for rank, node in enumerate("ab")]
    return AttemptView(number, "a", state, 0, error, [], AT, AT, True, members=members)


def both(number, event, step):
    return [Entry(number, node, rank, event, step) for rank, node in enumerate("ab")]


def task(first="preempted", error=None):
    return TaskView(0, "succeeded", [attempt(1, first, error), attempt(2, "succeeded")])


FIRST, STOP, SECOND = both(1, "start", 0), both(1, "stop", 30), both(2, "start", 30)
LOST = task("lost", "rank 0 on a: its node was silent")


@pytest.mark.parametrize(
    ("view", "entries", "seen", "fault"),
    [
        (task(), FIRST + STOP + SECOND, {SeenSave(1, 20), SeenSave(2, 40)}, None),
        (LOST, FIRST[:1] + STOP + both(2, "start", 20), {SeenSave(1, 20)}, None),
        (task(), FIRST + STOP + both(2, "start", 20), set(), "after a save of step 30"),
        (LOST, FIRST + SECOND, {SeenSave(1, 40)}, "after a save of step 40"),
        (LOST, both(1, "start", 40) + SECOND, set(), "after a save of step 40"),
        (LOST, FIRST + SECOND, {SeenSave(1, None)}, "torn save fetched"),
        (LOST, FIRST + SECOND + both(2, "torn", 0), set(), "from a torn save"),
        (LOST, [*FIRST, SECOND[0], SECOND[1]._replace(step=40)], set(), "different steps"),
        (LOST, FIRST + SECOND[:1], set(), "did not run on all its nodes"),
        (LOST, FIRST + SECOND + SECOND[:1], set(), "more often"),
        (task("failed"), FIRST[:1] + SECOND, set(), "started in part"),
        (task("failed"), FIRST + SECOND, set(), "for no cause"),
        (replace(LOST, state="queued"), FIRST, set(), "did not succeed"),
    ],
)
def test_what_ran_is_held_against_what_was_promised(view, entries, seen, fault):
    found = [*run_faults(SPEC, view, entries, Evidence()), *save_faults(view, entries, seen)]
    assert bool(found) == bool(fault) and all(fault in each for each in found)


@pytest.mark.parametrize(("full", "is_excused"), [((90, 110), True), ((80, 90), False)])
def test_only_a_disk_that_was_full_at_the_time_excuses_a_failure(full, is_excused):
    evidence = Evidence(full_times={"b": [full]})
    assert (not list(run_faults(SPEC, task("failed"), FIRST + SECOND, evidence))) == is_excused


def test_a_result_must_have_every_ranks_log_output_and_last_save(tmp_path):
    job, printed = SimpleNamespace(id="j", spec=SPEC), defaultdict(bytes)
    for folder in "ckpt", "model":
        (tmp_path / folder).mkdir()
    for rank, node in enumerate("ab"):
        assert len(list(result_faults(job, task(), printed, tmp_path))) == 5 - 2 * rank
        printed[0, 2, rank] = b"first\nlast of 0\n"
        (tmp_path / f"model/{rank}").write_text(f"j 0 2 {node} {STEPS}")
        write_save(tmp_path / "ckpt", STEPS, rank)
    assert not list(result_faults(job, task(), printed, tmp_path))
    write_save(tmp_path / "ckpt", STEPS - 1, 1)
    assert step_in(tmp_path / "ckpt", 2) is None

"""The promises hold under seeded faults, and the simulation notices when a safeguard is taken out."""

import msgspec
import pytest

from bidwire_node.agent.state_machine import ComputeNode
from bidwire_requester.state.entities import Task
from bidwire_requester.state.outbox import Outbox
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.volumes import Volume
from tests.faults import changes, checkpoints, later_starts
from tests.faults.scenario import STORIES, run_seed
from tests.faults.world import Journal

SEEDS = 300


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_promises_hold_under_faults(first):
    for seed in range(first, first + 50):
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"repeat with: python -m tests.faults --first {seed} --seeds 1")
            raise


def test_the_seeds_reach_every_kind_of_job_change_and_fault():
    missing = {"adopted", "returned", "node_lost", "node_stopped", "cancelled", "retried", "given_up"}
    missing |= {"extended", "pinned", "published", "fetched", "results_removed", "jobs_forgotten"}
    missing |= {"fired", "due", "updated", "labelled", "released", "node_forgotten", "checkpoint_saved"}
    missing |= {"rejected", "after", "after_any", "evicted by a drain", "prefetched"}
    for payload in (payload for seed in range(SEEDS) for payload in run_seed(seed).journal.payloads):
        for record in msgspec.msgpack.decode(payload):
            missing -= {record["type"], record.get("error"), *(key for key in record if record[key])}
            if any(grant[3] for award in record.get("awards", ()) for grant in award["grants"]):
                missing.discard("prefetched")
        if not missing:
            break
    assert not missing


def test_a_seed_repeats_exactly():
    assert run_seed(7).journal.payloads == run_seed(7).journal.payloads


def _run_all(story=None):
    for seed in range(SEEDS):
        if not story or story in STORIES[seed % len(STORIES)]:
            run_seed(seed)


def test_it_catches_a_journal_without_its_fence(monkeypatch):
    monkeypatch.setattr(Journal, "is_fenced", lambda self, expected: False)
    with pytest.raises((AssertionError, ClusterError)):
        _run_all()


def test_it_catches_a_node_that_applies_an_award_twice(monkeypatch):
    awarded = ComputeNode._awarded

    def forgetful(self, award):
        if award.first_seq not in self.table.attempts:
            self.applied = min(self.applied, award.first_seq - 1)
        awarded(self, award)

    monkeypatch.setattr(ComputeNode, "_awarded", forgetful)
    monkeypatch.setattr("tests.faults.promises.check_room", lambda node: None)  # It may notice first.
    with pytest.raises(AssertionError, match="started twice"):
        _run_all()


def test_it_catches_a_whole_disk_that_is_divided(monkeypatch):
    monkeypatch.setattr(Volume, "share_of", lambda self, request: request.size_bytes)
    with pytest.raises(AssertionError, match="two tasks share the whole disk"):
        _run_all()


def test_it_catches_replicas_on_one_node(monkeypatch):
    monkeypatch.setattr("bidwire_requester.kinds.verified._voters", lambda task: set())
    with pytest.raises(AssertionError, match="votes twice"):
        _run_all()


def test_it_catches_a_job_that_is_forgotten_with_an_unfetched_result(monkeypatch):
    monkeypatch.setattr("bidwire_requester.retention.jobs.must_stay", lambda state, job: False)
    with pytest.raises(AssertionError, match="has not fetched it"):
        _run_all()


def test_it_catches_a_store_that_makes_room_with_an_unfetched_result(monkeypatch):
    monkeypatch.setattr("bidwire_requester.retention.files.Standing.may_go", True)
    with pytest.raises(AssertionError, match="has not fetched it"):
        _run_all()


def test_it_catches_a_requester_that_speaks_before_it_commits(monkeypatch):
    def at_once(self):
        while self._held:
            yield self._held.popleft()[1]

    monkeypatch.setattr(Outbox, "release", at_once)
    with pytest.raises(AssertionError, match="journal"):
        _run_all()


def test_it_catches_a_schedule_that_does_not_move_on(monkeypatch):
    monkeypatch.setattr("bidwire_requester.start_times.first_start", lambda spec, now: now)
    with pytest.raises(AssertionError, match=r"twice for one time|repeat a firing"):
        _run_all(later_starts)


def test_it_catches_a_node_that_ignores_a_new_timeout(monkeypatch):
    monkeypatch.setattr(ComputeNode, "_set_timeout", lambda self, held, new: None)
    with pytest.raises(AssertionError, match="has not got the timeout"):
        _run_all(changes)


def test_it_catches_a_save_that_is_taken_however_late(monkeypatch):
    monkeypatch.setattr(Task, "may_save", lambda self, number, save: True)
    with pytest.raises(AssertionError, match=r"is current in place of|acknowledged, and lost"):
        _run_all(checkpoints)

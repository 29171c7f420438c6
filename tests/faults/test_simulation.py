"""The promises hold under seeded faults, and the simulation notices when a safeguard is taken out."""

import msgspec
import pytest

from bidwire_node.agent.state_machine import ComputeNode
from bidwire_requester.state.outbox import Outbox
from bidwire_shared.errors import ClusterError
from tests.faults.scenario import run_seed
from tests.faults.world import Journal

SEEDS = 300


@pytest.mark.parametrize("first", range(0, SEEDS, 100))
def test_promises_hold_under_faults(first):
    for seed in range(first, first + 100):
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"repeat with: python -m tests.faults --first {seed} --seeds 1")
            raise


def test_the_seeds_reach_adoption_eviction_hand_back_loss_and_every_kind_of_job():
    payloads = (payload for seed in range(150) for payload in run_seed(seed).journal.payloads)
    records = [record for payload in payloads for record in msgspec.msgpack.decode(payload)]
    kinds = {record["type"] for record in records}
    assert kinds >= {"adopted", "returned", "node_lost", "node_stopped", "cancelled", "retried"}
    assert kinds >= {
        "given_up",
        "extended",
        "pinned",
        "published",
        "fetched",
        "results_removed",
        "jobs_forgotten",
    }
    assert any(record.get("rejected") for record in records)
    assert any(record.get("after") for record in records)
    assert any(record.get("error") == "evicted by a drain" for record in records)
    assert any(
        grant[3] for record in records for award in record.get("awards", ()) for grant in award["grants"]
    )


def test_a_seed_repeats_exactly():
    assert run_seed(7).journal.payloads == run_seed(7).journal.payloads


def _run_all():
    for seed in range(SEEDS):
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

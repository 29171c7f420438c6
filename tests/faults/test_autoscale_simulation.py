"""Autoscaling keeps its promises under seeded faults, and the simulation notices a safeguard taken out."""

import pytest

from bidwire_requester.autoscale.pool import Pool
from bidwire_requester.autoscale.scaler import Autoscaler
from tests.faults.autoscale import run_seed

SEEDS = 60


def _run(seeds):
    for seed in seeds:
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"repeat with: python -m tests.faults.autoscale --first {seed} --seeds 1")
            raise


def test_promises_hold_under_faults():
    _run(range(SEEDS))


def test_a_seed_repeats_exactly():
    assert run_seed(6).journal.payloads == run_seed(6).journal.payloads


def test_it_catches_a_scaler_that_believes_its_books_and_not_the_node(monkeypatch):
    monkeypatch.setattr(
        Autoscaler,
        "_is_confirmed_empty",
        lambda self, node_state: not self._cluster.state.live[node_state.name],
    )
    with pytest.raises(AssertionError, match="terminated as idle"):
        _run(range(0, 2000, 10))


def test_it_catches_a_leader_that_overlooks_the_launches_of_the_last(monkeypatch):
    start = Pool.__init__

    def forgetful(self, *args):
        start(self, *args)
        self.watches = {node: watch for node, watch in self.watches.items() if watch.instance.ids}

    monkeypatch.setattr(Pool, "__init__", forgetful)
    with pytest.raises(AssertionError, match=r"were needed|leaked"):
        _run(range(1, 2000, 2))


def test_it_catches_a_leader_that_repeats_a_launch_without_a_look(monkeypatch):
    start = Pool.__init__

    def hasty(self, *args):
        start(self, *args)
        for watch in self.watches.values():
            watch.stage = "absent" if watch.stage == "asked" else watch.stage

    monkeypatch.setattr(Pool, "__init__", hasty)
    monkeypatch.setattr(Pool, "has_listed", True)
    with pytest.raises(AssertionError, match="were needed"):
        _run(range(1, 2000, 2))

"""Telling whether the kernel killed a task for the machine's memory."""

import time

import pytest

from bidwire_node.keeper.processes import oom


@pytest.mark.parametrize("was_idle", [False, True])
def test_a_kill_counts_though_the_keeper_stalled_but_not_if_no_task_ran(monkeypatch, was_idle):
    monkeypatch.setattr(oom, "_count", lambda: 0)
    kills = oom.OomKills()
    monkeypatch.setattr(oom, "_count", lambda: 1)
    kills.sample(time.monotonic() + 60, was_idle)
    assert kills.any_lately() != was_idle
    kills.sample(time.monotonic() + 62)
    assert not kills.any_lately()

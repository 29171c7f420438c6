"""Which states of the ranks' parts of a checkpoint make one save, and when that counts."""

import random

import pytest
from msgspec.structs import replace

from bidwire_requester.attempts.matching_parts import matching_parts
from bidwire_requester.attempts.save_rounds import SaveRounds
from bidwire_requester.state.entities import Attempt
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.transfer import OfferParts, PartState, Result


def states(starts, until, ending="", has_files=True):
    """A rank's, each with its place as its id. The first is the one that it started with."""
    ends, before = [*starts[1:], until], [starts[0], *starts]
    found = [
        PartState(at, 0, since, ends[at], before[at], has_files=has_files or at > 0, is_saved=not at)
        for at, since in enumerate(starts)
    ]
    found[:2] = (replace(state, is_early=True) for state in found[:2])
    return [*found[:-1], replace(found[-1], ending=ending)]


def chosen(*ranks, ends_with_rank_0=False):
    return [part.id for part in matching_parts(ranks, ends_with_rank_0)]


@pytest.mark.parametrize("seed", range(20))
def test_shards_of_different_steps_never_match_whenever_a_rank_hangs_or_dies(seed):
    rng, period_s, progressed = random.Random(seed), random.Random(seed).choice([2, 30, 3600]), 0
    most_lag_s = min(0.3 * period_s, 50)
    starts = [[0, *(step * period_s + rng.uniform(0, most_lag_s) for step in range(1, 6))] for _ in range(4)]
    for _ in range(100):
        now = rng.uniform(0, 6 * period_s)
        seen = [[at for at in its if at <= now] for its in starts]
        # One that hangs amid a save holds up the others for good, and is seen standing still.
        until = now + rng.choice([0, 10 * period_s]) * (min(map(len, seen)) > 1)
        offered = [states(its, until, has_files=False) for its in seen]
        # A state is offered only once it has been seen whole.
        whole = [[it for it in its if not it.id or it.until - it.since >= 1] for its in offered]
        steps = chosen(*whole)
        assert len(set(steps)) == 1
        assert steps[0] >= min(map(len, seen)) - 2
        progressed += steps[0] == max(map(len, seen)) - 1
    assert progressed > 20


def test_what_rank_0_writes_alone_counts_once_the_others_have_had_time():
    def at(now):
        return chosen(states([0, 600, 1200], now), states([0], now, has_files=False))

    assert (at(1230), at(1261)) == ([1, 0], [2, 0])


@pytest.mark.parametrize("has_files", [False, True])
@pytest.mark.parametrize("other", [[0, 0.002], [0, 0.3], [0.2, 0.21]])
def test_ranks_that_write_as_they_start_match_and_only_with_each_other(other, has_files):
    first, second = states([0, 0.01], 5, has_files=has_files), states(other, 5, has_files=has_files)
    assert (chosen(first, second), chosen(first, second[:1])) == ([1, 1], [0, 0])


def test_a_rank_that_wrote_only_once_holds_up_only_one_save():
    assert chosen(states([0, 100, 200], 290), states([0, 101], 290)) == [1, 1]
    assert chosen(states([0, 100, 200, 300], 390), states([0, 101], 390)) == [3, 1]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (states([0, 100, 170], 170, "saved"), [2, 2]),
        (states([0, 100], 150, "finished"), [2, 1]),
        (states([0], 150, "obeyed", has_files=False), [2, 0]),
        # Its shard is missing.
        (states([0, 100], 150, "obeyed"), [1, 1]),
        (states([0, 100], 150, "left"), [1, 1]),
        (states([0], 165, "left", has_files=False), [1, 0]),
    ],
)
def test_a_save_on_the_stop_signal_counts_only_if_every_rank_had_its_chance(other, expected):
    assert chosen(states([0, 100, 161], 161, "saved"), other) == expected


def test_members_that_are_stopped_because_rank_0_has_finished_have_finished_too():
    ranks = states([0, 100, 200], 200, "finished"), states([0, 100, 199], 199.5, "left")
    assert (chosen(*ranks), chosen(*ranks, ends_with_rank_0=True)) == ([1, 1], [2, 2])


class Gang:
    """Two members that have each written once. Rank 1's clock is far ahead."""

    def __init__(self):
        self.members = [Attempt("j", 0, 1, "ab"[rank], 1, started_at=1.0, rank=rank) for rank in range(2)]
        self.rounds = SaveRounds(JobSpec(nodes=2, checkpoint="ckpt"), 0, 0.0, 600.0)

    def offer(self, rank, now, **fields):
        ahead = 5000 * rank
        offer = OfferParts(
            Result("j", 0, 1, rank=rank), now + ahead, states([ahead, ahead + 100], now + ahead)
        )
        if whole := self.rounds.hear(replace(offer, **fields), self.members, now, now):
            self.rounds.commit(whole)
        return self.rounds.answer(rank, self.members, now)

    def begin(self):
        assert not any(self.offer(rank, now).save for now in (500, 599) for rank in range(2))
        answer = self.offer(0, 600)
        assert answer.state == 1
        return answer.save


def test_a_save_counts_once_it_is_due_and_every_rank_has_stored_its_part():
    save = (gang := Gang()).begin()
    assert gang.offer(0, 601, stored=save).current == 0
    assert gang.offer(1, 602, stored=save).current == save


def test_a_round_ends_without_a_save_when_a_node_is_lost():
    save = (gang := Gang()).begin()
    assert gang.offer(0, 601, is_last=True).others_run
    gang.members[1].state = "lost"
    answer = gang.offer(0, 602, stored=save, is_last=True)
    assert (answer.current, answer.save, answer.is_over) == (0, 0, True)


def test_the_last_member_waits_for_one_that_has_ended_but_not_for_ever():
    gang = Gang()
    gang.offer(1, 200, is_last=True)
    gang.members[1].state = "failed"
    answer = gang.offer(0, 201, is_last=True)
    assert not (answer.others_run or answer.is_over)
    assert gang.offer(0, 231, is_last=True).is_over


def test_a_member_whose_end_is_not_reported_is_waited_for_through_an_outage():
    gang = Gang()
    gang.offer(1, 200, is_last=True)
    assert not gang.offer(0, 290, is_last=True).is_over


@pytest.mark.parametrize(
    ("stop", "ending", "may_end"),
    [(None, "left", True), (None, "finished", False), ("preempt", "saved", False)],
)
def test_only_an_end_that_stops_the_others_is_reported_before_the_save(stop, ending, may_end):
    gang = Gang()
    gang.members[0].stop = stop
    assert gang.offer(0, 200, is_last=True, states=states([0, 100], 200, ending)).others_run == may_end

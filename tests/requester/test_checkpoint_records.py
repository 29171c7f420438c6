"""What the journal makes of saves: which is current, what a loss costs, and which files may go."""

import math
import time

from msgspec.structs import replace

from bidwire_requester.config.settings import Config
from bidwire_requester.kinds import kind_of
from bidwire_requester.kinds.batch import MAX_LOSSES, Ending
from bidwire_requester.retention.files import FileRules, StoredFile
from bidwire_requester.retention.jobs import must_stay
from bidwire_requester.state import records
from bidwire_requester.state.durable import State
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.protocol.transfer import Result
from tests.faults.scenario import node


class Run:
    """One task, on the node `a`."""

    def __init__(self):
        self.state, self.number = State(), 0
        self.state.record(records.NodeJoined("id", 1, "", 0, node("a", 1), 0))
        self.state.record(records.Submitted("j", "me", JobSpec(("true",), checkpoint="ckpt"), 1))
        self.job = self.state.jobs["j"]
        self.award()
        self.task = self.job.tasks[0]

    def award(self):
        self.number += 1
        self.state.record(records.Awarded("j", "a", self.number, [Grant(0, self.number)]))

    def save(self, number, save, advanced=True):
        self.state.record(records.CheckpointSaved("j", 0, number, save, 1, 100, advanced))
        return self.task.checkpoint.number, self.task.checkpoint.save

    def end(self, state):
        then = kind_of(self.job.spec).outcome(self.job, self.task.attempts[-1], Ending(state)).then
        self.state.record(records.AttemptEnded("a", self.number, 2, state, then))
        return then

    def goes(self, number, save, later=(), **config):
        """For room, and for its age. The `later` saves are stored too."""
        file, *others = (StoredFile("key", 100, 1, Result("j", 0, number, it)) for it in (save, *later))
        rules = FileRules(self.state, time.time(), [file, *others])
        return bool(rules.to_free([file], 100)), bool(rules.expired([file], replace(Config(), **config)))


def test_a_lost_attempt_may_save_until_the_next_is_awarded():
    run = Run()
    assert run.save(1, 20) == (1, 20) == run.save(1, 10)
    run.end("lost")
    assert run.save(1, 30) == (1, 30)
    run.award()
    assert run.save(1, 40) == (1, 30)
    assert run.save(2, 5) == (2, 5) == run.save(1, 50)
    again = State()
    again.load(run.state.snapshot())
    assert again.jobs["j"].tasks[0] == run.task


def test_a_lost_attempt_is_not_adopted_once_another_was_awarded_though_that_is_handed_back():
    """Its saves were refused meanwhile, so it would run on with none."""
    run = Run()
    run.end("lost")
    assert run.state.adoptable("a", 1)
    run.award()
    run.state.record(records.AttemptReturned("a", 2, at=3))
    assert run.task.state == "queued" and not run.state.adoptable("a", 1)


def test_only_losses_without_progress_add_up():
    run = Run()
    for save in range(1, 3 * MAX_LOSSES):
        run.save(run.number, save)
        assert run.end("lost") == "queued"
        run.award()
    for _ in range(MAX_LOSSES):
        run.save(run.number, 1, advanced=False)
        assert run.end("lost") == "queued"
        run.award()
    assert run.end("lost") == "failed"


def test_a_save_that_may_yet_be_reported_stays_however_old_until_a_later_one_is_stored():
    run = Run()
    run.save(1, 1)
    assert run.goes(1, 2) == (False, False)
    assert run.goes(1, 2, later=[3]) == (True, True)
    run.end("lost"), run.award()
    assert run.goes(1, 2) == (True, True)


def test_the_current_save_stays_until_the_task_has_succeeded_and_it_is_fetched():
    run, fetched = Run(), records.ResultsFetched("j", [], [(0, 2)])
    run.save(1, 1), run.save(1, 2)
    run.state.record(fetched)
    assert run.goes(1, 1) == (True, True)
    assert run.goes(1, 2, keep_files_s=0, keep_unfetched_s=0) == (False, False)
    assert run.end("failed") == "failed"
    assert run.goes(1, 2, keep_files_s=0, keep_unfetched_s=math.inf) == (False, False)
    assert must_stay(run.state, run.job)
    run.state.record(records.Retried("j", [(0, 1)], "token", 3))
    run.award()
    run.save(2, 3)
    run.end("succeeded")
    run.state.record(fetched)
    assert run.goes(2, 3, keep_files_s=0) == (False, False) and must_stay(run.state, run.job)
    run.state.record(replace(fetched, checkpoints=[(0, 3)]))
    assert run.goes(2, 3, keep_files_s=0) == (True, True) and not must_stay(run.state, run.job)

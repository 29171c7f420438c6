"""The search for the fewest nodes."""

import itertools
import multiprocessing
import os
import random
import threading

import pytest

from bidwire.simulator.buying import search as search_module
from bidwire.simulator.buying.bounds import least_possible
from bidwire.simulator.buying.candidates import Candidate
from bidwire.simulator.buying.least import least
from bidwire.simulator.buying.search import search
from bidwire.simulator.buying.side_by_side import side_by_side
from bidwire.simulator.buying.trial import Goal, run_trial
from bidwire.simulator.cluster import Timing
from bidwire.simulator.replay import replay
from bidwire.simulator.trace import TraceJob, TraceNode
from bidwire.simulator.workload import Workload
from bidwire_shared.errors import BidwireError, InputError
from bidwire_shared.model.resources import Device, Hardware, Resources


def machine(name, gpus, cpus=8, model="T4"):
    return TraceNode(name, Hardware(cpus * 1000, 2**35, 0, (Device(model),) * gpus))


def job(name, gpus, at=0, runs_s=100, cpus=1, models=(), **fields):
    need = Resources(cpus * 1000, gpu_milli=int(gpus * 1000), gpu_models=models)
    return TraceJob(name, need, None, at, runs_s, **fields)


def find(nodes, jobs, new, timing=None, goal=None):
    return search(Workload(nodes, lambda _: jobs, timing), [Candidate(new)], goal or Goal())[0]


def exhaustive(nodes, jobs, new, timing, goal):
    """Whether each count works, by whole replays of the kind that `simulate` makes."""
    for count in range(sum(each.node_count for each in jobs) + 1):
        run = replay(Candidate(new).added_to(nodes, count), jobs, "auto", timing=timing)
        late = run.summary.rejected + sum(wait > goal.max_wait_s for wait in run.waits.values())
        yield late <= len(jobs) * (100 - goal.percentile) / 100


def random_case(rng):
    nodes = [machine(f"old{n}", rng.choice([1, 2, 4]), model=rng.choice(["T4", "A10"])) for n in range(2)]
    jobs = [
        job(
            f"job{n}",
            rng.choice([0.3, 0.5, 0.7, 1, 1, 2]),
            rng.randrange(40),
            rng.choice([5, 20, 60, 500]),
            rng.choice([1, 2, 5]),
            ("A10",) if rng.random() < 0.08 else (),
            owner=rng.choice("ab"),
            node_count=2 if rng.random() < 0.1 else 1,
        )
        for n in range(rng.randint(5, 9))
    ]
    timing = rng.choice([None, Timing(), Timing(), Timing(checkpoint_every_s=10, min_runtime_s=5)])
    goal = Goal(rng.choice([0, 15, 50]) if timing else 0, rng.choice([100, 100, 100, 80]))
    return nodes, jobs, machine("new", rng.choice([1, 2, 2]), rng.choice([6, 12])), timing, goal


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)], ids=len)
def test_small_cases_get_the_count_that_an_exhaustive_search_finds(seeds):
    answers = set()
    for seed in seeds:
        case = random_case(random.Random(seed))
        expected = next((count for count, works in enumerate(exhaustive(*case)) if works), None)
        found = find(*case)
        assert (found.purchase.count, found.least.checked_from) == (expected, 0), seed
        assert found.purchase.unplaceable or expected is not None, seed
        answers.add(expected)
    assert len(answers) > 3


def test_a_count_is_found_although_one_more_fails():
    """With two new nodes `short` does not wait, so `long` gets the old one just before `wide` comes."""
    nodes, new = [machine("old", 2)], machine("new", 1, cpus=16)
    jobs = [
        job("first", 2, 0, 10, cpus=8),
        job("fits only the new", 1, 0, 1000, cpus=16),
        job("short", 1, 1, 10, cpus=8),
        job("long", 1, 2, 1000, cpus=8),
        job("wide", 2, 12, 1, cpus=8, owner="bob"),
    ]
    case = nodes, jobs, new, Timing(), Goal(20)
    assert list(exhaustive(*case)) == [False, True, False, True, True, True]
    assert find(*case).purchase.count == 1


@pytest.mark.parametrize("step", [1, 3])
def test_every_pattern_of_counts_that_work_gives_its_first(step):
    for pattern in itertools.product([False, True], repeat=9):
        works = [*pattern, True]
        assert least(works.__getitem__, 0, 9, step, checks=9) == (works.index(True), 0)


def test_a_large_search_takes_few_trials_and_says_how_far_it_checked():
    tried = []

    def works(count):
        tried.append(count)
        return count >= 700 or count == 697

    assert least(works, 1, 10_000, 20, checks=4) == (697, 693)
    assert len(tried) == len(set(tried)) < 25


def test_jobs_that_no_number_would_help_are_named_and_the_rest_is_planned_for():
    rare = [job(f"rare{n}", 1, models=("A10",)) for n in range(2)]
    jobs = [job("huge", 8), *rare, *(job(f"plain{n}", 1) for n in range(5))]
    found = find([machine("old", 1, model="A10")], jobs, machine("new", 2))
    assert (found.purchase.count, found.purchase.unplaceable) == (None, ["huge", "rare1"])
    assert found.least.added == 3


def test_a_percentile_lets_some_jobs_be_late_and_still_names_the_hopeless():
    jobs = [job("huge", 8), *(job(f"plain{n}", 1) for n in range(9))]
    found = find([machine("old", 1)], jobs, machine("new", 1), Timing(), Goal(0, 80))
    assert (found.purchase.count, found.purchase.unplaceable) == (7, ["huge"])


def test_the_bound_counts_what_must_run_at_one_time():
    jobs, old, new = (
        [job(f"j{n}", 1, at=n, runs_s=100) for n in range(10)],
        [machine("old", 2)],
        machine("new", 2),
    )
    bounds = [least_possible(old, jobs, new.hardware, Timing(), wait_s, 0) for wait_s in (0, 95, 100)]
    assert bounds == [4, 2, 0]


def test_a_hopeless_replay_ends_early():
    jobs, parts = [job(f"j{n}", 1, at=n) for n in range(1000)], []
    trial = run_trial([machine("old", 1)], jobs, Timing(), Goal(10), 0, (), parts.append)
    assert not trial.meets() and max(parts) < 0.05


def test_an_answer_that_was_not_checked_all_the_way_down_says_so(monkeypatch):
    monkeypatch.setattr(search_module, "_CHECK_BUDGET", 0)
    found = find([machine("old", 1)], [job(f"j{n}", 0.51) for n in range(21)], machine("new", 1))
    assert found.least == (20, 16)


def refuse(_):
    raise InputError("no")


@pytest.mark.parametrize(
    ("search", "message"), [(refuse, "no"), (lambda _: os._exit(1), "a search died")], ids=["error", "death"]
)
def test_a_search_that_fails_ends_the_others(search, message, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.setattr("sys.platform", "linux")
    with pytest.raises(BidwireError, match=message):
        side_by_side([lambda _: threading.Event().wait(), search], lambda *_: None)
    assert multiprocessing.active_children() == []

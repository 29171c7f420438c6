"""Which results an input `job:JOB/PATH` stands for, who may read them, and for how long they stay."""

import pytest

from bidwire_requester.retention.jobs import must_stay
from bidwire_requester.server.job_inputs import is_input, list_accepted
from bidwire_requester.state import records
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import Input, JobSpec, Producer
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.protocol.transfer import ListAccepted, Result
from bidwire_shared.wire import encode
from tests.faults.driving import call, cluster, restart_requester, submit
from tests.faults.scenario import job, node


def produced(count):
    """The job `p`, whose task 0 succeeded at its second attempt."""
    state = State()
    state.record(records.NodeJoined("id", 1, "", 0, node("a", 1), 0))
    state.record(records.Submitted("p", "me", JobSpec(("true",), count=count, outputs=("out",)), 1))
    runs = [(0, 1, "failed", "queued"), *((i, 1 + (i == 0), "succeeded", "succeeded") for i in range(count))]
    for seq, (index, number, ending, then) in enumerate(runs, 1):
        state.record(records.Awarded("p", "a", seq, [Grant(index, number)]))
        state.record(records.AttemptEnded("a", seq, 2, ending, then, result=f"cluster://p/{index}/{number}"))
    return state


def add_reader(state, name, source, **fields):
    spec = JobSpec(("true",), inputs=(Input(source, "data", producer=Producer("cluster")),), **fields)
    state.record(records.Submitted(name, "me", spec, 3))


def test_ten_thousand_results_are_listed_in_small_messages():
    add_reader(state := produced(10_001), "r", "job:p/out")
    pages = [list_accepted(state, ListAccepted("r", "p", "out"))]
    while pages[-1].more:
        pages.append(
            list_accepted(state, ListAccepted("r", "p", "out", pages[-1].start + len(pages[-1].numbers)))
        )
    assert [number for page in pages for number in page.numbers] == [2] + [1] * 10_000
    assert max(len(encode(page)) for page in pages) < 50_000


def test_a_node_may_read_only_the_accepted_results_that_its_tasks_name():
    state = produced(3)
    add_reader(state, "all", "job:p/out")
    add_reader(state, "each", "job:p/{{item}}/out", matrix={"item": ("2", "1")}, count=2)
    state.record(records.Submitted("other", "me", JobSpec(("true",)), 3))

    def readable(job):
        results = [
            Result("p", 0, 1),
            Result("p", 0, 2),
            Result("p", 0, 2, 5),
            Result("p", 1, 1),
            Result("p", 2, 1),
        ]
        return [(r.index, r.number) for r in results if is_input(state, [Attempt(job, 0, 1, "a", 9)], r)]

    assert [readable(job) for job in ("all", "each", "other")] == [[(0, 2), (1, 1), (2, 1)], [(2, 1)], []]
    with pytest.raises(ClusterError, match="no such input"):
        list_accepted(state, ListAccepted("other", "p", ""))


def test_a_schedule_and_its_jobs_keep_what_they_read_even_from_a_removal_that_was_under_way():
    state = produced(1)
    state.record(records.ResultsFetched("p", [(0, 1), (0, 2)]))
    add_reader(state, "nightly", "job:p/out", cron="0 0 * * *")
    state.record(records.ResultsRemoved("p", [(0, 1), (0, 2)], "for room"))
    assert [attempt.result_removed for attempt in state.jobs["p"].tasks[0].attempts] == ["for room", ""]
    state.record(records.Fired("nightly", "made", "made", 4, 5))
    state.record(records.Cancelled("nightly", [(0, 1)], 5))
    state.load(state.snapshot())
    assert must_stay(state, state.jobs["p"]) and not state.jobs["made"].is_deferred
    assert list_accepted(state, ListAccepted("made", "p", "out")).numbers == [2]
    state.record(records.Cancelled("made", [(0, 1)], 6))
    assert not must_stay(state, state.jobs["p"])


def test_a_repeated_submission_keeps_its_job_and_after_any_does_not_release_a_reader():
    world = cluster(node("a"))
    first = submit(world, job(1, name="prep", outputs=("out",), select="no=node"))
    request = api.Submit(
        [api.NewJob("reader", job(1, inputs=(Input("job:prep", "d"),), after_any=("prep",)))]
    )
    call(world, request)
    submit(world, job(1, name="prep"))
    restart_requester(world)
    assert [receipt.id for receipt in call(world, request)] == ["reader"]
    call(world, api.Cancel(first.id))
    assert list(world.journal.committed.jobs["reader"].awaits) == [first.id]

"""The state machine's part in preparing and publishing, with the test as keeper and stager."""

import errno

import pytest
from msgspec.structs import replace

from bidwire_node.agent.state_machine import STOPPED_PUBLISHING_S, ComputeNode
from bidwire_node.check_result import ACCEPTED
from bidwire_node.events import (
    Cleared,
    Delivered,
    Finish,
    Leaving,
    Postponed,
    Prepared,
    Shipped,
    Stalled,
    Unprepared,
)
from bidwire_node.keeper.processes import spawn
from bidwire_node.keeper.protocol import Exited, Identity, Inventory, Kept, Spawn, Staged
from bidwire_shared.model.job import Input, JobSpec, Verify
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Hardware
from bidwire_shared.protocol.messages import (
    Ack,
    Ask,
    Award,
    Bid,
    Down,
    Ended,
    Grant,
    Leader,
    Returned,
    Started,
    Stop,
)

SPEC = JobSpec(("train",), outputs=("out/",))
IDENTITY = Identity("job", 0, 1, 1000, staged=Staged("process", "/folder", ("out/",)))
ORDER = Spawn(1, IDENTITY, ("train",), {}, 100)
EXITED = Exited(1, 20.0, exit_code=0, started_at=10.0)


class Node:
    def __init__(self, *kept):
        self.machine = ComputeNode("id", 1, "", 0, NodeInfo("n", Hardware(1000, 0, 0)), lambda *_: ACCEPTED)
        self.now, self.said = 0.0, []
        self.first = self.step(Inventory(list(kept)))

    def step(self, *events):
        output = self.machine.step(events, self.now)
        self.said += output.up.items if output.up else ()
        return output

    def hear(self, *items):
        return self.step(Down(Leader("cluster", 1), "id", 1, 0, list(items)))

    def award(self, spec=SPEC, values=()):
        return self.hear(Award(1, "job", spec, [Grant(0, 1, values=values)]))

    def last(self, kind):
        return next((item for item in reversed(self.said) if isinstance(item, kind)), None)

    @property
    def is_free(self):
        return self.machine.table.room.cpu_milli == 1000


def publishing(exited=EXITED):
    node = Node(Kept(1, IDENTITY, 10.0, exited=exited))
    node.step(Cleared(1))
    return node


def test_a_staged_attempt_holds_its_room_until_cleared_and_ends_once_published():
    node = Node()
    output = node.award()
    assert (len(output.prepares), output.launches, node.is_free, node.last(Started)) == (1, [], False, None)
    assert node.step(Prepared(1, ORDER)).spawns == [ORDER]
    assert node.step(EXITED).finishes == [Finish(IDENTITY, EXITED)]
    assert (node.is_free, node.last(Started)) == (False, None)
    node.step(Cleared(1))
    node.now += 0.5
    node.step()
    assert node.last(Started).at == 10.0
    node.now += 3600
    node.step()
    assert (node.is_free, node.last(Ended)) == (True, None)
    node.step(Delivered(1, "there", "digest"))
    assert node.last(Ended) == Ended(1, 20.0, "exited", 0, started_at=10.0, result="there", digest="digest")
    assert node.hear(Ack(ended=[1])).forgets == [1]


@pytest.mark.parametrize(("cause", "rerun"), [(errno.ENOSPC, True), (errno.EACCES, False)])
def test_a_task_that_a_full_disk_kept_from_starting_is_not_to_blame(cause, rerun):
    node = Node()
    node.award(JobSpec(("true",)))
    error = f"cannot record the task: {spawn.cause(OSError(cause, 'no'))}"
    node.step(Exited(1, 20.0, exit_code=125, error=error))
    assert node.last(Ended).rerun == rerun


def test_a_task_that_printed_nothing_leaves_nothing_in_the_log_shipper():
    node = publishing()
    assert node.first.growths == node.step(Delivered(1, "there")).growths == []


def test_an_end_waits_for_the_log_as_well():
    node = publishing(replace(EXITED, stdout_bytes=5))
    assert [growth.final for growth in node.first.growths] == [False]
    assert [growth.final for growth in node.step(Delivered(1, "there")).growths] == [True]
    assert node.last(Ended) is None
    node.step(Shipped(1))
    assert node.last(Ended).result == "there"


def test_a_sweep_is_filled_and_stays_on_the_fast_path():
    output = Node().award(JobSpec(("echo", "{{lr}}", "{{index}}"), matrix={"lr": ()}), ("$(id) 'x'",))
    assert (output.launches[0].spec.command, output.prepares) == (("echo", "$(id) 'x'", "0"), [])


def test_a_value_that_leaves_the_folder_fails_its_task_alone():
    node = Node()
    output = node.award(replace(SPEC, outputs=("{{item}}",), matrix={"item": ()}), ("../etc",))
    assert (output.prepares, node.is_free, node.last(Ended).exit_code) == ([], True, 125)
    assert "'../etc'" in node.last(Ended).error


def test_a_failed_preparation_is_the_tasks_end():
    node = Node()
    node.award()
    node.step(Unprepared(1, 5.0, 127, "no such image"))
    assert (node.last(Ended), node.is_free) == (Ended(1, 5.0, "exited", 127, "no such image"), True)


@pytest.mark.parametrize("interrupt", [lambda node: node.hear(Stop([1])), lambda node: node.step(Leaving())])
def test_an_attempt_interrupted_while_preparing_goes_back_and_never_starts(interrupt):
    node = Node()
    node.award()
    assert interrupt(node).abandons == [1]
    assert node.last(Returned).seq == 1
    assert (node.step(Prepared(1, ORDER)).spawns, node.is_free) == ([], True)


def test_a_new_keeper_takes_over_an_attempt_that_is_being_prepared():
    node = Node()
    node.award()
    node.step(Inventory([]))
    assert node.step(Prepared(1, ORDER), Inventory([])).spawns == [ORDER]
    assert node.last(Returned) is None


def test_a_new_agent_resumes_publishing_and_a_new_keeper_does_not_repeat_it():
    kept = Kept(1, IDENTITY, 10.0, exited=EXITED)
    node = Node(kept)
    assert (node.first.finishes, node.is_free) == ([Finish(IDENTITY, EXITED)], False)
    assert node.step(Inventory([kept])).finishes == []
    assert node.award().prepares == []


def test_an_attempt_whose_outputs_are_in_doubt_is_lost_though_it_exited_well():
    node = Node(Kept(1, IDENTITY, 10.0, exited=EXITED))
    node.step(Cleared(1, "the machine restarted", lost=True), Delivered(1, "there"))
    assert node.last(Ended) == Ended(1, 20.0, "lost", 0, "the machine restarted", 10.0, result="there")


def test_a_stop_lets_publishing_finish_but_not_for_ever():
    patient, cut = publishing(), publishing()
    for node in patient, cut:
        node.hear(Stop([1]))
        node.now += STOPPED_PUBLISHING_S - 1
        assert node.hear(Stop([1])).abandons == []
    patient.step(Delivered(1, "there"))
    assert (patient.last(Ended).how, patient.last(Ended).result) == ("exited", "there")
    cut.now += 1
    assert cut.hear(Stop([1])).abandons == [1]
    cut.step(Delivered(1, "late"))
    assert (cut.last(Ended).how, cut.last(Ended).exit_code, cut.last(Ended).result) == ("stopped", 0, None)


def test_a_stop_does_not_wait_for_a_full_store():
    node = publishing()
    node.step(Stalled(1))
    assert (node.hear(Stop([1])).abandons, node.last(Ended).how) == ([1], "stopped")


def test_a_postponed_attempt_goes_back_with_its_reason_and_frees_its_room():
    node = Node()
    node.award()
    node.step(Postponed(1, "another writes it"))
    assert (node.last(Returned), node.is_free) == (Returned(1, "another writes it"), True)


@pytest.mark.parametrize(
    ("code", "error", "expected"),
    [
        (0, None, "out/ is missing"),
        (3, None, "exit code 3; also, out/ is missing"),
        (124, "timed out", "timed out; also, out/ is missing"),
    ],
)
def test_a_missing_output_fails_the_task_and_hides_no_earlier_cause(code, error, expected):
    node = publishing(replace(EXITED, exit_code=code, error=error))
    node.step(Delivered(1, error="out/ is missing"))
    assert (node.last(Ended).exit_code, node.last(Ended).error) == (code, expected)


@pytest.mark.parametrize(
    ("fields", "follow_on"),
    [
        ({}, 5),
        ({"outputs": ("out",)}, 0),
        ({"inputs": (Input(target="a"),), "outputs": ("out",)}, 5),
        ({"inputs": (Input("upload:/a", "a", sha256="0" * 64),)}, 5),
        ({"inputs": (Input("upload:/a", "a", sha256="0" * 64, in_parts=True),)}, 0),
        ({"inputs": (Input("https://example.org/a", "a"),)}, 0),
        ({"verify": Verify()}, 0),
        ({"engine": "wasm"}, 0),
    ],
)
def test_only_jobs_that_start_quickly_get_follow_on_bids(fields, follow_on):
    node = Node()
    node.hear(Ask(1, "job", JobSpec(("true",), **fields), node.machine.table.room, follow_on=5))
    assert node.last(Bid).follow_on == follow_on

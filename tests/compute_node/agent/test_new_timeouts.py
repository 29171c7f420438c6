"""A new timeout reaches an attempt in whatever phase it is."""

from bidwire_node.events import Prepared
from bidwire_node.keeper.protocol import Exited, Kept, SetTimeout
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.messages import Award, Grant, NewTimeout
from tests.compute_node.agent.test_staged_attempts import IDENTITY, ORDER, Node


def test_one_that_runs_hears_of_each_change_once_also_under_a_new_agent():
    node = Node(Kept(1, IDENTITY, 10.0))
    assert node.hear(NewTimeout([1, 7], 60)).timeouts == [SetTimeout(1, 60)]
    assert node.hear(NewTimeout([1], 60)).timeouts == []
    assert node.hear(NewTimeout([1], None)).timeouts == [SetTimeout(1, None)]


def test_one_that_is_being_prepared_starts_with_it():
    node = Node()
    node.award()
    assert node.hear(NewTimeout([1], 60)).timeouts == [SetTimeout(1, 60)]
    assert [order.timeout_s for order in node.step(Prepared(1, ORDER)).spawns] == [60]


def test_one_that_waits_for_room_starts_with_it():
    node = Node()
    node.hear(Award(1, "job", JobSpec(("a",), timeout_s=5), [Grant(0, 1), Grant(1, 1, follow_on=True)]))
    node.hear(NewTimeout([2], 60))
    assert [launch.spec.timeout_s for launch in node.step(Exited(1, 1.0, exit_code=0)).launches] == [60]

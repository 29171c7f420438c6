"""When a task with an idle timeout is warned, and when it is ended."""

from types import SimpleNamespace

from bidwire_node.agent.idle_watch import IdleWatch
from bidwire_node.keeper.protocol import TIMED_OUT, Identity


def watch(busy_at=(), limit_s=3600):
    """Each minute's events over five hours."""
    held = SimpleNamespace(identity=Identity("job", 0, 1, idle_timeout_s=limit_s), phase="running")
    events, ends, minute = [], [], 0
    idle = IdleWatch(
        None, SimpleNamespace(attempts={7: held}), lambda: {7} if minute in busy_at else set(), ends.append
    )
    for minute in range(300):
        events += [(minute, warning.text.rpartition(": ")[2]) for warning in idle.look(60.0 * minute)]
        if ends:
            return [*events, (minute, ends[0].exit_code)]
    return events


def test_it_is_warned_ten_minutes_before_its_end():
    assert watch() == [(50, "it ends in 10m, unless that changes"), (60, TIMED_OUT)]


def test_any_use_starts_the_time_again_also_after_the_warning():
    assert [minute for minute, _ in watch(busy_at=(30, 85))] == [81, 136, 146]


def test_a_task_in_use_or_without_the_limit_is_left_alone():
    assert watch(busy_at=range(0, 300, 45)) == watch(limit_s=None) == []

"""What one member's start or end does to its attempt across nodes, and to the other members."""

from bidwire_requester.state import records
from bidwire_requester.state.entities import Attempt, Job, Task

_GRACE_AFTER_LOSS_S = 10.0


def note_start(whole: Attempt, member: Attempt) -> None:
    whole.started_at = whole.started_at or member.started_at
    whole.fresh_folder |= member.fresh_folder


def member_ended(job: Job, task: Task, member: Attempt, record: records.AttemptEnded) -> None:
    whole = task.attempts[-1]
    note_start(whole, member)
    for other in task.running() if record.stops_members else ():
        other.stop = other.stop or "peer"
        if job.spec.checkpoint and record.state == "lost":
            # No save can be whole without that member, and the others may hang in a call to it.
            other.limit_grace(_GRACE_AFTER_LOSS_S)
    if ending := record.whole:
        whole.state, whole.exit_code, whole.error = ending.state, ending.exit_code, ending.error
        whole.free, whole.ended_at = ending.free, member.ended_at
        # The members that ended first did so before the last save was stored.
        whole.lost_s = task.unsaved_s(whole) if whole.state == "preempted" else 0.0

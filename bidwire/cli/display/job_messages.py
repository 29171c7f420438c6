"""What `run` and `wait` say about a job: where it runs, why it waits, how far it is and how it ended."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from bidwire.cli.display.output import describe_counts
from bidwire.cli.display.task_output import has_several_tasks
from bidwire_shared.model.job import ENDED_STATES, JobSpec
from bidwire_shared.model.units import format_duration, plural
from bidwire_shared.protocol.preemption_text import describe_preemption
from bidwire_shared.protocol.views import AttemptView, JobStatus, JobSummary, MemberView, TaskView

# Most jobs start sooner than this, and their wait needs no explanation.
_SHORT_WAIT_S = 0.9
# A task that succeeds sooner needed none of the caller's files, and has made little that could be lost.
_SHORT_RUN = timedelta(seconds=5)
_FAILURES_SHOWN = 5
_NODES_SHOWN = 8


class JobReporter:
    """Turns a job's successive statuses into lines, each said once."""

    def __init__(self, reason_said: str | None = None) -> None:
        self._reason = _without_numbers(reason_said or "")
        self._said: set[str] = set()

    def new_messages(self, status: JobStatus, elapsed_s: float, printing: int = 0) -> list[str]:
        """`printing` is an attempt whose output is about to be shown, so that its end is for later."""
        attempts = [attempt for task in status.tasks for attempt in task.attempts]
        lines = (
            _messages_of_several(status)
            if has_several_tasks(status.spec)
            else _messages_of_one(status, attempts)
        )
        folder = status.spec.origin and status.spec.origin.folder
        if folder and (fresh := next((a for a in attempts if _misses_folder(status.spec, a)), None)):
            where = "one of its nodes" if fresh.members else fresh.node
            lines["folder"] = (
                f"{where} does not share {folder}, so the task starts in a fresh "
                "folder: add `--upload .` to send your files, or name a folder on the node with --workdir"
            )
        if status.held_up:
            lines["held up"] = status.held_up
        lines.pop(f"end {printing}", None)
        new = [line for key, line in lines.items() if key not in self._said]
        self._said.update(lines)
        return new + self._waiting(status, elapsed_s)

    def _waiting(self, status: JobStatus, elapsed_s: float) -> list[str]:
        working_through_queue = status.counts["running"] and status.counts["queued"]
        if (
            status.state in ENDED_STATES
            or working_through_queue
            or status.held_up
            or elapsed_s < _SHORT_WAIT_S
        ):
            return []
        said, self._reason = self._reason, _without_numbers(status.reason or "")
        return (
            [f"job {status.id} is {status.state}: {status.reason}"] if self._reason not in ("", said) else []
        )


def _misses_folder(spec: JobSpec, attempt: AttemptView) -> bool:
    """Whether it may matter that the attempt is not in the caller's folder."""
    now = datetime.now(UTC)
    is_long = (attempt.ended_at or now) - (attempt.started_at or now) > _SHORT_RUN
    return attempt.fresh_folder and (is_long or spec.takes_input or attempt.state == "failed")


def _messages_of_one(status: JobStatus, attempts: list[AttemptView]) -> dict[str, str]:
    """A verified task's attempts run side by side, and not one after the other."""
    lines, verified = {}, status.spec.verify
    for attempt in attempts:
        which = f" (attempt {attempt.number})" if verified or attempt is not attempts[0] else ""
        place = f"{attempt.node} with {describe_gpus(attempt)}" if attempt.gpus else attempt.node
        place = _describe_members(attempt) if attempt.members else place
        lines[f"start {attempt.number}"] = f"job {status.id} runs on {place}{which}"
        if attempt.ended_at and not verified and (attempt is not attempts[-1] or status.state == "queued"):
            lines[f"end {attempt.number}"] = f"attempt {attempt.number} {_outcome(attempt)}"
    return lines


def _describe_members(attempt: AttemptView) -> str:
    shown = ", ".join(f"{member.node} (rank {member.rank})" for member in attempt.members[:_NODES_SHOWN])
    return shown + (f" and {more} more" if (more := len(attempt.members[_NODES_SHOWN:])) else "")


def _messages_of_several(status: JobStatus) -> dict[str, str]:
    nodes = list(
        dict.fromkeys(part.node for task in status.tasks for each in task.attempts for part in each.parts)
    )
    if not nodes:
        return {}
    tasks = plural(sum(status.counts.values()), "task")
    lines = {"start": f"job {status.id} has {tasks}, starting on {', '.join(nodes[:_NODES_SHOWN])}"}
    # No ending will tell of a task that is always started again, or of a preemption.
    restarts = status.spec.keeps_running
    for task in status.tasks if restarts or status.spec.is_preemptible else ():
        for attempt in task.attempts:
            if attempt.ended_at and (attempt.state != "cancelled" if restarts else attempt.preemption):
                lines[f"end {task.index} {attempt.number}"] = f"task {task.index} {_outcome(attempt)}"
    return lines


def start_messages(job: str, spec: JobSpec, temporary: bool) -> list[str]:
    """What to expect of a job that does not simply stream its output and end."""
    if spec.verify:
        return [f"a task's output comes once {spec.verify.agree} of its {spec.verify.replicas} runs agree"]
    if not spec.keeps_running:
        return []
    if temporary:
        return [f"this {spec.type} runs until Ctrl-C stops it, and the temporary cluster with it"]
    return [
        f"this {spec.type} runs until it is stopped: Ctrl-C stops it, and Ctrl-\\ leaves it running"
        f" (`bidwire cancel {job}` stops it later)"
    ]


def _without_numbers(reason: str) -> str:
    """A countdown or a shrinking queue is the same reason."""
    return re.sub(r"[\d.,]+", "", reason)


def end_messages(status: JobStatus) -> list[str]:
    """Nothing for a job that succeeded, unless a node was outvoted or it should ask for something else."""
    outvoted = [line for task in status.tasks if status.spec.verify for line in _outvoted(task)]
    return outvoted[:_FAILURES_SHOWN] + _failures(status) + [f"next time: {it}" for it in status.advice]


def _outvoted(task: TaskView) -> list[str]:
    accepted = _deciding(task, verified=True)
    return [
        f"{attempt.node} gave task {task.index} another result than the accepted one from {accepted.node}"
        for attempt in task.attempts
        if accepted and attempt.digest not in (None, accepted.digest)
    ]


def _failures(status: JobStatus) -> list[str]:
    if status.state == "succeeded":
        return []
    if status.state == "cancelled":
        return [f"job {status.id} was cancelled"]
    verified = status.spec.verify is not None
    failed = [(task, _deciding(task, verified)) for task in status.tasks if task.state == "failed"]
    causes = [(task, attempt) for task, attempt in failed if attempt]
    if causes and sum(status.counts.values()) == 1:
        return [f"job {status.id} {_outcome(causes[0][1])}"]
    lines = [f"task {_label(task)} {_outcome(attempt)}" for task, attempt in causes[:_FAILURES_SHOWN]]
    if unaccepted := [task for task, attempt in failed if verified and task.attempts and not attempt]:
        choice = f"--task {unaccepted[0].index} --attempt {unaccepted[0].attempts[-1].number}"
        lines.append(f"`bidwire logs {status.id} {choice}` prints what one attempt wrote")
    return [*lines, f"job {status.id} failed: {status.reason}"]


def _label(task: TaskView) -> str:
    values = ", ".join(
        f"{name}={value if len(value) <= 40 else value[:39] + '…'}" for name, value in task.parameters.items()
    )
    return f"{task.index} ({values})" if values else str(task.index)


def _deciding(task: TaskView, verified: bool) -> AttemptView | None:
    """The attempt that gave an ended task its state, if one did."""
    if verified:
        return next((attempt for attempt in task.attempts if attempt.number == task.accepted), None)
    # A task that was cancelled between two attempts owes nothing to the first.
    states = (task.state, "lost") if task.state == "failed" else (task.state,)
    return next((attempt for attempt in task.attempts[-1:] if attempt.state in states), None)


def task_progress(jobs: Iterable[JobSummary], started: float) -> tuple[int, int, str]:
    """What the progress bar shows of these jobs' tasks. `started` is on the monotonic clock."""
    counts: Counter[str] = Counter()
    for job in jobs:
        counts.update(job.counts)
    ended, total = sum(counts[state] for state in ENDED_STATES), counts.total()
    notable = describe_counts({state: counts[state] for state in ("running", "failed", "cancelled")})
    return (
        ended,
        total,
        f"{ended:,}/{total:,}  {format_duration(round(time.monotonic() - started))}  {notable}",
    )


def exit_code(status: JobStatus) -> int:
    if status.state == "succeeded":
        return 0
    if sum(status.counts.values()) != 1 or not status.tasks:
        return 1
    attempt = _deciding(status.tasks[0], status.spec.verify is not None)
    return (attempt and attempt.exit_code) or 1


def describe_gpus(attempt: AttemptView | MemberView, id_length: int | None = None) -> str:
    return ", ".join(
        gpu.id[:id_length] + ("" if gpu.gpu_milli == 1000 else f" ({gpu.gpu_milli / 10:g}%)")
        for gpu in attempt.gpus
    )


def _outcome(attempt: AttemptView) -> str:
    if attempt.preemption:
        return f"was {describe_preemption(attempt.preemption)}"
    verb = {"failed": "failed", "succeeded": "ended"}.get(attempt.state, f"was {attempt.state}")
    cause = attempt.error or (attempt.exit_code and f"exit code {attempt.exit_code}")
    # Across nodes, the cause names the node.
    where = "" if attempt.members else f" on {attempt.node}"
    return f"{verb}{where}: {cause}" if cause else f"{verb}{where}"

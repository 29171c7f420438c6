"""An attempt's use and metrics over time, as clients see them."""

from datetime import UTC, datetime

from bidwire_requester.state.entities import Attempt, Job
from bidwire_requester.state.lookup import chosen_tasks
from bidwire_shared.errors import InputError
from bidwire_shared.model.usage import History
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import MetricPoint, Series, UsePoint


def chosen_part(job: Job, request: api.GetSeries) -> Attempt | None:
    """None if the task has had no attempt."""
    chosen_tasks(job, ((request.task, request.task + 1),))
    if request.rank >= job.spec.nodes:
        raise InputError(f"there is no rank {request.rank}: the last is {job.spec.nodes - 1}", "not_found")
    if request.attempt is not None:
        if part := job.part(request.task, request.attempt, request.rank):
            return part
        message = f"task {request.task} has no attempt {request.attempt}: `bidwire status {job.id}` has them"
        raise InputError(message, "not_found")
    task = job.tasks.get(request.task)
    return (task.accepted() or task.attempts[-1]).part(request.rank) if task and task.attempts else None


def series_view(request: api.GetSeries, part: Attempt | None, history: History) -> Series:
    use = [
        UsePoint(_date(it.at), it.cpu_milli, it.memory_bytes, it.gpu_percent, it.gpu_memory_bytes)
        for it in history.samples
    ]
    metrics = {
        name: [MetricPoint(_date(point.at), point.value, point.step) for point in points]
        for name, points in history.metrics.items()
    }
    number = part.number if part else None
    return Series(request.task, number, request.rank, use, metrics, history.skipped_lines)


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

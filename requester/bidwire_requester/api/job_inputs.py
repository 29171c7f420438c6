"""Checks the inputs `job:JOB/PATH` of new jobs, and ties each to the id of the job that it names."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from bidwire_requester.api.caller import Caller
from bidwire_requester.kinds import kind_of
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import job_inputs
from bidwire_requester.state.entities import Job
from bidwire_requester.state.job_inputs import Selection
from bidwire_requester.state.records import Submitted
from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import parts_of, shown_address
from bidwire_shared.model.job import Input, JobSpec, Producer
from bidwire_shared.model.units import plural, quoted

# So many of a sweep's paths are compared with an output now, so that a mistake shows at once.
# Any other fails its own task.
_TRIALS = 2000
_NAMED_OUTPUTS = 10


class JobInputs:
    """For one request. `beside` finds a job that is earlier in it, by its id or name."""

    def __init__(
        self, cluster: SchedulerState, caller: Caller, beside: Callable[[str], Submitted | None]
    ) -> None:
        self._cluster, self._caller, self._beside = cluster, caller, beside
        self._kept: set[tuple[str, int | None]] = set()

    def resolved(self, spec: JobSpec) -> JobSpec:
        if not spec.producers:
            return spec
        return replace(spec, inputs=tuple(self._resolve(spec, i) if i.job else i for i in spec.inputs))

    def _resolve(self, reader: JobSpec, item: Input) -> Input:
        try:
            other = self._beside(item.job) or self._caller.readable_job(self._cluster, item.job)
            job_id, spec = other.id if isinstance(other, Job) else other.job, other.spec
            _check_has_outputs(job_id, other)
            for path in _some_paths(reader, item, spec):
                selection = job_inputs.select(spec, path)
                _check_selection(job_id, other, selection)
                if isinstance(other, Job):
                    self._check_kept(other, selection.task)
        except InputError as error:
            raise InputError(f"the input {shown_address(item.source)}: {error}", error.code) from None
        as_admin = self._caller.admin and other.owner != self._caller.client
        source = f"job:{job_id}{item.source.removeprefix(f'job:{item.job}')}"
        return replace(item, source=source, producer=Producer(spec.publish, as_admin))

    def _check_kept(self, job: Job, index: int | None) -> None:
        if (job.id, index) not in self._kept:
            for each in job.tasks if index is None else [index]:
                if attempt := job_inputs.accepted_attempt(job, each):
                    job_inputs.check_kept(job, attempt)
            self._kept.add((job.id, index))


def without_producers(spec: JobSpec) -> JobSpec:
    """What is the same in a job as it was sent and as it is stored."""
    inputs = (replace(i, source=f"job:/{i.job_path}", producer=None) if i.job else i for i in spec.inputs)
    return replace(spec, inputs=tuple(inputs))


def _some_paths(reader: JobSpec, item: Input, producer: JobSpec) -> Iterator[str]:
    """Those of the first tasks and of the last."""
    if not reader.matrix or "{{" not in item.job_path:
        yield item.job_path
        return
    trials = _TRIALS // (len(reader.inputs) * len(producer.outputs))
    for index in (*range(min(trials, reader.count - 1)), reader.count - 1):
        yield job_inputs.filled(reader, index, item.job_path)


def _check_has_outputs(job_id: str, other: Job | Submitted) -> None:
    spec = other.spec
    if spec.cron:
        last = f", such as {other.last_made}" if isinstance(other, Job) and other.last_made else ""
        raise InputError(f"job {job_id} is a schedule, which never runs: name a job that it has made{last}")
    if kind_of(spec).restarts:
        raise InputError(f"job {job_id} is a {spec.type}, so it never succeeds")
    if not spec.outputs:
        raise InputError(
            f"job {job_id} has no outputs{_about_checkpoint(spec) or ': submit it with --output PATH'}",
            "no_outputs",
        )


def _check_selection(job_id: str, other: Job | Submitted, selection: Selection) -> None:
    spec, count = other.spec, other.count if isinstance(other, Job) else other.spec.count
    is_counted = not spec.on_every_node or (isinstance(other, Job) and other.state == "succeeded")
    if selection.task is not None and selection.task >= count and is_counted:
        message = f"job {job_id} has {plural(count, 'task')}, numbered from 0, so no task {selection.task}"
        raise InputError(message, "not_found")
    if job_inputs.declares(spec, selection):
        return
    outputs = list(job_inputs.outputs_of(spec, selection.task))
    more = f" and {len(outputs) - _NAMED_OUTPUTS} more" if outputs[_NAMED_OUTPUTS:] else ""
    is_checkpoint = parts_of(selection.path)[:1] == parts_of(spec.checkpoint)[:1]
    raise InputError(
        f"job {job_id} has no output {quoted(selection.path, 200)}: it has"
        f" {', '.join(map(quoted, outputs[:_NAMED_OUTPUTS]))}{more}{_about_checkpoint(spec) * is_checkpoint}",
        "not_found",
    )


def _about_checkpoint(spec: JobSpec) -> str:
    """A task's last save may be from before its end, so it cannot stand for the result."""
    return spec.checkpoint and f". To pass on its checkpoint, give it --output {quoted(spec.checkpoint)} too"

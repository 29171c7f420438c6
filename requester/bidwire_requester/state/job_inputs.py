"""Which results, and which part of each, an input `job:JOB/PATH` stands for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import parts_of
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.sweep import fill_text

_INDEX = re.compile(r"[0-9]{1,9}")


class Selection(NamedTuple):
    """`path` in the result of the `task` with that index, or else in that of each, in a folder each."""

    task: int | None
    path: str


def select(producer: JobSpec, path: str) -> Selection:
    """A sweep that happens to have one task is laid out like any other, so that its readers still work."""
    parts = parts_of(path)
    if producer.count > 1 or producer.matrix or producer.on_every_node:
        if parts and _INDEX.fullmatch(parts[0]):
            return Selection(int(parts[0]), "/".join(parts[1:]))
        return Selection(None, "/".join(parts))
    whole = Selection(0, "/".join(parts))
    return (
        Selection(0, "/".join(parts[1:])) if parts[:1] == ("0",) and not declares(producer, whole) else whole
    )


def outputs_of(producer: JobSpec, index: int | None) -> Iterator[str]:
    """With the task's values in them, if it is one task."""
    return (output if index is None else filled(producer, index, output) for output in producer.outputs)


def declares(producer: JobSpec, selection: Selection) -> bool:
    """Whether the path is in one of the outputs, or is a folder above one. A placeholder may be anything."""
    wanted = _with_slashes(selection.path)
    for output in map(_with_slashes, outputs_of(producer, selection.task)):
        known = output.partition("{{")[0] if producer.matrix else output
        if wanted.startswith(known) or known.startswith(wanted):
            return True
    return False


def filled(spec: JobSpec, index: int, template: str) -> str:
    if not spec.matrix or "{{" not in template:
        return template
    return fill_text(template, dict(zip(spec.matrix, spec.values_of(index), strict=True), index=str(index)))


def may_read(reader: Job, item: Input, producer: Job) -> bool:
    """Asked again after the submission, so that `share --undo` takes effect."""
    as_admin = item.producer is not None and item.producer.as_admin
    return item.job == producer.id and producer.readable_by(reader.owner, as_admin)


def accepted_attempt(producer: Job, index: int) -> Attempt | None:
    """None unless the task has succeeded."""
    task = producer.tasks.get(index)
    return task.accepted() if task and task.state == "succeeded" else None


def check_kept(producer: Job, attempt: Attempt) -> None:
    if removed := next((part.result_removed for part in attempt.parts if part.result_removed), ""):
        which = f"task {attempt.index} of " * (producer.count > 1)
        raise InputError(
            f"the result of {which}job {producer.id} is gone: {removed}."
            f" `bidwire rerun {producer.id}` makes another",
            "expired",
        )


def _with_slashes(path: str) -> str:
    return "".join(f"{part}/" for part in parts_of(path))

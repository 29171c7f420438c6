"""Checks a caller's arguments, and turns them into what requests carry."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from numbers import Integral
from typing import Any, TypeVar

from bidwire.jobfile import make_job
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_TASKS, JobSpec
from bidwire_shared.model.job_check import check_job
from bidwire_shared.protocol.api import MAX_JOBS_PER_REQUEST, MAX_RANGES, TaskRanges
from bidwire_shared.wire import MAX_MESSAGE_BYTES, MAX_SECONDS, encode

Item = TypeVar("Item")
# A command (a string runs through `sh -c`), a job file's fields, a job file's path, or a finished spec.
JobSource = str | Sequence[str] | Mapping[str, Any] | os.PathLike[str] | JobSpec
# An index, several, a range, or text such as "3,10-20". None means every task.
Tasks = int | str | Iterable[int] | None

_MAX_NAME = 253


def job_spec(source: JobSource | None, fields: Mapping[str, Any]) -> JobSpec:
    if isinstance(source, JobSpec):
        if fields:
            raise InputError(f"{', '.join(fields)} cannot be added to a JobSpec: set it there")
        check_job(source)
        return source
    if isinstance(source, os.PathLike):
        return make_job(source, **fields)
    if not isinstance(source, Mapping):
        source = {} if source is None else {"command": source}
    return make_job(None, **{**{str(key): value for key, value in source.items()}, **fields})


def task_ranges(tasks: Tasks) -> TaskRanges:
    """Sorted pairs of start and stop that do not touch."""
    if tasks is None:
        return None
    if isinstance(tasks, str):
        pairs = [_parse_range(piece, tasks) for piece in tasks.split(",")]
    elif isinstance(tasks, range) and tasks.step == 1 and tasks:
        pairs = [(tasks.start, tasks.stop)]
    else:
        indices = map(task_index, tasks if isinstance(tasks, Iterable) else [tasks])
        pairs = [(index, index + 1) for index in indices]
    if not pairs:
        raise InputError("`tasks` is empty: name a task, or pass None for all of them")
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pairs):
        task_index(start)
        task_index(stop - 1)
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    if len(merged) > MAX_RANGES:
        raise InputError(f"the tasks form {len(merged):,} ranges, and the limit is {MAX_RANGES:,}")
    return tuple(merged)


def _parse_range(piece: str, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", piece)
    if not match:
        raise InputError(f"{text[:100]!r} is not a list of tasks: write it as 3,10-20")
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise InputError(f"the task range {first}-{last} runs backwards: write it as {last}-{first}")
    return first, last + 1


def task_index(index: int) -> int:
    return whole_number("a task's index", index, 0, MAX_TASKS - 1)


def whole_number(what: str, value: int | Integral, least: int, most: int) -> int:
    """Takes numpy's integers too, such as `argmin` gives. Truth values are a mask, and no indices."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def several(jobs: Iterable[Item], call_for_one: str) -> list[Item]:
    if isinstance(jobs, str | Mapping) or not isinstance(jobs, Iterable):
        raise InputError(f"`jobs` must be a list of jobs: use `{call_for_one}` for one")
    return list(jobs)


def checked_name(kind: str, name: str) -> str:
    """`kind` is "job", "node" or "pool". An empty name is most often an unset shell variable."""
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME or re.search(r"[\ud800-\udfff]", name):
        raise InputError(
            f"{ascii(name)[:100]} cannot name a {kind}: give an id or a name of 1 to {_MAX_NAME} "
            f"characters, as `bidwire {kind}s` lists them"
        )
    return name


def checked_client(name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InputError(f"{ascii(name)[:100]} cannot name a client: see the owners in `bidwire jobs`")
    return name


def epoch_seconds(what: str, moment: datetime | None) -> float | None:
    """A time without a zone is local."""
    if moment is None:
        return None
    if not isinstance(moment, datetime):
        raise InputError(f"{what} must be a datetime, not {moment!r}")
    # The years at either end of `datetime` have no timestamp.
    return 0 if moment.year < 1970 else MAX_SECONDS if moment.year > 2285 else max(moment.timestamp(), 0)


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Split jobs, in order, into what single requests may carry. One above a message's size goes alone."""
    batch: list[Item] = []
    size = 0
    for item in items:
        item_size = len(encode(item))
        # A `Wait` also carries its task ranges, of up to 11 bytes each.
        if batch and (
            len(batch) == MAX_JOBS_PER_REQUEST or size + item_size > MAX_MESSAGE_BYTES - 12 * MAX_RANGES
        ):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item_size
    if batch:
        yield batch

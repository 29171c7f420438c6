"""What makes a sweep acceptable: its size, its names, and its values in the places where they will stand."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_SPEC_BYTES, MAX_TASK_VALUES_BYTES, MAX_TASKS, JobSpec
from bidwire_shared.model.shell_script import PLACEHOLDER
from bidwire_shared.model.sweep import (
    check_values,
    fill_files,
    harmless_in,
    path_templates,
    placeholders,
    risks,
)
from bidwire_shared.model.units import format_size, quoted

_NAME = re.compile(r"[^\W\d][\w.-]*")
# These close the blocks of a Go template, as in docker inspect -f '{{range .Mounts}}{{.Source}}{{end}}'.
GO_WORDS = frozenset({"end", "else", "break", "continue"})
# Values are tried in paths here so that a mistake shows at once. The node checks every task's again.
_PATH_TRIALS = 2000


def task_count(matrix: Mapping[str, Sequence[str]]) -> int:
    for name, values in matrix.items():
        if not values:
            raise InputError(f"the matrix has no values for {quoted(name)}: give at least one")
    count = math.prod(map(len, matrix.values()))
    if count > MAX_TASKS:
        raise InputError(f"the sweep has {count:,} tasks, above the limit of {MAX_TASKS:,}: split it")
    return count


def check_sweep(spec: JobSpec) -> None:
    if spec.count != (count := task_count(spec.matrix)):
        raise InputError(f"count is {spec.count:,}, but the sweep makes it {count:,}: leave count out")
    longest = {name: _longest(name, values) for name, values in spec.matrix.items()}
    if sum(longest.values()) > MAX_TASK_VALUES_BYTES:
        raise InputError(
            f"one task's values take {sum(longest.values()):,} bytes, above the limit of"
            f" {format_size(MAX_TASK_VALUES_BYTES)}: put them in files, and sweep over the files' names"
        )
    used = placeholders(spec)
    _check_names(spec, used)
    if sum(longest.get(name, 0) for name in used) > MAX_SPEC_BYTES:
        raise InputError(
            f"with its values filled in, a task is above the limit of {format_size(MAX_SPEC_BYTES)}:"
            " use each long value in fewer places"
        )
    for name, risk in {(name, harmless_in(risk)): (name, risk) for name, risk in risks(spec)}.values():
        check_values(name, risk, spec.matrix[name])
    _try_paths(spec)


def _longest(name: str, values: tuple[str, ...]) -> int:
    if name == "index":
        raise InputError("{{index}} is each task's number: give that part of the matrix another name")
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{quoted(name)} cannot name a part of the matrix:"
            " use letters, digits, _, - and ., with a letter first"
        )
    joined = "".join(values)
    if "\0" in joined:
        raise InputError(f"a value of {quoted(name)} has a NUL character, which no program can be given")
    return max(map(len, values if joined.isascii() else map(str.encode, values)))


def _check_names(spec: JobSpec, used: list[str]) -> None:
    known = [*spec.matrix, "index"]
    for name in used:
        if name not in known and name not in GO_WORDS:
            import difflib

            by_lower = {choice.lower(): choice for choice in known}
            close = difflib.get_close_matches(name.rpartition(".")[2].lower()[:100], by_lower, 1)
            choices = ", ".join(f"{{{{{choice}}}}}" for choice in known)
            fix = f"did you mean {{{{{by_lower[close[0]]}}}}}?" if close else f"the sweep has {choices}"
            raise InputError(f"unknown placeholder {{{{{name[:60]}}}}}: {fix}")
    for key in ("image", "module", "workdir", "publish", "select", "mounts"):
        for name in PLACEHOLDER.findall(str(getattr(spec, key))):
            if name in known:
                raise InputError(
                    f"{{{{{name}}}}} stands in {key}, which is the same for every task:"
                    " placeholders are filled in the command, env, inputs and outputs"
                )
    if job := next((job for job in spec.producers if "{{" in job), None):
        raise InputError(
            f"the input's job {quoted(job)} has a placeholder, but is the same for every task:"
            " placeholders are filled in the PATH of job:JOB/PATH"
        )


def _try_paths(spec: JobSpec) -> None:
    templates = list(path_templates(spec))
    names = [name for name in spec.matrix if any(name in PLACEHOLDER.findall(text) for text in templates)]
    if not names:
        return
    weight = len(templates) + (sum(map(len, templates)) + sum(len(item.data) for item in spec.inputs)) // 100
    first = {name: values[0] for name, values in spec.matrix.items()} | {"index": "0"}
    odd = (
        {name: value}
        for name in names
        for value in spec.matrix[name]
        if value[:1] in "./" or ".." in value or len(value) > 255
    )
    for change in itertools.chain([{}], itertools.islice(odd, _PATH_TRIALS // weight)):
        try:
            fill_files(spec, first | change)
        except InputError as error:
            named = ", ".join(f"{name}={quoted((first | change)[name])}" for name in names)
            raise InputError(f"with {named}: {error}") from None

"""What makes a job's inputs, outputs and publisher acceptable."""

import itertools
import re
from collections.abc import Sequence

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.units import quoted

MAX_PATH_BYTES = 4095
MAX_FILE_NAME_BYTES = 255

_FORMS = {
    "upload": (r"upload:/", "upload:/full/path"),
    "local": (r"file://(?:/|\{\{)", "file:///full/path"),
    "http": (r"https?://[^\s/?#\x00-\x1f\x7f]++[^\x00-\x1f\x7f]*+\Z", "https://host/path"),
    "s3": (r"s3://(?:[\w.-]|\{\{[^{}]*+\}\})++(?:/|\Z)", "s3://bucket/key"),
    "job": (r"job:[^/]{1,253}(?:/|\Z)", "job:JOB or job:JOB/PATH"),
}


def check_files(spec: JobSpec) -> None:
    """Applies to a sweep's templates, and again to each task once its values are in."""
    for item in spec.inputs:
        _check_source(item)
        check_path("the input's target", item.target, spec.engine)
    _check_overlaps([item.target for item in spec.inputs])
    for output in spec.outputs:
        check_path("the output", output, spec.engine)


def check_publish(spec: JobSpec) -> None:
    if spec.publish == "cluster":
        return
    if spec.publisher not in ("local", "s3") or not re.match(_FORMS[spec.publisher][0], spec.publish):
        raise InputError(
            f"cannot publish to {shown_address(spec.publish)}: write cluster, file:///dir or s3://bucket/prefix"
        )
    _check_address("publish", spec.publish)


def parts_of(path: str) -> tuple[str, ...]:
    """The names that lead to a path from the task's folder, below which absolute paths lie too."""
    return tuple(part for part in path.split("/") if part not in ("", "."))


def check_path(what: str, path: str, engine: str) -> None:
    parts = parts_of(path)
    if not path:
        problem = "is empty: give a path, or . for the task's whole folder"
    elif "\0" in path:
        problem = "has a NUL character: remove it"
    elif ".." in parts:
        problem = "has a .. in it: give a path inside the task's folder"
    elif path.startswith("/") and engine == "process":
        problem = "is absolute, which only a container or a module can have: give a path in the task's folder"
    elif path.startswith("/") and not parts:
        problem = "is the root folder: name a folder below it"
    elif len(path.encode()) > MAX_PATH_BYTES:
        problem = f"is longer than the limit of {MAX_PATH_BYTES:,} bytes"
    elif any(len(part.encode()) > MAX_FILE_NAME_BYTES for part in parts):
        problem = f"has a name longer than the limit of {MAX_FILE_NAME_BYTES} bytes"
    else:
        return
    raise InputError(f"{what} {quoted(path)} {problem}")


def shown_address(address: str) -> str:
    """An address for an error message, without the password and the query, which may be a signature."""
    return quoted(re.sub(r"//[^/]*@", "//", address[:4096].partition("?")[0], count=1), 100)


def _check_source(item: Input) -> None:
    if not item.source:
        if not parts_of(item.target):
            raise InputError("an input with inline data needs a target: give the name of the file to write")
    elif item.storage not in _FORMS:
        raise InputError(
            f"cannot fetch {shown_address(item.source)}:"
            " an input's source starts with https://, http://, s3://, file://, upload: or job:"
        )
    elif not re.match(_FORMS[item.storage][0], item.source):
        raise InputError(f"cannot fetch {shown_address(item.source)}: write it as {_FORMS[item.storage][1]}")
    elif item.data:
        raise InputError(f"the input {quoted(item.target)} has both a source and data: keep one")
    _check_address("the input's source", item.source)
    if item.sha256 and item.storage in ("inline", "local", "job"):
        raise InputError(f"the input {quoted(item.target)} is no download, so it cannot have a sha256")
    if item.job:
        check_path("the path in the job's outputs", item.job_path.lstrip("/") or ".", "process")
    elif item.producer:
        raise InputError(f"the input {quoted(item.target)} is no job's output, so it cannot have a producer")


def _check_address(what: str, address: str) -> None:
    if "\0" in address:
        raise InputError(f"{what} {shown_address(address)} has a NUL character: remove it")
    if address.startswith(("file:", "s3:")) and ".." in address.split("/"):
        raise InputError(f"{what} {shown_address(address)} has a .. in it: give the path without one")


def _check_overlaps(targets: Sequence[str]) -> None:
    """One input may fill the folder itself, and the others then go on top of it."""
    ordered = sorted((parts_of(target), target) for target in targets)
    for (outer, first), (inner, second) in itertools.pairwise(ordered):
        if outer == inner:
            raise InputError(
                f"two inputs have the target {quoted(second)}: give each its own, as in TARGET=SOURCE"
            )
        if outer and inner[: len(outer)] == outer:
            raise InputError(
                f"the input's target {quoted(second)} lies inside {quoted(first)}: move one of them"
            )

"""Puts a JobSpec together from a file, from settings that override it, or from both."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from bidwire.jobfile import checkpoints, inputs, spreading, variables
from bidwire.jobfile.fields import FIELDS, RESOURCES, Settings, read_fields, resource_meant, write_fields
from bidwire.jobfile.formats import parse_document
from bidwire.jobfile.limits import MAX_FILE_BYTES
from bidwire.jobfile.values import absolute, inside
from bidwire.jobfile.warnings import warnings_for
from bidwire.manifests.detect import is_bacalhau_template, scheduler_of
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import STDIN, read_text
from bidwire_shared.model.job import CHECKPOINT_GRACE_S, JobSpec, Origin
from bidwire_shared.model.job_check import check_job, on_every_node_error
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.units import exact_duration
from bidwire_shared.runtime.host_id import machine_id

_REPLACED_LISTS = {
    "uploads": "--upload",
    "inputs": "--input",
    "outputs": "--output",
    "mounts": "--mount",
    "select": "--select",
    "after": "--after",
    "after_any": "--after-any",
    "secrets": "--secret",
}


def load_job(
    path: str | os.PathLike[str],
    overrides: Settings | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> JobSpec:
    """The job in a YAML, JSON or TOML file; "-" is standard input.

    Maps in `overrides` merge with the file's, and other values replace the file's. `warn` is told what the
    job does not keep of the file, and what looks like a slip.
    """
    path = os.fspath(path)
    source = "standard input" if path == STDIN else path
    # The shell's <(...) and /dev/stdin have no folder for paths to start at.
    folder = "" if path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/")) else os.path.dirname(path)
    with inside(source):
        text = read_text(path, "job file", MAX_FILE_BYTES)
        # A Bacalhau template is valid YAML only once its variables are in.
        is_template = is_bacalhau_template(text)
        document = None if is_template else parse_document(path, text)
    if scheduler := "Bacalhau" if is_template else scheduler_of(document):
        from bidwire.jobfile.foreign import translate

        document = translate(scheduler, source, text, warn, overrides)
        source = f"{source}, read as a {scheduler} job"
    with inside(source):
        settings = read_fields(document, folder)
    overrides = overrides or {}
    is_sweep = settings.get("matrix") or overrides.get("matrix")
    count = settings.pop("count", None) if is_sweep else None
    with inside(f"{source}, with what overrides it" if overrides else source):
        spec = _checked(_merged(settings, overrides), lambda warning: warn(f"{source}: {warning}"))
    for key, flag in _REPLACED_LISTS.items():
        if overrides.get(key) and settings.get(key) not in (None, (), "", overrides[key]):
            warn(f"{source}: {flag} replaces what the file gives, and does not add to it")
    if count not in (None, 1, spec.count):
        warn(f"{source}: count is {count:,}, but the sweep sets it to {spec.count:,}")
    return spec


def read_keywords(fields: Mapping[str, object]) -> Settings:
    """Job-file fields from Python. As with the flags, `cpu=2` stands for `resources={"cpu": 2}`."""
    for key in fields:
        if key not in FIELDS and key not in RESOURCES and (meant := resource_meant(key.lower())):
            raise InputError(f"unknown keyword {key!r}: did you mean {meant!r}?")
    settings = read_fields({key: value for key, value in fields.items() if key not in RESOURCES}, "")
    resources = {key: fields[key] for key in RESOURCES if key in fields}
    return _merged(settings, read_fields({"resources": resources}, "")) if resources else settings


def make_job(file: os.PathLike[str] | None = None, /, **fields: object) -> JobSpec:
    """The job with these job-file fields, which override the file's as flags do."""
    settings = read_keywords(fields)
    return job_from_settings(settings) if file is None else load_job(file, settings)


def job_from_settings(
    settings: Settings, warn: Callable[[str], None] = warnings.warn, *, is_literal: bool = False
) -> JobSpec:
    """A job that has no file. Unless it has a folder of its own, it starts where the caller stands.

    Text that `is_literal` was not written for Bidwire, so its {{index}} does not make a sweep of a count.
    """
    return _checked(settings, warn, from_caller=True, is_literal=is_literal)


def job_document(spec: JobSpec) -> dict[str, Any]:
    """The job in job-file form, without defaults. It loads back to the same spec, but for `origin`."""
    document = write_fields(spec)
    if spec.shell:
        document["command"] = spec.command[0]
    if spec.checkpoint:
        document["kill_grace"] = exact_duration(spec.kill_grace_s)
    if spec.env:
        document["env"] = variables.write_variables(spec)
    return document


def _merged(under: Settings, over: Settings) -> Settings:
    return under | {
        key: _merged(under[key], value)
        if isinstance(value, dict) and isinstance(under.get(key), dict)
        else value
        for key, value in over.items()
    }


def _origin(starts_here: bool) -> Origin:
    try:
        folder = os.getcwd() if starts_here else ""
    except FileNotFoundError:
        folder = ""  # It was deleted, so no node can start there.
    return Origin(machine_id(), folder, os.environ.get("PATH", ""))


def _checked(
    settings: Settings, warn: Callable[[str], None], from_caller: bool = False, is_literal: bool = False
) -> JobSpec:
    found = dict(settings)
    said: list[str] = []
    if isinstance(command := found.get("command"), str):
        found.update(command=(command,), shell=True)
    if "resources" in found:
        found["resources"] = Resources(**found["resources"])
    if found.get("verify") is not None:
        found["verify"] = spreading.verify_of(found["verify"])
    if found.get("pools") is not None:
        found["pools"] = spreading.pools_of(found["pools"])
    if "env" in found:
        found["env"], found["env_templates"] = variables.resolve(found["env"], said.append)
    if found.get("checkpoint"):
        found.setdefault("kill_grace_s", CHECKPOINT_GRACE_S)
    elif "checkpoint_every_s" in found:
        raise InputError("checkpoint_every has nothing to save: name the folder with --checkpoint DIR")
    _settle_count(found)
    _settle_paths(found)
    # A job that is run again keeps the place that it was first submitted from.
    earlier = found.pop("origin", None)
    if found["engine"] == "process":
        starts_here = from_caller and not any(map(found.get, ("workdir", "inputs", "verify")))
        origin = earlier or _origin(starts_here)
        found["origin"] = origin if starts_here else replace(origin, folder="")
    spec = JobSpec(**found)
    if not is_literal and has_unfilled_index(spec):
        return _checked(
            settings | {"matrix": {"task": tuple(map(str, range(spec.count)))}}, warn, from_caller
        )
    if spec.nodes > 1:
        spec = checkpoints.settle_ranks_folders(spec, said.append)
    if spec.checkpoint:
        spec = checkpoints.settle_folder(spec, said.append)
    check_job(spec)
    for warning in dict.fromkeys([*said, *warnings_for(spec, is_literal)]):
        warn(warning)
    return spec


def has_unfilled_index(spec: JobSpec) -> bool:
    """Whether it has several tasks and {{index}}, but no sweep that would fill that in."""
    if spec.count < 2 or spec.type != "batch" or spec.matrix:
        return False
    from bidwire_shared.model.sweep import placeholders

    return "index" in placeholders(spec)


def _settle_count(found: Settings) -> None:
    # A JobSpec cannot tell a count of 1 from none.
    if "count" in found and found.get("type") in ("ops", "daemon"):
        raise on_every_node_error(found["type"], "count")
    if found.get("matrix"):
        from bidwire_shared.model.sweep_check import task_count

        found.setdefault("count", task_count(found["matrix"]))


def _settle_paths(found: Settings) -> None:
    """Resolve the inputs, the module and the workdir, and so the engine."""
    typed = found.pop("uploads", ()) + found.get("inputs", ())
    found["inputs"] = tuple(inputs.resolve(item, found.get("matrix", {})) for item in typed)
    if "module" in found:
        found["module"], found["inputs"] = inputs.with_module(found["module"], found["inputs"])
    found.setdefault(
        "engine", "container" if found.get("image") else "wasm" if found.get("module") else "process"
    )
    if workdir := found.get("workdir"):
        # A container's workdir is one of its own folders, and has nothing to do with the caller's.
        is_local = workdir.typed and found["engine"] == "process"
        found["workdir"] = absolute(*workdir) if is_local else workdir.typed

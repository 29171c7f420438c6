"""Makes a new job from a stored one and the settings that change it."""

import math
import os
from collections.abc import Callable

from msgspec.structs import replace

from bidwire.jobfile import inputs
from bidwire.jobfile.fields import Settings, read_fields
from bidwire.jobfile.job import has_unfilled_index, job_document, job_from_settings
from bidwire.jobfile.sweeps import Matrix
from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import parts_of
from bidwire_shared.model.job import GitState, Input, JobSpec, Origin
from bidwire_shared.model.sweep import placeholders
from bidwire_shared.runtime.host_id import machine_id

Warn = Callable[[str], None]

_MERGED_MAPS = ("env", "matrix", "resources")
_REPLACED_LISTS = {"outputs": "--output", "mounts": "--mount", "secrets": "--secret", "select": "--select"}


def changed_job(old: JobSpec, changes: Settings, warn: Warn) -> JobSpec:
    """Maps merge by name, and inputs by target. Every other setting replaces the old job's."""
    if changes.keys() & {"count", "matrix"} and _only_counts(old):
        old = replace(old, matrix={}, count=1)
    # The files that these name may have changed, or gone.
    named = tuple(name for name in old.secrets if name not in old.encrypted_secrets)
    settings = read_fields(job_document(replace(old, inputs=(), requirements=None, secrets=named)), "")
    settings["requirements"] = old.requirements
    for key, flag in _REPLACED_LISTS.items():
        if changes.get(key) and settings.get(key) not in (None, changes[key]):
            warn(f"{flag} replaces what the job had, and does not add to it")
    if settings.get("matrix") or changes.get("matrix") or changes.get("type") in ("ops", "daemon"):
        settings.pop("count", None)
    if changes.get("checkpoint") == "":
        settings.pop("checkpoint_every_s", None)
    merged = {key: settings[key] | changes[key] for key in _MERGED_MAPS if key in settings and key in changes}
    settings |= changes | merged
    given = changes.get("uploads", ()) + changes.get("inputs", ())
    targets = {parts_of(inputs.resolve(item, settings.get("matrix", {})).target) for item in given}
    if "module" in changes and old.module:
        targets.add(parts_of(old.module))
    kept = {item.target: item for item in old.inputs if parts_of(item.target) not in targets}
    stored = read_fields({"inputs": inputs.write_inputs(list(kept.values()))}, "")["inputs"]
    origin = old.origin or Origin(machine_id(), "", os.environ.get("PATH", ""))
    settings |= {"uploads": (), "inputs": stored + given, "origin": origin}
    new = job_from_settings(settings, warn, is_literal=has_unfilled_index(old) and "command" not in changes)
    # A job file does not say all that the cluster knows of a stored input.
    new = replace(new, inputs=tuple(kept.get(item.target, item) for item in new.inputs))
    secrets = (*new.secrets, *old.encrypted_secrets)
    return replace(new, git=_git(old, new), secrets=secrets, encrypted_secrets=old.encrypted_secrets)


def with_only(spec: JobSpec, tasks: list[int]) -> JobSpec:
    """The sweep of just these tasks' values. Its tasks are numbered from 0 again."""
    if len(tasks) == spec.count:
        return spec
    texts = (*spec.entrypoint, *spec.command, *spec.env.values())
    uses_index = "index" in placeholders(spec) or any("BIDWIRE_TASK_INDEX" in text for text in texts)
    if uses_index or not spec.matrix or _only_counts(spec):
        raise InputError(
            "the job's tasks differ by their index, which a job of fewer tasks would change:"
            " rerun all of them, or `bidwire retry --task` the failed ones"
        )
    matrix: Matrix = {}
    stride = spec.count
    for name, values in spec.matrix.items():
        stride //= len(values)
        matrix[name] = tuple(values[at] for at in sorted({task // stride % len(values) for task in tasks}))
    if math.prod(map(len, matrix.values())) != len(tasks):
        raise InputError(
            "a sweep has every combination of its values, and these tasks do not: rerun each by itself"
        )
    return replace(spec, matrix=matrix, count=len(tasks))


def _only_counts(spec: JobSpec) -> bool:
    """Whether its sweep is the one that a count gets, so that {{index}} is filled in."""
    if len(spec.matrix) != 1:
        return False
    ((name, values),) = spec.matrix.items()
    return name not in placeholders(spec) and values == tuple(map(str, range(len(values))))


def _git(old: JobSpec, new: JobSpec) -> GitState | None:
    """The commit goes with the stored uploads. Without any, the submission looks at the folder anew."""
    before, now = _uploads(old), _uploads(new)
    code = [item for item in before if item.target == "."] or before
    if not old.git or not any(item in now for item in code):
        return None
    return old.git if before == now else replace(old.git, dirty=True)


def _uploads(spec: JobSpec) -> list[Input]:
    return [item for item in spec.inputs if item.storage == "upload"]

"""Decides where a job with a checkpoint, or with outputs across nodes, may start."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from bidwire_shared.errors import InputError
from bidwire_shared.model.checkpoint_check import (
    check_checkpoint_path,
    ranks_error,
    shared_error,
    would_be_shared,
)
from bidwire_shared.model.file_check import parts_of
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted


def settle_folder(spec: JobSpec, warn: Callable[[str], None]) -> JobSpec:
    """Tasks that would share a checkpoint in the caller's folder get fresh ones, unless they need that."""
    check_checkpoint_path(spec)
    if not (spec.origin and (folder := spec.origin.folder)):
        return spec
    name = quoted(spec.checkpoint)
    if would_be_shared(spec):
        if _needs(folder, spec, (spec.checkpoint,)):
            raise shared_error(spec)
        warn(f"each task starts in an empty folder, to have its own {name}: --upload . brings your files")
        return replace(spec, origin=replace(spec.origin, folder=""))
    path = os.path.normpath(os.path.join(folder, spec.checkpoint))
    if os.path.realpath(path) != path:
        raise InputError(f"the checkpoint {name} leads through a link: name a real folder below this one")
    if os.path.isfile(path):
        raise InputError(f"the checkpoint {name} is a file: name the folder that the task saves in")
    if os.access(path, os.R_OK) and os.listdir(path):
        warn(f"the task starts with the files that {name} has now: move them away to start afresh")
    return spec


def settle_ranks_folders(spec: JobSpec, warn: Callable[[str], None]) -> JobSpec:
    """Ranks whose files are kept get fresh folders, unless they need the caller's."""
    written = *spec.outputs, spec.checkpoint
    if not (any(written) and spec.origin and (folder := spec.origin.folder)):
        return spec
    if _needs(folder, spec, written):
        raise ranks_error(spec)
    warn("each rank starts in an empty folder, to have its own files: --upload . brings yours")
    return replace(spec, origin=replace(spec.origin, folder=""))


def _needs(folder: str, spec: JobSpec, written: tuple[str, ...]) -> bool:
    own = {part for path in written for part in parts_of(path)[:1]}
    return any(_is_in(folder, word, own) for text in spec.command for word in text.split())


def _is_in(folder: str, word: str, written: set[str]) -> bool:
    """Whether a word of the command names a file in the caller's folder, or a module there."""
    name = word.strip("'\";").rpartition("=")[2]
    if os.path.isabs(name) or os.path.normpath(name).split("/")[0] in (".", "..", *written):
        return False
    return any(os.path.exists(f"{folder}/{each}") for each in (name, f"{name.replace('.', '/')}.py"))

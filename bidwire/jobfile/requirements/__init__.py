"""Reads a job's requirements: a requirements.txt, a pyproject.toml with its lock, or a PEP 723 block."""

from pathlib import Path

from bidwire.jobfile.values import absolute, text
from bidwire_shared.errors import InputError
from bidwire_shared.model.requirements import Requirements


def requirements(value: object, folder: str) -> Requirements | None:
    """The file is read now, so that a mistake in it is refused at once. It is read again to be uploaded."""
    if (typed := text(value)).strip().lower() == "none":
        return None
    if not typed.strip():
        raise InputError("the path is empty: give a requirements.txt, a pyproject.toml or a script")
    from bidwire.jobfile.requirements.reading import read_bundle

    path = absolute(typed, folder)
    return read_bundle(Path(path)).requirements(path)

"""Finds the Kubernetes objects in a file or a folder."""

from collections.abc import Iterator
from pathlib import Path

from bidwire.manifests.field import Field, File
from bidwire.manifests.kubernetes import objects
from bidwire.simulator.trace import read_text

SUFFIXES = (".yaml", ".yml", ".json")


def read_objects(path: Path) -> Iterator[tuple[str, Field]]:
    """Each object, with its kind, of a file or of all manifests in a folder and below it."""
    files = [path]
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in SUFFIXES
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
    for file in files:
        yield from objects(File(str(file)), read_text(file))

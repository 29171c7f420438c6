"""Where in a task's folder an input goes."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.job import Input


class Target(NamedTuple):
    """A folder's content goes at `name`, and a single file at `file_name`. `copy` blocks."""

    folder: Path
    name: str
    file_name: str

    def copy(self, listing: Listing) -> None:
        safe_paths.copy_tree(
            listing, self.folder, self.name if listing.entries[0].kind == "folder" else self.file_name
        )


def target_of(item: Input, folder: Path) -> Target:
    """A file whose target is plainly a folder goes into that, under its own name."""
    name = safe_paths.plain_name(item.target)
    if name and not item.target.endswith("/"):
        return Target(folder, name, name)
    path = unquote(urlsplit(item.source).path) if item.storage == "http" else item.source
    return Target(
        folder, name, safe_paths.joined(name, safe_paths.plain_name(path.rpartition("/")[2]) or "input")
    )

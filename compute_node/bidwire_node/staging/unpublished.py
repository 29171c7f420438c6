"""Keeps the folders of tasks whose outputs were not published, since those may have taken days.

A folder is moved here and never copied, because the disk may have no room for a second checkpoint.
Nothing leaves for its age or its size.
"""

import os
from pathlib import Path

from bidwire_node.staging.attempt_folder import AttemptFolder

UNPUBLISHED = "unpublished"


class Unpublished:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir.resolve() / UNPUBLISHED

    def make(self) -> None:
        """Ahead of need, while the disk has room. The tasks' user passes through to copy their outputs."""
        self.path.mkdir(exist_ok=True)
        self.path.chmod(0o711)

    def put(self, folder: AttemptFolder, name: str) -> AttemptFolder:
        self.make()
        folder.path.chmod(0o700)
        if os.path.lexists(self.path / name):
            name += f"-{os.urandom(4).hex()}"
        return AttemptFolder(folder.path.rename(self.path / name))

    def folders(self) -> list[AttemptFolder]:
        try:
            return [AttemptFolder(path) for path in sorted(self.path.iterdir())]
        except FileNotFoundError:
            return []

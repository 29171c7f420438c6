"""A task's checkpoint folder, as read with the task's rights. All of it blocks, and is for `as_task`."""

import os
from pathlib import Path

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_node.staging.output_locks import SHARED_CLAIMS
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.checkpoint_manifest import MANIFEST
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted


class Source:
    """`name` lies below `folder`, where the task starts. A `fresh` one is the attempt's own, and real."""

    def __init__(self, rights: Rights, folder: str, name: str, fresh: bool) -> None:
        self.rights, self.name = rights, name
        self.real = Path(folder) if fresh else rights.resolve(folder)
        rights.require(self.real / name)
        # A container's folder is closed to its user from outside, so it is entered as the agent.
        self._entered = fresh and not rights.are_the_agents
        if self._entered:
            with as_agent():
                entered = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                os.fchdir(entered)
                os.close(entered)

    def list(self) -> Listing:
        """With no entries if it is gone, or changes under the listing. Raises `InputError` or `OSError`."""
        try:
            if self._entered:
                listing = safe_paths.list_tree(Path(), {"": self.name}, resolve=self._resolve)
            else:
                listing = self.rights.list_tree(self.real, {"": self.name}, SHARED_CLAIMS)
        except FileNotFoundError:
            return Listing(self.real, [], [])
        if [entry.kind for entry in listing.entries[:1]] != ["folder"]:
            raise InputError(f"{quoted(self.name, 200)} is a file or a link, and must be a real folder")
        return listing._replace(entries=[entry for entry in listing.entries if entry.name != MANIFEST])

    def _resolve(self, _: Path, name: str) -> str | None:
        with as_agent():
            return safe_paths.resolved_name(self.real, name)

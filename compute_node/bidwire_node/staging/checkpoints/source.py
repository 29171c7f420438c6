"""A task's checkpoint folder, as read with the task's rights. All of it blocks, and is for `as_task`."""

import os
from pathlib import Path

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_node.staging.output_locks import SHARED_CLAIMS
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.checkpoint_manifest import MANIFEST
from bidwire_shared.files.safe_paths import Entry, Listing
from bidwire_shared.model.units import quoted


class Source:
    """`name` lies below `folder`, where the task starts. A `fresh` one is the attempt's own, and real.

    What is still as it was `borrowed` is left out.
    """

    def __init__(
        self, rights: Rights, folder: str, name: str, fresh: bool, borrowed: frozenset[bytes] = frozenset()
    ) -> None:
        self.rights, self.name, self._borrowed = rights, name, borrowed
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
        entries = [entry for entry in listing.entries if entry.name != MANIFEST]
        return listing._replace(entries=_without(entries, self._borrowed) if self._borrowed else entries)

    def _resolve(self, _: Path, name: str) -> str | None:
        with as_agent():
            return safe_paths.resolved_name(self.real, name)


def write_stamps(listing: Listing) -> frozenset[bytes]:
    return frozenset(map(safe_paths.write_stamp, listing.entries))


def _without(entries: list[Entry], borrowed: frozenset[bytes]) -> list[Entry]:
    """The folders above what stays stay too."""
    kept, needed = [], {""}
    for entry in reversed(entries):
        if entry.name in needed or safe_paths.write_stamp(entry) not in borrowed:
            kept.append(entry)
            needed.add(entry.name.rpartition("/")[0])
    return kept[::-1]

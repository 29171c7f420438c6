"""Finds the attempt that each process on a GPU belongs to."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import read_ledger
from bidwire_node.keeper.processes.tree import belongs
from bidwire_node.keeper.protocol import Identity
from bidwire_node.programs import ask
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.threads import in_thread

_INSPECT_S = 2.0


class Owners:
    """A process carries its attempt's mark, which the keeper's ledger has. Both outlive an agent.

    A container's processes may be a daemon's children, so they are known by the id in their cgroup's name.
    """

    def __init__(self, state_dir: Path) -> None:
        self._ledger = Layout(state_dir).ledger
        self._marks: dict[int, int] = {}
        self._containers: dict[int, str] = {}

    async def find(self, pids: Collection[int], attempts: Mapping[int, Identity]) -> dict[int, int | None]:
        """Each pid's seq, or None if it is surely none of theirs. One that is gone or unsure is left out."""
        self._marks = {seq: mark for seq, mark in self._marks.items() if seq in attempts}
        self._containers = {seq: found for seq, found in self._containers.items() if seq in attempts}
        if not pids:
            return {}
        for seq, identity in attempts.items():
            if seq not in self._containers and (made := identity.staged and identity.staged.container):
                argv = (made.client, "container", "inspect", "--format={{.Id}}", made.name)
                if found := (await ask(argv, _INSPECT_S)).stdout.strip():
                    self._containers[seq] = found
        return await in_thread(self._find, pids, attempts)

    def _find(self, pids: Collection[int], attempts: Mapping[int, Identity]) -> dict[int, int | None]:
        wanted = {seq for seq, its in attempts.items() if not (its.staged and its.staged.container)}
        if wanted - self._marks.keys():
            # The keeper may be writing it, and the next look reads it again.
            with contextlib.suppress(OSError, ClusterError):
                entries = read_ledger(self._ledger)
                self._marks = {seq: entries[seq].intent.mark for seq in wanted if seq in entries}
        knows_all = attempts.keys() <= self._marks.keys() | self._containers.keys()
        owners: dict[int, int | None] = {}
        for pid in pids:
            with contextlib.suppress(OSError):
                seq = self._owner(pid)
                if seq is not None or (knows_all and os.path.exists(f"/proc/{pid}")):
                    owners[pid] = seq
        return owners

    def _owner(self, pid: int) -> int | None:
        cgroups = os.fsdecode(Path(f"/proc/{pid}/cgroup").read_bytes())
        for seq, container in self._containers.items():
            if container in cgroups:
                return seq
        return next((seq for seq, mark in self._marks.items() if belongs(pid, None, mark)), None)

"""Where the keeper's files lie in a node's state folder."""

import os
from pathlib import Path

from bidwire_shared.runtime.locks import try_lock

# The folder of fetched inputs, which is the first to go on a full disk.
CACHE = "cache-1"


class Layout:
    """Paths are text, because building a `Path` is a visible share of what a short task costs."""

    def __init__(self, state_dir: Path) -> None:
        self.state = os.path.abspath(state_dir)
        # Closed to other users, which is what guards the socket.
        self.private = f"{self.state}/keeper"
        self.lock = f"{self.private}/lock"
        self.socket = f"{self.private}/socket"
        self.streams = f"{self.private}/streams"
        self.ledger = f"{self.private}/ledger"
        self.stderr = f"{self.private}/keeper.log"
        self.logs = f"{self.private}/logs"
        self.spare_file = f"{self.private}/ballast"
        # Made by a keeper that honours `stop_signal`. One of release 0.1 may outlive its agent.
        self.stops_by_rule = f"{self.private}/stops-by-rule"
        self.trash = f"{self.private}/trash"
        self.metrics = f"{self.private}/metrics"
        # What the agent has measured of each attempt so far.
        self.tallies = f"{self.private}/tallies"
        self.work = f"{self.state}/work"
        # Real, as all that a sandbox mounts must be.
        self.sandboxes = f"{os.path.realpath(self.state)}/sandboxes"
        self.homes = f"{self.state}/homes"

    def log(self, seq: int, stream: str) -> str:
        return f"{self.logs}/{seq}.{stream}"

    def switches(self, seq: int) -> str:
        return f"{self.logs}/{seq}.turns-1"

    def metrics_file(self, seq: int) -> str:
        return f"{self.metrics}/{seq}"

    def folder(self, seq: int) -> str:
        return f"{self.work}/{seq}"

    def create(self) -> None:
        closed = dict.fromkeys(
            (self.private, self.logs, self.metrics, self.tallies, self.trash, self.sandboxes), 0o700
        )
        for path, mode in (closed | {self.work: 0o711}).items():
            os.makedirs(path, mode, exist_ok=True)
            os.chmod(path, mode)

    def try_lock(self) -> int | None:
        """A descriptor that holds the folder until it is closed, or None if a keeper has it."""
        fd = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        if try_lock(fd):
            return fd
        os.close(fd)
        return None

"""Decides when `run` stops waiting for a job that every node declines."""

from bidwire_shared.protocol.views import JobStatus

# Time for a folder to be mounted, or for a node that is starting to join.
PATIENCE_S = 60.0


class Patience:
    """No other node will join a temporary cluster. A job's own `queue_timeout` says how long it waits."""

    def __init__(self, temporary: bool) -> None:
        self._temporary = temporary
        self._declined_since: float | None = None

    def is_spent(self, status: JobStatus, now_s: float) -> bool:
        """Never for a job that has done any work."""
        is_hopeless = status.declined == "for_good" or (self._temporary and status.declined is not None)
        has_begun = status.counts["queued"] < sum(status.counts.values()) or any(
            task.attempts for task in status.tasks
        )
        if not is_hopeless or has_begun or status.spec.queue_timeout_s:
            self._declined_since = None
            return False
        if self._declined_since is None:
            self._declined_since = now_s
        return self._temporary or now_s - self._declined_since >= PATIENCE_S

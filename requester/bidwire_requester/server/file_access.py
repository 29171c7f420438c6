"""Says which node or client may store or read which file."""

import time
from collections.abc import Callable, Iterable

from bidwire_requester.retention.files import uploads_of
from bidwire_requester.retention.jobs import was_removed_by_hand
from bidwire_requester.server.job_inputs import is_input
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.protocol.transfer import Result, Upload

_ADMIN_IDLE_S = 300.0


class FileAccess:
    """`ran` says whether an attempt was a node's."""

    def __init__(self, state: State, ran: Callable[[str, str, int, int, int], bool]) -> None:
        self._state, self._ran = state, ran
        self._node_names: dict[str, str] = {}
        # By client and job, when an admin last asked for another's job or read a file of it.
        self._admins: dict[tuple[str, str], float] = {}

    def note_status_request(self, client: str, admin: bool, job: Job) -> None:
        """The subject for files has no form for admins. But `get` first asks for the job on one that has."""
        if admin and client != job.owner:
            self._admins[client, job.id] = time.monotonic()
        else:
            self._admins.pop((client, job.id), None)

    def forget_idle_admins(self) -> None:
        long_ago = time.monotonic() - _ADMIN_IDLE_S
        self._admins = {key: at for key, at in self._admins.items() if at > long_ago}

    def refuse_write(self, sender: str, from_node: bool, result: Result | None) -> ClusterError | None:
        """Without a `result`, it is an upload."""
        if not from_node:
            return ClusterError("only nodes store results", "forbidden") if result else None
        if result and self._ran(sender, result.job, result.index, result.number, result.rank):
            return None
        return self.not_its_own(result)

    def not_its_own(self, result: Result | None) -> ClusterError:
        if result and was_removed_by_hand(self._state.forgotten.get(result.job)):
            return ClusterError(f"job {result.job} has been deleted", "removed")
        return ClusterError("a node stores only the results of its own attempts", "forbidden")

    def refuse_list(self, sender: str, from_node: bool, reader: str) -> ClusterError | None:
        if from_node and (job := self._state.jobs.get(reader)) and self._runs(sender, job):
            return None
        return ClusterError("a node lists only the inputs of jobs that it is running", "forbidden")

    def refuse_read(self, sender: str, from_node: bool, file: Upload | Result) -> ClusterError | None:
        job = self._state.jobs.get(file.job)
        if from_node:
            if (
                job
                and isinstance(file, Upload)
                and file.sha256 in uploads_of(job)
                and self._runs(sender, job)
            ):
                return None
            if job and isinstance(file, Result) and file.save and self._runs_task(sender, job, file.index):
                return None
            if isinstance(file, Result) and is_input(self._state, self._running_on(sender), file):
                return None
            message = "a node reads only the inputs and checkpoints of tasks that it is running"
            return ClusterError(message, "forbidden")
        if not job:
            forgotten = self._state.forgotten.get(file.job)
            why = forgotten.reason if forgotten else "its job is gone"
            return ClusterError(f"the cluster no longer has it: {why}", "expired")
        if admin := (sender, job.id) in self._admins:
            self._admins[sender, job.id] = time.monotonic()
        if job.readable_by(sender, admin):
            # Else one shared job would open every upload of its owner's.
            is_its_own = isinstance(file, Result) or file.sha256 in uploads_of(job)
            return None if is_its_own else ClusterError(f"job {job.id} has no such upload", "forbidden")
        return ClusterError(
            f"job {job.id} belongs to {job.owner}: ask them to run `bidwire share {job.id}`",
            "forbidden",
        )

    def _runs_task(self, node: str, job: Job, index: int) -> bool:
        running = job.tasks[index].running() if index in job.tasks else []
        return any(subject_id(attempt.node) == node for attempt in running)

    def _runs(self, node: str, job: Job) -> bool:
        return any(attempt.job == job.id for attempt in self._running_on(node))

    def _running_on(self, node: str) -> Iterable[Attempt]:
        live = self._state.live
        if node not in self._node_names:
            self._node_names = {subject_id(name): name for name in live}
        return live.get(self._node_names.get(node, ""), {}).values()

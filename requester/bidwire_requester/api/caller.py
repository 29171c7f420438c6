"""Who asks, and what they may see and change."""

from typing import NamedTuple

from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_requester.state.entities import Job
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import URGENT_PRIORITY, JobSpec
from bidwire_shared.wire import clip

_ADMIN_HINT = "`bidwire invite client NAME --admin` makes one"


class Caller(NamedTuple):
    """Both come from the request's subject, which the server has checked."""

    client: str
    admin: bool

    def must_be_admin(self, to: str) -> None:
        if not self.admin:
            raise InputError(f"only an admin may {to}: {_ADMIN_HINT}", "forbidden")

    def makes_urgent(self, spec: JobSpec) -> bool:
        return self.admin and spec.priority >= URGENT_PRIORITY

    def own_job(self, cluster: SchedulerState, text: str) -> Job:
        return self.must_own(cluster.lookup.job(self.client, text))

    def must_own(self, job: Job) -> Job:
        if job.owner != self.client and not self.admin:
            message = f"job {job.id} belongs to {job.owner}, and only its owner or an admin may change it"
            raise InputError(f"{message}: {_ADMIN_HINT}", "forbidden")
        return job

    def readable_job(self, cluster: SchedulerState, text: str) -> Job:
        job = cluster.lookup.job(self.client, text)
        if not job.readable_by(*self):
            raise InputError(
                f"job {job.id} belongs to {job.owner}: ask them to run `bidwire share {job.id}`", "forbidden"
            )
        return job

    def audit(self, cluster: SchedulerState, action: str, of: Job | str, detail: str = "") -> None:
        target, owner = (of.id, of.owner) if isinstance(of, Job) else (of, "")
        cluster.record(records.Audited(cluster.clock.wall, self.client, action, target, clip(detail), owner))

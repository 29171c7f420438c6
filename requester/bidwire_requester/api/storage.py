"""Who and what holds the store, as clients see it."""

import heapq
from collections import Counter, defaultdict

from bidwire_requester.retention.files import FileRules, StoredFile
from bidwire_requester.state.durable import State
from bidwire_shared.protocol.admin_views import JobStorage, OwnerStorage, Storage

_JOBS_SHOWN = 20
_KINDS = ("unfetched", "fetched", "upload", "log")


def storage_view(
    state: State, rules: FileRules, files: list[StoredFile], log_bytes: dict[str, int], free_bytes: int
) -> Storage:
    by_owner: defaultdict[str, Counter[str]] = defaultdict(Counter)
    by_job: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for file in files:
        if (standing := rules.standing(file)).kind != "garbage":
            by_owner[standing.owner][standing.kind] += file.size_bytes
            if standing.job:
                by_job[standing.job.id][standing.kind] += file.size_bytes
    for job_id, size in log_bytes.items():
        if job := state.jobs.get(job_id):
            by_owner[job.owner]["log"] += size
            by_job[job_id]["log"] += size
    owners = sorted(by_owner, key=lambda owner: -by_owner[owner].total())
    largest = heapq.nlargest(_JOBS_SHOWN, by_job, key=lambda job_id: by_job[job_id].total())
    return Storage(
        sum(sizes.total() for sizes in by_owner.values()),
        max(free_bytes, 0),
        [OwnerStorage(owner, *(by_owner[owner][kind] for kind in _KINDS)) for owner in owners],
        [
            JobStorage(
                job.id, job.spec.name, job.owner, job.state, *(by_job[job.id][kind] for kind in _KINDS)
            )
            for job in map(state.jobs.__getitem__, largest)
        ],
    )

"""What clients change: submit, cancel, retry, scale, remove, drain and resume."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from bidwire_requester.api.explain import Explainer
from bidwire_requester.api.views import counts_among, job_summary, node_view
from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.attempts.failures import Failures
from bidwire_requester.kinds import kind_of
from bidwire_requester.planning.pools import known_pools, surplus
from bidwire_requester.queue.waiting import Shape
from bidwire_requester.retention.jobs import JobRetention
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import ranges, records
from bidwire_requester.state.entities import Job, Task
from bidwire_requester.state.lookup import chosen_tasks
from bidwire_requester.state.ranges import Ranges
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import check_job
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import Change, NodeView, Receipt

Command = (
    api.Submit | api.Cancel | api.Retry | api.Scale | api.Remove | api.MarkFetched | api.Drain | api.Resume
)

_ADMIN_HINT = "`bidwire invite client NAME --admin` makes one"
_MAX_NAMED_POOLS = 10


@dataclass
class Commands:
    _cluster: SchedulerState
    _explainer: Explainer
    _delivery: Delivery
    _failures: Failures
    _retention: JobRetention

    def run(self, client: str, admin: bool, command: Command) -> object:
        """The answer, or a `BidwireError` raised before anything has changed."""
        if isinstance(command, api.Submit):
            return self._submit(client, command.jobs)
        if isinstance(command, api.Drain | api.Resume):
            if not admin:
                raise InputError(f"only an admin may drain or resume a node: {_ADMIN_HINT}", "forbidden")
            draining = isinstance(command, api.Drain)
            return self._drain(command.node, draining, isinstance(command, api.Drain) and command.evict)
        if isinstance(command, api.MarkFetched):
            self._mark_fetched(client, command)
            return None
        if isinstance(command, api.Remove):
            ids = [job for job in dict.fromkeys(command.jobs) if job in self._cluster.state.jobs]
            self._retention.remove(client, [self._own_job(client, admin, job) for job in ids])
            return None
        job = self._own_job(client, admin, command.job)
        match command:
            case api.Cancel():
                changed = self._cancel(job, chosen_tasks(job, command.tasks))
            case api.Retry():
                changed = self._retry(job, chosen_tasks(job, command.tasks), command.token)
            case api.Scale():
                changed = self._scale(job, command.count)
        return Change(job_summary(job), changed)

    def _own_job(self, client: str, admin: bool, text: str) -> Job:
        job = self._cluster.lookup.job(client, text)
        if job.owner != client and not admin:
            message = f"job {job.id} belongs to {job.owner}, and only its owner or an admin may change it"
            raise InputError(f"{message}: {_ADMIN_HINT}", "forbidden")
        return job

    def _mark_fetched(self, client: str, command: api.MarkFetched) -> None:
        job = self._cluster.state.jobs.get(command.job)
        if job and job.owner == client:
            attempts = filter(None, (job.attempt(*which) for which in command.attempts))
            if new := [(a.index, a.number) for a in attempts if a.result and not a.fetched]:
                self._cluster.record(records.ResultsFetched(job.id, new))

    def _submit(self, client: str, jobs: list[api.NewJob]) -> list[Receipt]:
        cluster = self._cluster
        new = self._accept(client, jobs)
        if new and len(cluster.queue.jobs) + len(new) > (most := cluster.config.max_queued_jobs):
            raise ClusterError(
                f"the cluster is at its limit of {most:,} unfinished jobs (max_queued_jobs):"
                " wait for some, or cancel them",
                "queue_full",
            )
        if any(record.spec.outputs and record.spec.publish == "cluster" for record in new.values()):
            self._retention.check_room_for_results()
        for record in new.values():
            cluster.record(record)
        if len(new) > 1:  # Only a stream of single jobs is gathered into groups.
            cluster.queue.let_in()
        verdicts: dict[tuple[Shape, int], str | None] = {}
        receipts = []
        for job in jobs:
            queued = cluster.queue.jobs.get(job.id)
            if queued and (key := (queued.shape, queued.kind.nodes_needed(job.spec))) not in verdicts:
                verdicts[key] = self._explainer.never_fits(queued)
            receipts.append(Receipt(job.id, verdicts[key] if queued else None))
        return receipts

    def _accept(self, client: str, jobs: list[api.NewJob]) -> dict[str, records.Submitted]:
        """The records for those that are new. A job may run after one that is earlier in the same request."""
        cluster = self._cluster
        new: dict[str, records.Submitted] = {}
        named: dict[str, records.Submitted] = {}
        pools = known_pools(cluster) if any(job.spec.pools for job in jobs) else set()
        for job in jobs:
            spec = job.spec
            if known := cluster.state.jobs.get(job.id) or new.get(job.id):
                if (known.owner, known.spec) != (client, spec):
                    raise InputError(f"another job has the id {job.id}: submit with a new one", "conflict")
                continue
            check_job(spec)
            _check_sent(spec, pools)
            after = {
                self._dependency(client, text, new.get(text) or named.get(text)): None for text in spec.after
            }
            new[job.id] = named[spec.name] = records.Submitted(
                job.id, client, spec, cluster.clock.wall, tuple(after)
            )
        return new

    def _dependency(self, client: str, text: str, beside: records.Submitted | None) -> str:
        try:
            other = beside or self._cluster.lookup.job(client, text)
        except InputError as error:
            raise InputError(f"after: {error}", error.code) from None
        if kind_of(other.spec).restarts:
            raise InputError(f"after: {quoted(text)} is a {other.spec.type}, so it never succeeds")
        return other.id if isinstance(other, Job) else other.job

    def _cancel(self, job: Job, chosen: Ranges) -> int:
        cluster = self._cluster
        started = [task for _, task in job.started_among(chosen) if task.state in ("queued", "running")]
        stopping = [task for task in started if any(attempt.stop == "cancel" for attempt in task.running())]
        changed = ranges.size(ranges.split(job.unstarted, chosen)[0]) + len(started) - len(stopping)
        if changed:
            cluster.record(records.Cancelled(job.id, chosen, cluster.clock.wall))
            self._send_stops(started)
        return changed

    def _send_stops(self, tasks: Iterable[Task]) -> None:
        for name in dict.fromkeys(a.node for task in tasks for a in task.running() if a.stop):
            self._delivery.send_pending(self._cluster.nodes[name])

    def _retry(self, job: Job, chosen: Ranges, token: str) -> int:
        chosen = kind_of(job.spec).to_retry(job, chosen)
        counts = counts_among(job, chosen)
        changed = counts["failed"] + counts["cancelled"]
        if job.retry_token == token or not changed:
            return 0
        self._cluster.record(records.Retried(job.id, chosen, token, self._cluster.clock.wall))
        return changed

    def _scale(self, job: Job, count: int) -> int:
        cluster = self._cluster
        changed, changes = kind_of(job.spec).scale(
            job, count, partial(surplus, cluster, job), cluster.clock.wall
        )
        for record in changes:
            cluster.record(record)
        self._send_stops(job.tasks.values())
        return changed

    def _drain(self, name: str, draining: bool, evict: bool) -> NodeView:
        node = self._cluster.nodes[self._cluster.lookup.node(name)]
        self._cluster.record(records.NodeDrained(node.name, draining, evict))
        if not draining:
            self._failures.resume(node)
        self._delivery.send_pending(node)
        return node_view(self._cluster, node)


def _check_sent(spec: JobSpec, pools: set[str]) -> None:
    """What only the cluster can check of a job."""
    if any(item.storage == "upload" and not item.sha256 for item in spec.inputs):
        raise InputError("the job has an upload that was not sent: submit it with the CLI or the client")
    if unknown := [name for name in spec.pools or () if name not in pools]:
        there = ", ".join(sorted(pools)[:_MAX_NAMED_POOLS]) or "none"
        raise InputError(
            f"there is no pool {quoted(unknown[0])}: the pools are {there}. A node joins one with --pool",
            "not_found",
        )

"""Checks new jobs, and queues them."""

from dataclasses import dataclass

from msgspec.structs import replace

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.explain import Explainer
from bidwire_requester.api.job_inputs import JobInputs, without_producers
from bidwire_requester.kinds import kind_of
from bidwire_requester.planning.pools import known_pools
from bidwire_requester.queue.waiting import Shape
from bidwire_requester.retention.jobs import JobRetention
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.start_times import first_start
from bidwire_requester.state import records
from bidwire_requester.state.entities import Job
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import check_job
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.secrets import why_missing
from bidwire_shared.model.units import quoted
from bidwire_shared.model.webhook import check_allowed
from bidwire_shared.protocol import api
from bidwire_shared.protocol.views import Receipt

_MAX_NAMED_POOLS = 10


@dataclass
class Submission:
    _cluster: SchedulerState
    _explainer: Explainer
    _retention: JobRetention

    def submit(self, caller: Caller, command: api.Submit) -> list[Receipt]:
        cluster, client, jobs = self._cluster, caller.client, command.jobs
        new = self._accept(caller, jobs)
        if new and cluster.state.unfinished[client] + len(new) > (most := cluster.config.max_queued_jobs):
            raise ClusterError(
                f"you are at the limit of {most:,} unfinished jobs (max_queued_jobs):"
                " wait for some, or cancel them",
                "queue_full",
            )
        specs = (record.spec for record in new.values())
        if any((spec.outputs or spec.checkpoint) and spec.publish == "cluster" for spec in specs):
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

    def _accept(self, caller: Caller, jobs: list[api.NewJob]) -> dict[str, records.Submitted]:
        """The records for those that are new. A job may run after one that is earlier in the same request."""
        cluster, client = self._cluster, caller.client
        new: dict[str, records.Submitted] = {}
        named: dict[str, records.Submitted] = {}
        inputs = JobInputs(cluster, caller, lambda text: new.get(text) or named.get(text))
        pools = known_pools(cluster) if any(job.spec.pools for job in jobs) else set()
        for job in jobs:
            spec = job.spec
            if known := cluster.state.jobs.get(job.id) or new.get(job.id):
                if known.owner != client or not _is_repeat(known.spec, spec):
                    raise InputError(f"another job has the id {job.id}: submit with a new one", "conflict")
                continue
            if job.id in cluster.state.forgotten:
                raise InputError(f"another job had the id {job.id}: submit with a new one", "conflict")
            check_job(spec)
            _check_secrets(cluster, client, spec)
            _check_sent(spec, pools)
            if spec.notify:
                check_allowed(spec.notify, cluster.config.allow_notify)
            spec = inputs.resolved(spec)
            after = {
                self._dependency(client, text, new.get(text) or named.get(text)): None for text in spec.after
            }
            ending = [
                self._other(client, text, new.get(text) or named.get(text))[0] for text in spec.after_any
            ]
            must_succeed = {*after, *spec.producers} if ending else ()
            after_any = tuple(other for other in dict.fromkeys(ending) if other not in must_succeed)
            now = cluster.clock.wall
            new[job.id] = named[spec.name] = records.Submitted(
                job.id,
                client,
                spec,
                now,
                tuple(after),
                after_any,
                first_start(spec, now),
                caller.makes_urgent(spec),
            )
        return new

    def _dependency(self, client: str, text: str, beside: records.Submitted | None) -> str:
        job_id, spec = self._other(client, text, beside)
        if spec.cron or kind_of(spec).restarts:
            kind = "schedule" if spec.cron else spec.type
            raise InputError(f"after: {quoted(text)} is a {kind}, so it never succeeds")
        return job_id

    def _other(self, client: str, text: str, beside: records.Submitted | None) -> tuple[str, JobSpec]:
        try:
            other = beside or self._cluster.lookup.job(client, text)
        except InputError as error:
            raise InputError(f"after: {error}", error.code) from None
        return other.id if isinstance(other, Job) else other.job, other.spec


def _is_repeat(known: JobSpec, sent: JobSpec) -> bool:
    """An `update` may have come between a submission and its repeat."""
    updated = replace(sent, **{name: getattr(known, name) for name in JobUpdate.__struct_fields__})
    return without_producers(updated) == without_producers(known)


def _check_secrets(cluster: SchedulerState, client: str, spec: JobSpec) -> None:
    usable = cluster.secret_values(client, spec.secrets, spec.encrypted_secrets)
    if name := next((name for name in spec.secrets if name not in usable), None):
        if name in spec.encrypted_secrets:
            raise InputError(why_missing(spec, name), "forbidden")
        raise InputError(f"you have no secret {name}: store it with `bidwire secret set {name}`", "not_found")


def _check_sent(spec: JobSpec, pools: set[str]) -> None:
    """What only the cluster can check of a job."""
    if not all(spec.upload_hashes):
        raise InputError("the job has an upload that was not sent: submit it with the CLI or the client")
    if unknown := [name for name in spec.pools or () if name not in pools]:
        there = ", ".join(sorted(pools)[:_MAX_NAMED_POOLS]) or "none"
        raise InputError(
            f"there is no pool {quoted(unknown[0])}: the pools are {there}. A node joins one with --pool",
            "not_found",
        )

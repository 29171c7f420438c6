"""Answers clients: passes commands to the state machine, and serves what only reads or waits."""

import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import cast

import anyio.lowlevel
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

from bidwire_requester.api import views
from bidwire_requester.api.advice import Advisor
from bidwire_requester.api.audit import audit_entries
from bidwire_requester.api.caller import Caller
from bidwire_requester.api.cluster_map import cluster_map, node_detail
from bidwire_requester.api.commands import Command
from bidwire_requester.api.doctor import node_findings
from bidwire_requester.api.explain_sharing import for_reader
from bidwire_requester.api.history import cluster_history
from bidwire_requester.api.job_search import find_jobs
from bidwire_requester.api.pools import pool_views
from bidwire_requester.api.rankings import rankings
from bidwire_requester.api.secrets import encrypt_secret, secret_views
from bidwire_requester.api.series import chosen_part, series_view
from bidwire_requester.api.storage import storage_view
from bidwire_requester.api.timeline import timeline
from bidwire_requester.api.users import owner_usage, user_views
from bidwire_requester.autoscale.usage import usage
from bidwire_requester.server.log_service import LogService
from bidwire_requester.server.notifier import Notifier
from bidwire_requester.server.pieces import Pieces
from bidwire_requester.server.shared_answers import SharedAnswers
from bidwire_requester.server.stream_relay import StreamRelay
from bidwire_requester.server.transfers import Transfers
from bidwire_requester.server.watchers import Watchers
from bidwire_requester.state.entities import Job
from bidwire_requester.state.lookup import chosen_tasks
from bidwire_requester.state_machine import Call, Requester
from bidwire_requester.store.bids.bid_store import BidStream
from bidwire_requester.store.context import StoreContext
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import format_size
from bidwire_shared.model.usage import History
from bidwire_shared.protocol import api
from bidwire_shared.protocol.admin_views import Finding, Health
from bidwire_shared.protocol.auction_views import BidEvent, BidPage
from bidwire_shared.protocol.dashboard_views import Census
from bidwire_shared.protocol.transfer import CHUNK_BYTES
from bidwire_shared.protocol.views import JobSummary, Receipt
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.version import VERSION
from bidwire_shared.wire import MALFORMED, MAX_MESSAGE_BYTES, clip, encode

# For each client, so that one who floods the requester shuts out nobody else.
_MAX_OPEN_REQUESTS = 20_000
_WHY_BIDS = 20
_NOT_SHARED = "only the job's owner sees why"
_decode_message = msgspec.msgpack.Decoder(api.Request | api.Piece).decode
_decode_request = msgspec.msgpack.Decoder(api.Request).decode


@dataclass
class ApiServer:
    """`reply` takes a subject and an answer, and sends it once all that it could show is in the journal.

    `call` has the machine reply, and `run` returns its answer.
    """

    _machine: Requester
    _context: StoreContext
    _logs: LogService
    _files: Transfers
    _relay: StreamRelay
    _bids: BidStream
    _watchers: Watchers
    _call: Callable[[Call], None]
    _run: Callable[[Call], Awaitable[object]]
    _reply: Callable[[str, object], None]
    _notifier: Notifier
    _advisor: Advisor = field(default_factory=Advisor)
    _open_requests: Counter[str] = field(default_factory=Counter)
    _pieces: defaultdict[str, Pieces] = field(default_factory=lambda: defaultdict(Pieces))
    _shared: SharedAnswers = field(default_factory=SharedAnswers)

    def receive(self, client: str, admin: bool, reply: str, data: bytes, tasks: TaskGroup) -> str | None:
        """Take a request. Returns what is wrong with it, if it is malformed."""
        try:
            request = _decode_message(data)
            if isinstance(request, api.Piece):
                if (whole := self._pieces[client].add(reply, request)) is None:
                    return None
                request = _decode_request(whole)
        except ClusterError as error:
            self._reply(reply, error)
            return None
        except MALFORMED as error:
            self._reply(reply, InputError(f"the requester cannot read this request: {clip(str(error))}"))
            return str(error)
        if isinstance(request, Command) and not _needs_the_server(request):
            self._call(Call(reply, client, request, admin))
        elif self._open_requests[client] >= _MAX_OPEN_REQUESTS:
            limit = f"you are at the limit of {_MAX_OPEN_REQUESTS:,} open requests: try again"
            self._reply(reply, ClusterError(limit, "busy"))
        else:
            self._open_requests[client] += 1
            tasks.start_soon(self._serve, client, admin, reply, request)
        return None

    @staticmethod
    def parts(answer: object) -> list[bytes]:
        failed = isinstance(answer, BidwireError)
        if isinstance(answer, BidwireError):
            answer = api.Failure(answer.code, clip(answer.message), isinstance(answer, InputError))
        data = encode(answer)
        starts = range(0, len(data), MAX_MESSAGE_BYTES)
        return [
            encode(api.Part(i, len(starts), data[at : at + MAX_MESSAGE_BYTES], failed))
            for i, at in enumerate(starts)
        ]

    async def _serve(self, client: str, admin: bool, reply: str, request: object) -> None:
        answer: object
        try:
            answer = await self._answer(client, admin, request)
        except InputError as error:
            # A deposed leader knows nothing of later jobs, and its "no such job" would end their followers.
            await self._context.confirm()
            answer = error
        except BidwireError as error:
            answer = error
        except Exception:
            # Reading changes nothing, so a fault in it need not end the term.
            log.exception("could not answer a request", request=type(request).__name__)
            answer = ClusterError("the requester failed to answer: its log has the cause", "internal")
        finally:
            self._open_requests[client] -= 1
        self._reply(reply, answer)

    async def _answer(self, client: str, admin: bool, request: object) -> object:
        cluster, lookup = self._machine.cluster, self._machine.cluster.lookup
        caller = Caller(client, admin)
        match request:
            case api.Submit():
                return await self._submit_with_outputs(Call(None, client, request, admin), request.jobs)
            case api.Remove():
                jobs = [cluster.state.jobs[job] for job in request.jobs if job in cluster.state.jobs]
                await self._run(Call(None, client, request, admin))
                await self._files.retention.forget(request.jobs)
                await self._files.retention.drop_uploads(jobs)
                return None
            case api.MarkFetched():
                await self._run(Call(None, client, request, admin))
                self._files.retention.reconsider()
                return None
            case api.OpenStream():
                return await self._relay.open(caller, request)
            case api.GetStorage():
                retention = self._files.retention
                files, logs = await retention.files(), await self._logs.retention.sizes()
                free_bytes = await retention.free_bytes()
                return storage_view(cluster.state, retention.rules(), files, logs, free_bytes)
            case api.Wait():
                return await self._wait([lookup.job(client, name) for name in request.jobs], request)
            case api.ReadLogs():
                return await self._logs.read(caller.readable_job(cluster, request.job), request)
            case api.SeekLogs():
                return await self._logs.seek(caller.readable_job(cluster, request.job), request)
            case api.ReadLogPart():
                return await self._logs.read_part(caller.readable_job(cluster, request.job), request)
            case api.GetStatus():
                job = lookup.job(client, request.job)
                self._files.access.note_status_request(*caller, job)
                chosen = chosen_tasks(job, request.tasks)
                if request.wait_s:
                    await self._wait([job], api.Wait([job.id], request.wait_s, request.tasks))
                    chosen = chosen_tasks(job, request.tasks)
                trusted = admin or client == job.owner
                reason = for_reader(self._reason(job) or "", job, client) or None
                status = views.job_status(cluster, job, trusted, reason, chosen, request.limit)
                status = replace(
                    status,
                    held_up=self._held_up(job),
                    declined=self._machine.explainer.declined(job),
                    advice=self._advisor.advice(cluster.state, job),
                    notification=self._notifier.view(job),
                )
                return status if job.readable_by(*caller) else views.outside_view(status)
            case api.GetSpec():
                job = caller.readable_job(cluster, request.job)
                spec = views.stored_spec(job)
                return spec if admin or client == job.owner else spec.without_secrets()
            case api.GetSeries():
                job = caller.readable_job(cluster, request.job)
                part = chosen_part(job, request)
                return series_view(request, part, await self._logs.series.get(part) if part else History())
            case api.GetHealth():
                findings = [await self._store_finding(), *node_findings(cluster)]
                server = self._context.connection.client.connected_server_version
                return Health(VERSION, f"{server.major}.{server.minor}.{server.patch}", time.time(), findings)
            case api.EncryptSecret():
                return encrypt_secret(cluster, client, request)
            case api.ListSecrets():
                return secret_views(cluster, client)
            case api.GetAudit():
                return audit_entries(cluster.state.audit, caller, request)
            case api.ListJobs():
                return views.job_page(cluster, caller, request)
            case api.ListNodes():
                return [views.node_view(cluster, cluster.nodes[name]) for name in sorted(cluster.nodes)]
            case api.ListPools():
                return pool_views(cluster, self._machine.autoscaler)
            case api.GetUsage():
                return usage(cluster.state.fleet, request, time.time())
            case api.ListUsers():
                return user_views(cluster, client)
            case api.GetOwnerUsage():
                return owner_usage(cluster.state, request, time.time())
            case api.GetHistory():
                for history in cluster_history(cluster, caller, request.span_s, time.time()):
                    await anyio.lowlevel.checkpoint()
                    if history:
                        return history
            case api.Why():
                job = caller.readable_job(cluster, request.job)
                node = None if request.node is None else cluster.nodes[lookup.node(request.node)]
                latest = api.ReadBids(job.id, node.name if node else None, last=_WHY_BIDS)
                bids = await self._read_bids(caller, latest)
                found = self._machine.explainer.explanation(job, node, bids.events)
                summary = (self._held_up(job) and self._reason(job)) or found.summary
                return replace(found, summary=for_reader(summary, job, client))
            case api.ReadBids():
                return await self._read_bids(caller, request)
            case api.GetCensus():
                return Census(VERSION, len(cluster.nodes), len(cluster.state.jobs), len(cluster.queue.jobs))
            case api.GetNode():
                return node_detail(cluster, cluster.nodes[lookup.node(request.node)])
            case api.GetClusterMap():
                return await self._shared.answer(request, lambda: cluster_map(cluster, time.time()))
            case api.GetTimeline():
                return await self._shared.answer(
                    request, lambda: timeline(cluster, request.span, time.time())
                )
            case api.FindJobs():
                return find_jobs(cluster.state, caller, request)
            case api.RankNodes():
                return rankings(cluster, caller.readable_job(cluster, request.job), request)
        raise AssertionError(request)

    async def _store_finding(self) -> Finding:
        if why := self._context.space.failure or await self._files.why_no_room(CHUNK_BYTES):
            return Finding("disks", "trouble", why, "`bidwire storage` shows what to `get` or `rm`")
        free = format_size(max(await self._files.retention.free_bytes(), 0))
        return Finding("disks", "ok", f"the store has {free} free for files")

    def _held_up(self, job: Job) -> str | None:
        """What the stores know, and the state machine does not."""
        if job.counts["running"] and (failure := self._context.space.failure):
            return f"its output waits on its node, since {failure}"
        return self._files.why_held(job.id)

    def _reason(self, job: Job) -> str | None:
        reason = self._machine.explainer.reason(job)
        if reason == "cancelled" and job.cancelled_by:
            reason = f"cancelled by {job.cancelled_by}"
        return "; ".join(filter(None, (self._held_up(job), reason))) or None

    async def _submit_with_outputs(self, call: Call, jobs: list[api.NewJob]) -> list[Receipt]:
        receipts = cast(list[Receipt], await self._run(call))
        warnings: dict[int, str | None] = {}
        for at, job in enumerate(jobs):
            if _stores_results(job.spec):
                # All that is known of a result before its run is the disk that the job asks for.
                size = job.spec.resources.disk_bytes
                if size not in warnings:
                    why = await self._files.why_no_room(size or CHUNK_BYTES)
                    which = f"a result of {format_size(size)}, its --disk," if size else "its results"
                    warnings[size] = why and f"{which} would have to wait on the node: {why}"
                receipts[at] = replace(receipts[at], no_room=warnings[size])
        return receipts

    async def _read_bids(self, caller: Caller, request: api.ReadBids) -> BidPage:
        cluster = self._machine.cluster
        if request.job is None:
            page = await self._bids.read(request)
        else:
            job = cluster.lookup.job(caller.client, request.job)
            page = await self._bids.read(replace(request, job=job.id), views.job_summary(job).submitted_at)

        def shown(event: BidEvent) -> BidEvent:
            """A node that declines may quote the job's image or paths."""
            if event.event != "declined" or caller.admin:
                return event
            job = cluster.state.jobs.get(event.job or "")
            return event if job and job.readable_by(*caller) else replace(event, reason=_NOT_SHARED)

        return replace(page, events=list(map(shown, page.events)))

    async def _wait(self, jobs: list[Job], request: api.Wait) -> list[JobSummary]:
        deadline = time.monotonic() + request.wait_s
        pending = list(jobs)
        while True:
            while pending and views.has_ended(self._machine.cluster, pending[-1], request.tasks):
                pending.pop()
            moved = request.seen is not None and sum(job.revision for job in jobs) != request.seen
            if not pending or moved or time.monotonic() >= deadline:
                return [
                    views.job_summary(j, None if request.tasks is None else chosen_tasks(j, request.tasks))
                    for j in jobs
                ]
            with self._watchers.watching(pending[-1:] if request.seen is None else jobs, deadline) as changed:
                await changed.wait()


def _stores_results(spec: JobSpec) -> bool:
    return bool(spec.outputs or spec.checkpoint) and spec.publish == "cluster"


def _needs_the_server(command: Command) -> bool:
    if isinstance(command, api.Submit):
        return any(_stores_results(job.spec) for job in command.jobs)
    return isinstance(command, api.Remove | api.MarkFetched | api.OpenStream)

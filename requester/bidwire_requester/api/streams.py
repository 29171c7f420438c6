"""Decides whether a client may open a stream, and to which attempt."""

import shlex
from typing import NamedTuple

from bidwire_requester.api.caller import Caller
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Attempt, Job
from bidwire_requester.state.lookup import chosen_tasks
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.job import ENDED_STATES
from bidwire_shared.model.job_check import MAX_ARGUMENT_BYTES
from bidwire_shared.model.units import format_size, plural
from bidwire_shared.protocol import api
from bidwire_shared.protocol.streams import (
    NOT_STARTED,
    TASK_ENDED,
    UNSUPPORTED,
    Command,
    Console,
    Copy,
    Port,
    Route,
    Target,
    Ticket,
)
from bidwire_shared.wire import clip, encode


class Admission(NamedTuple):
    route: Route
    ticket: Ticket


def open_stream(cluster: SchedulerState, caller: Caller, request: api.OpenStream) -> Admission:
    """`admit`, and audit it."""
    route = (admission := admit(cluster, caller, request)).route
    action, what = _described(request.target)
    where = f"task {route.task} on {route.node}"
    caller.audit(cluster, action, cluster.state.jobs[route.job], f"{where}: {what}" if what else where)
    return admission


def admit(cluster: SchedulerState, caller: Caller, request: api.OpenStream) -> Admission:
    job = cluster.lookup.job(caller.client, request.job)
    if job.owner != caller.client and not caller.admin:
        raise InputError(
            f"job {job.id} belongs to {job.owner}, and only its owner or an admin may reach into its tasks",
            "forbidden",
        )
    _check_target(job, request)
    index = _chosen_task(job, request.task)
    name = f"job {job.id}" if job.count == 1 else f"task {index} of job {job.id}"
    attempt = _attempt(job, index, request, name)
    node = cluster.nodes.get(attempt.node)
    if not node or attempt.state == "lost":
        raise ClusterError(f"{name} was lost with its node, {attempt.node}", "node_lost")
    if not node.info.streams:
        raise ClusterError(
            f"{name} runs on {node.name}, whose release of Bidwire has no streams: upgrade that node",
            UNSUPPORTED,
        )
    if request.attempt is None and not node.connected:
        raise ClusterError(f"{name} runs on {node.name}, which does not answer", "node_silent")
    ticket = Ticket(attempt.seq, clip(f"{name} on {node.name}"), request.target, job.owner == caller.client)
    return Admission(Route(job.id, index, attempt.number, node.name), ticket)


def _check_target(job: Job, request: api.OpenStream) -> None:
    spec, target = job.spec, request.target
    if request.rank >= spec.nodes:
        ranks = f"{plural(spec.nodes, 'node')}, with ranks from 0"
        raise InputError(f"job {job.id} runs on {ranks}, so it has no rank {request.rank}", "not_found")
    if isinstance(target, Console):
        if not spec.takes_input or request.rank:
            raise InputError(
                f"job {job.id} was not started with a terminal or an input: `bidwire logs {job.id} -f`"
                f" follows it, and `bidwire exec -it {job.id} -- sh` opens a shell in it",
                UNSUPPORTED,
            )
    elif spec.engine == "wasm":
        raise InputError(f"job {job.id} is a module, which has no commands and no ports", UNSUPPORTED)
    if len(encode(target)) > MAX_ARGUMENT_BYTES:
        limit = format_size(MAX_ARGUMENT_BYTES + 1)
        raise InputError(f"the command is above the limit of {limit}: pass the rest on its input")


def _chosen_task(job: Job, index: int | None) -> int:
    if index is not None:
        return chosen_tasks(job, ((index, index + 1),))[0][0]
    if job.counts["running"] > 1:
        raise InputError(
            f"job {job.id} has {job.counts['running']:,} running tasks: choose one with --task", "ambiguous"
        )
    if job.counts["running"]:
        return next(index for index, task in reversed(job.tasks.items()) if task.state == "running")
    if job.count != 1:
        code = TASK_ENDED if job.state in ENDED_STATES else NOT_STARTED
        raise ClusterError(f"no task of job {job.id} is running: see `bidwire status {job.id}`", code)
    return 0


def _attempt(job: Job, index: int, request: api.OpenStream, name: str) -> Attempt:
    """A stream that is open goes on after its attempt's end, while the node sends the last of it."""
    if request.attempt is not None:
        whole = job.attempt(index, request.attempt)
        if not (attempt := whole and whole.part(request.rank)):
            raise ClusterError(f"{name} no longer has its attempt {request.attempt}", TASK_ENDED)
        return attempt
    if (state := job.task_state(index)) in ENDED_STATES:
        ended = "was cancelled" if state == "cancelled" else f"has {state}"
        raise ClusterError(
            f"{name} {ended}, so nothing of it runs: see `bidwire status {job.id}`", TASK_ENDED
        )
    if state == "queued":
        raise ClusterError(f"{name} is still queued: see `bidwire why {job.id}`", NOT_STARTED)
    if not (attempt := next((a for a in job.tasks[index].running() if a.rank == request.rank), None)):
        raise ClusterError(f"rank {request.rank} of {name} has ended", TASK_ENDED)
    if attempt.started_at is None:
        raise ClusterError(f"{name} is still being prepared on {attempt.node}", NOT_STARTED)
    return attempt


def _described(target: Target) -> tuple[str, str]:
    """The command that opens such a stream, and what it was given."""
    match target:
        case Command():
            return "exec", shlex.join(target.argv)
        case Copy():
            return "cp", target.path
        case Port():
            return "forward", f"port {target.number}"
    return "attach", ""

"""The owners as clients see them: their shares, holdings, queues and hours."""

from collections import Counter, defaultdict
from datetime import UTC, datetime

from bidwire_requester.queue.shares import Use
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.durable import State
from bidwire_requester.state.owner_use import totals_by_owner
from bidwire_shared.errors import InputError
from bidwire_shared.protocol.api import GetOwnerUsage
from bidwire_shared.protocol.node_views import Amounts
from bidwire_shared.protocol.owner_views import OwnerUsage, UserView

MILLI_S_PER_HOUR = 3_600_000
# An owner whose recent use has faded below this part of the cluster is no longer listed.
_FADED = 1e-12


def user_views(cluster: SchedulerState, caller: str | None = None) -> list[UserView]:
    """Those with an unfinished job or recent use, those whom the configuration names, and the caller."""
    shares, counts = cluster.queue.shares, defaultdict[str, Counter[str]](Counter)
    for queued in cluster.queue.jobs.values():
        job = queued.job
        # A schedule never runs.
        counts[job.owner]["queued"] += 0 if job.spec.cron else job.counts["queued"]
        counts[job.owner]["running"] += job.counts["running"]
        counts[job.owner]["competing"] += bool(job.counts["running"] or queued.wanted or queued.active)
    _count_held(cluster.state, counts)

    def part(use: Use) -> float:
        return max(amount / total for amount, total in zip(use, shares.capacity, strict=True))

    recent = {name: part(shares.recent(owner)) for name, owner in shares.owners.items()}
    names = {*counts, *(cluster.config.users.keys() - {"default"}), *filter(None, [caller])}
    names.update(name for name, amount in recent.items() if amount > _FADED)
    weights = {name: cluster.config.user(name).weight for name in counts if counts[name]["competing"]}
    total, views = sum(weights.values()), []
    for name in sorted(names):
        user, its = cluster.config.user(name), counts[name]
        views.append(
            UserView(
                owner=name,
                weight=user.weight,
                gpu_limit_milli=user.gpu_milli,
                share=round(user.weight / (total if name in weights else total + user.weight), 6),
                held=Amounts(its["cpu"], its["memory"], its["disk"], its["gpu"]),
                preemptible_gpu_milli=its["preemptible"],
                recent_use=round(recent.get(name, 0.0), 6),
                running=its["running"],
                queued=its["queued"],
            )
        )
    return views


def _count_held(state: State, counts: defaultdict[str, Counter[str]]) -> None:
    attempts, gpu_milli = Counter[str](), Counter[str]()
    for attempt in (attempt for live in state.live.values() for attempt in live.values()):
        # One that was sent ahead holds nothing until it starts.
        if attempt.started_at is not None or not attempt.follow_on:
            attempts[attempt.job] += 1
            for _, milli in attempt.shares:
                gpu_milli[attempt.job] += milli
    for job_id, count in attempts.items():
        job = state.jobs[job_id]
        need, its = job.spec.resources, counts[job.owner]
        its["cpu"] += need.cpu_milli * count
        its["memory"] += need.memory_bytes * count
        its["disk"] += need.disk_bytes * count
        its["gpu"] += gpu_milli[job_id]
        its["preemptible"] += gpu_milli[job_id] if job.spec.is_preemptible else 0


def owner_usage(state: State, request: GetOwnerUsage, now: float) -> list[OwnerUsage]:
    if request.since is not None and request.until is not None and request.until < request.since:
        raise InputError("the period ends before it starts: swap --since and --until")
    until = now if request.until is None else min(request.until, now)
    return [
        OwnerUsage(
            owner,
            datetime.fromtimestamp(total.start if request.since is None else request.since, UTC),
            datetime.fromtimestamp(total.end if request.until is None else until, UTC),
            round(total.cpu_milli_s / MILLI_S_PER_HOUR, 6),
            round(total.gpu_milli_s / MILLI_S_PER_HOUR, 6),
        )
        for owner, total in sorted(
            totals_by_owner(state, request.since or 0, until, now, request.pool).items()
        )
    ]

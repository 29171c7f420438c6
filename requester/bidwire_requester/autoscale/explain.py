"""What `pools` and `why` say about autoscaling."""

from collections.abc import Iterable, Sequence

from bidwire_requester.autoscale.backoff import Backoff
from bidwire_requester.autoscale.demand import Supply
from bidwire_requester.autoscale.pool import Pool, Watch
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.queue.waiting import QueuedJob
from bidwire_requester.state.fleet import Instance
from bidwire_shared.model.units import format_duration, plural

_MAX_PARTS = 3
_SMALL_NUMBERS = dict(enumerate(("one", "two", "three", "four", "five", "six", "seven", "eight", "nine"), 1))


def joined(parts: Iterable[str]) -> str | None:
    listed = list(parts)
    return "; ".join(listed[:_MAX_PARTS]) + ("; and others" if len(listed) > _MAX_PARTS else "") or None


def _nodes(count: int) -> str:
    number, noun = plural(count, "node").split()
    return f"{_SMALL_NUMBERS.get(count, number)} {noun}"


def _retried(backoff: Backoff, now: float) -> str:
    wait = f" (next try in {format_duration(round(backoff.until - now) or 1)})" if now < backoff.until else ""
    return f"{backoff.problem}{wait}"


def launching(count: int, for_tasks: bool, settings: Autoscale) -> str:
    reason = "queued tasks need room" if for_tasks else f"the pool is below its minimum of {settings.min}"
    return f"launch {_nodes(count)}: {reason}"


def never_connected(watch: Watch, settings: Autoscale) -> str:
    if watch.stage == "stopped":
        cause = watch.detail or "no reason was given"
        return f"{watch.instance.node} stopped before its agent connected: {cause}"
    return (
        f"the agent of {watch.instance.node} did not connect within max_starting,"
        f" {format_duration(settings.max_starting_s)}: check that it starts and reaches the cluster"
    )


def orphaned(instances: Sequence[Instance]) -> str:
    names = joined(f"{each.node} ({each.provider} {', '.join(each.ids)})" for each in instances)
    return f"no autoscale table covers {names}: restore the table with max = 0, or terminate by hand"


def trouble(pool: Pool, now: float) -> str | None:
    """What keeps the pool from launching as it would."""
    backoffs = (pool.listing, pool.launching, pool.connecting)
    return joined(_retried(backoff, now) for backoff in backoffs if backoff.problem)


def problems(pool: Pool, now: float) -> list[str]:
    watches = [watch for watch in pool.watches.values() if not watch.gone]
    unlisted = (watch for watch in watches if watch.stage != "stopped" and pool.is_overdue(watch))
    lingering = (watch for watch in watches if watch.lingers)
    found = (
        trouble(pool, now),
        joined(_retried(watch.terminating, now) for watch in watches if watch.terminating.problem),
        joined(
            f"the provider does not list {watch.instance.node}, whose node is there" for watch in unlisted
        ),
        joined(
            f"the provider still lists {watch.instance.node}, which was terminated" for watch in lingering
        ),
        joined(f"{w.instance.node} was launched more than once" for w in watches if len(w.instance.ids) > 1),
    )
    return [problem for problem in found if problem]


def outlook(pool: Pool, supply: Supply, queued: QueuedJob, now: float) -> str:
    """What a task that the pool's nodes suit may expect of it."""
    maximum = f"at its maximum of {plural(pool.settings.max, 'node')}"
    if refusal := supply.future_node.refusal_of(queued):
        return f"pool {pool.name} launches no node for this job {refusal}"
    if problem := trouble(pool, now):
        return f"pool {pool.name} cannot launch nodes: {problem}"
    if supply.incoming:
        is_full = supply.incoming == supply.most
        where = f", and pool {pool.name} is {maximum}" if is_full else f" in pool {pool.name}"
        return f"waiting for {_nodes(supply.incoming)} being launched{where}"
    return f"pool {pool.name} may launch a node for it" if supply.most else f"pool {pool.name} is {maximum}"


def keeping_results(nodes: list[str]) -> str:
    return (
        f"not removing {', '.join(nodes[:5])}, which cannot yet publish a result: mend the cause that"
        " `bidwire status` gives for its job, or delete the job with `bidwire rm`"
    )

"""The Prometheus metrics that have an owner as their label."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from bidwire_requester.api.users import MILLI_S_PER_HOUR, user_views
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.hours import Account, Span
from bidwire_requester.state.owner_use import running_spans
from bidwire_shared.protocol.owner_views import UserView

_COUNTERS = {
    "cpu_hours": "CPU hours that an owner's attempts have held.",
    "gpu_hours": "GPU hours that an owner's attempts have held.",
    "preemptions": "An owner's attempts that were preempted or moved.",
}


class OwnerReading(NamedTuple):
    """`counts` are by counter and owner."""

    users: list[UserView]
    counts: dict[str, defaultdict[str, float]]


def read_owners(cluster: SchedulerState, now: float) -> OwnerReading:
    users = user_views(cluster)
    counts = {name: defaultdict(float, {user.owner: 0.0 for user in users}) for name in _COUNTERS}
    ended = [(owner, each) for owner, its in cluster.state.hours.accounts.items() for each in its.values()]
    used: Iterator[tuple[str, Account | Span]] = chain(ended, running_spans(cluster.state, now))
    for owner, its in used:
        counts["cpu_hours"][owner] += its.cpu_milli_s / MILLI_S_PER_HOUR
        counts["gpu_hours"][owner] += its.gpu_milli_s / MILLI_S_PER_HOUR
    for owner, account in ended:
        counts["preemptions"][owner] += account.preemptions
    return OwnerReading(users, counts)


class OwnerMetrics:
    def __init__(self) -> None:
        # An attempt may turn out to have ended before the last scrape, and a counter that falls has reset.
        self._highest: dict[str, dict[str, float]] = {name: {} for name in _COUNTERS}

    def families(self, reading: OwnerReading) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"bidwire_owner_{name}", meaning, labels=["owner", *labels])

        share = gauge("share", "The part of the cluster that is an owner's, among those with work.")
        cpus, gpus = gauge("cpus", "CPUs that an owner holds."), gauge("gpus", "GPUs that an owner holds.")
        memory = gauge("memory_bytes", "Memory that an owner holds.")
        tasks = gauge("tasks", "An owner's unfinished tasks.", "state")
        for user in reading.users:
            share.add_metric([user.owner], user.share)
            cpus.add_metric([user.owner], user.held.cpu_milli / 1000)
            gpus.add_metric([user.owner], user.held.gpu_milli / 1000)
            memory.add_metric([user.owner], user.held.memory_bytes)
            tasks.add_metric([user.owner, "running"], user.running)
            tasks.add_metric([user.owner, "queued"], user.queued)
        yield from (share, cpus, gpus, memory, tasks)
        for name, meaning in _COUNTERS.items():
            family = CounterMetricFamily(f"bidwire_owner_{name}", meaning, labels=["owner"])
            highest = self._highest[name]
            for owner, count in reading.counts[name].items():
                highest[owner] = max(count, highest.get(owner, 0.0))
                family.add_metric([owner], highest[owner])
            yield family

"""The requester's Prometheus metrics. The event loop counts and copies; a scrape's thread does the rest."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.output import Output
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.server.owner_metrics import OwnerMetrics, OwnerReading, read_owners
from bidwire_requester.server.use_metrics import UseReading, read_use, use_families
from bidwire_shared.errors import InputError
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.pricing.fragmentation import CLASSES, Classifier
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.quote import State

_READ_PATIENCE_S = 5.0
_WAIT_BUCKETS = (0.01, 0.1, 1, 10, 30, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400)
_AUCTION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_EVENTS = ("asked", "bid", "declined", "no_reply", "awarded")
_NODE_STATES = ("ready", "suspended", "draining", "disconnected", "lost")
# A node chooses its word, so one that is not listed here must not become a series.
_CAUSES = ("busy", "engine", "workdir", "disk", "input", "bid_hook", "other")


class _Reading(NamedTuple):
    """Numbers and frozen values only, so that another thread may look at it."""

    tasks: dict[str, int]
    queued_jobs: int
    nodes: dict[str, int]
    gpu_nodes: list[State]
    allocated_gpu_milli: int
    mix: Mix
    owners: OwnerReading
    use: UseReading


class Metrics(Collector):
    """Serves from the moment it is made, which must be on the event loop that steps the state machine."""

    def __init__(self, host: str, port: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._cluster: SchedulerState | None = None
        self._scraping = threading.Lock()
        self._idle, self._owners = _IdleGpus(), OwnerMetrics()
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        counter = partial(prometheus.Counter, registry=registry)
        events = counter("bidwire_bid_events", "Events of the bid stream.", ["event"])
        declines = counter("bidwire_declines", "Asks that a node declined.", ["reason"])
        self._events = {event: events.labels(event) for event in _EVENTS}
        self._declines = {cause: declines.labels(cause) for cause in _CAUSES}
        histogram = partial(prometheus.Histogram, registry=registry)
        self._waits = histogram(
            "bidwire_queue_wait_seconds", "Time in the queue before a first award.", buckets=_WAIT_BUCKETS
        )
        self._auctions = histogram(
            "bidwire_auction_seconds", "Time from an auction's asks to its close.", buckets=_AUCTION_BUCKETS
        )
        try:
            self._server, _ = prometheus.start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "that is not a host name"
            raise InputError(
                f"cannot serve metrics on {host}, port {port}: {cause}."
                " Give --metrics-port a free port, on an address of this machine"
            ) from None
        self.port = self._server.server_port

    def watch(self, cluster: SchedulerState | None) -> None:
        """Call with the state when this requester takes the lead, and with None when it loses it."""
        self._cluster = cluster

    def observe(self, output: Output) -> None:
        for bid in output.bids:
            self._events[bid.event].inc()
        for cause in output.declines:
            self._declines.get(cause, self._declines["other"]).inc()
        for seconds in output.waits:
            self._waits.observe(seconds)
        for seconds in output.auction_times:
            self._auctions.observe(seconds)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> list[Metric]:
        """Runs on a scrape's thread. Scrapes take turns, so that many at once cannot crowd the loop."""
        with self._scraping:
            asked: Future[_Reading | None] = Future()
            self._loop.call_soon_threadsafe(self._answer, asked)
            try:
                reading = asked.result(_READ_PATIENCE_S)
            except TimeoutError:
                return [_responsive(False)]
            leads = GaugeMetricFamily("bidwire_leader", "1 if this requester leads.", reading is not None)
            return [_responsive(True), leads, *(self._gauges(reading) if reading else ())]

    def _answer(self, asked: "Future[_Reading | None]") -> None:
        asked.set_result(_read(self._cluster) if self._cluster else None)

    def _gauges(self, reading: _Reading) -> Iterator[Metric]:
        yield _labelled("bidwire_tasks", "Unfinished tasks.", "state", reading.tasks)
        yield GaugeMetricFamily("bidwire_queued_jobs", "Jobs with a task that waits.", reading.queued_jobs)
        yield _labelled("bidwire_nodes", "Known nodes.", "state", reading.nodes)
        gpus = sum(len(hardware.gpus) for hardware, _ in reading.gpu_nodes)
        yield GaugeMetricFamily("bidwire_gpus", "GPUs of the nodes that are not lost.", gpus)
        allocated = reading.allocated_gpu_milli / WHOLE_GPU
        yield GaugeMetricFamily("bidwire_gpus_allocated", "GPUs that tasks hold.", allocated)
        idle = self._idle.by_class(reading.mix, reading.gpu_nodes)
        yield _labelled(
            "bidwire_gpus_idle", "Free GPUs, by what the recent mix could do there.", "class", idle
        )
        fragmented = sum(amount for name, amount in idle.items() if name != "q3_satisfied")
        yield GaugeMetricFamily(
            "bidwire_gpus_fragmented", "Free GPUs of no use to a task drawn from the recent mix.", fragmented
        )
        yield from self._owners.families(reading.owners)
        yield from use_families(reading.use)


def _read(cluster: SchedulerState) -> _Reading:
    queued = [each.job.counts["queued"] for each in cluster.queue.jobs.values()]
    tasks = {"queued": sum(queued), "running": sum(map(len, cluster.state.live.values()))}
    nodes = dict.fromkeys(_NODE_STATES, 0)
    gpu_nodes = []
    allocated = 0
    for node in cluster.nodes.values():
        state = _node_state(cluster, node)
        nodes[state] += 1
        if state != "lost" and node.info.hardware.gpus:
            gpu_nodes.append((node.info.hardware, node.unused_room()))
            in_use = (shares for key, (_, shares, _) in node.claims.items() if key >= 0)
            allocated += sum(milli for shares in in_use for _, milli in shares)
    mix, owners = cluster.node_index.pricer.mix, read_owners(cluster, time.time())
    return _Reading(
        tasks, len(queued) - queued.count(0), nodes, gpu_nodes, allocated, mix, owners, read_use(cluster)
    )


def _node_state(cluster: SchedulerState, node: NodeState) -> str:
    stored = cluster.stored(node)
    if stored.lost_at is not None:
        return "lost"
    if not node.connected:
        return "disconnected"
    return "draining" if stored.draining else "suspended" if cluster.suspensions.describe(node) else "ready"


class _IdleGpus:
    """Keeps the last scrape's classes, since most nodes are as they were."""

    def __init__(self) -> None:
        self._mix = Mix()
        self._known: dict[State, dict[str, float]] = {}

    def by_class(self, mix: Mix, nodes: list[State]) -> dict[str, float]:
        known = self._known if mix is self._mix else {}
        counts, classifier = Counter(nodes), Classifier(mix.shapes)
        self._mix, self._known = mix, {}
        for state in counts:
            self._known[state] = known.get(state) or classifier.classes(*state)
            # Hands the interpreter to the event loop, which would else wait 5 ms for each turn.
            time.sleep(0)
        found = list(zip(counts.values(), self._known.values(), strict=True))
        return {name: round(sum(n * its[name] for n, its in found) / WHOLE_GPU, 6) for name in CLASSES}


def _responsive(answered: bool) -> Metric:
    return GaugeMetricFamily("bidwire_responsive", "0 if the requester was too busy to be read.", answered)


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for value, amount in values.items():
        family.add_metric([value], amount)
    return family

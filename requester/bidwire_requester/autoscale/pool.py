"""One pool's dealings with its provider: what it has said of each instance, and which calls are due.

Times are on the registry's clock, which stands still while the requester cannot hear its nodes.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from bidwire_requester.autoscale.backoff import Backoff
from bidwire_requester.autoscale.decider import Stage
from bidwire_requester.autoscale.future_node import FutureNode
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.provider_calls import Launch, ListInstances, ProviderEvent, Sighting, Terminate
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import fleet_records
from bidwire_requester.state.fleet import Instance
from bidwire_shared.protocol.subjects import subject_id

MAX_CALLS = 8
_MAX_IDS = 16
# A terminated instance's name stays barred at least this long, since its agent may take a moment to die.
_REMEMBER_S = 60.0
_TERMINATE_AGAIN_S = 30.0
_DAY_S = 86400.0


@dataclass(slots=True)
class Watch:
    """What this leader knows of an instance beyond the journal.

    Listings up to number `after` began before the last answer about it, and so prove nothing.
    """

    instance: Instance
    stage: Stage
    since: float
    alive_wall: float
    after: int
    calling: bool = False
    missing_since: float | None = None
    lingers: bool = False
    detail: str = ""
    terminating: Backoff = field(default_factory=Backoff)
    # The scaler's, about its node.
    heard_at: float | None = None
    awards: int = 0
    worked_at: float = 0.0

    @property
    def joined(self) -> bool:
        return self.heard_at is not None

    @property
    def gone(self) -> bool:
        return self.instance.terminated and not self.lingers


class Pool:
    def __init__(self, cluster: SchedulerState, name: str, settings: Autoscale, now: float) -> None:
        self._cluster, self.name, self.settings = cluster, name, settings
        self._cluster_id = cluster.leader.cluster
        self._prefix = f"{subject_id(name)[:32]}-{self._cluster_id[:6]}-"
        self.future_node = FutureNode(cluster, settings.node)
        self.listing = Backoff(most_s=60.0)
        self.launching = Backoff()
        # Instances that never connect. The waits grow fast, since each try is paid for.
        self.connecting = Backoff(5.0, _DAY_S, 4.0)
        self._last_dud = 0
        self._listings = self._listings_answered = 0
        self._listed_at = -math.inf
        self.watches: dict[str, Watch] = {}
        for instance in cluster.state.fleet.instances.values():
            if (instance.pool, instance.provider) == (name, settings.provider):
                self._watch(instance, now)

    def _watch(self, instance: Instance, now: float) -> Watch:
        stage: Stage = "pending" if instance.ids else "asked"
        if instance.stopped_at is not None:
            stage = "stopped"
        elif instance.started_at is not None:
            stage = "running"
        alive_wall = instance.doomed_at or self._cluster.clock.wall
        watch = self.watches[instance.node] = Watch(instance, stage, now, alive_wall, self._listings)
        return watch

    @property
    def has_listed(self) -> bool:
        return self._listings_answered > 0

    def launch(self, count: int, now: float) -> int:
        """Repeat the launches in doubt, then begin up to `count` new ones, and say how many those were."""
        is_backing_off = now < max(self.launching.until, self.connecting.until)
        if not self.has_listed or self.listing.problem or is_backing_off:
            return 0
        live = [watch for watch in self.watches.values() if not watch.instance.doom]
        asked = [watch for watch in live if watch.stage == "asked" and not watch.joined]
        # While launches fail, one at a time finds out when that is over.
        room = 1 - len(asked) if self.launching.problem else MAX_CALLS - sum(watch.calling for watch in live)
        absent = [watch for watch in live if watch.stage == "absent" and not watch.joined]
        for watch in absent[: max(room, 0)]:
            self._ask_for(self._plan(watch.instance.serial, now))
            room -= 1
        if self.connecting.problem:
            room = min(room, 1 - sum(not w.joined and w.instance.serial > self._last_dud for w in live))
        count = max(min(count, room), 0)
        for _ in range(count):
            self._ask_for(self._plan(self._cluster.state.fleet.last_serial + 1, now))
        return count

    def _plan(self, serial: int, now: float) -> Watch:
        cluster, node, hardware = self._cluster, f"{self._prefix}{serial}", self.settings.node.hardware
        size = (hardware.cpu_milli, len(hardware.gpus))
        cluster.record(
            fleet_records.LaunchPlanned(
                node, self.name, self.settings.provider, serial, *size, cluster.clock.wall
            )
        )
        return self._watch(cluster.state.fleet.instances[node], now)

    def _ask_for(self, watch: Watch) -> None:
        watch.calling = True
        self._cluster.output.provider_calls.append(Launch(self._cluster_id, self.name, watch.instance.node))

    def never_connected(self, watch: Watch, problem: str, now: float) -> None:
        """Instances that were launched together count as one failure."""
        if watch.instance.serial > self._last_dud:
            self._last_dud = self._cluster.state.fleet.last_serial
            self._fail(self.connecting, problem, now)

    def make_calls(self, now: float) -> None:
        calls = self._cluster.output.provider_calls
        due_at = self.listing.until if self.listing.problem else self._listed_at + self.settings.list_every_s
        if self._listings == self._listings_answered and now >= due_at:
            self._listings, self._listed_at = self._listings + 1, now
            calls.append(ListInstances(self._cluster_id, self.name))
        doomed = [watch for watch in self.watches.values() if watch.instance.doom and not watch.gone]
        due = [watch for watch in doomed if not watch.calling and now >= watch.terminating.until]
        # The first listing may tell when an instance stopped, which terminating it would erase.
        room = MAX_CALLS - sum(watch.calling for watch in doomed) if self.has_listed else 0
        for watch in due[: max(room, 0)]:
            watch.calling = True
            calls.append(Terminate(self._cluster_id, self.name, watch.instance.node, watch.instance.ids))

    def receive(self, event: ProviderEvent, now: float) -> None:
        if isinstance(event.call, ListInstances):
            self._listings_answered += 1
            if event.error is None:
                self.listing.clear()
                self._listed(event.sightings, now)
            else:
                self._fail(self.listing, f"listing failed: {event.error}", now)
            return
        watch = self.watches[event.call.node]
        watch.calling, watch.after = False, self._listings
        if isinstance(event.call, Terminate):
            self._terminated(watch, event.call, event.error, now)
        elif event.error is None:
            self.launching.clear()
            self._sighted(watch, event.sightings, now)
        else:
            self._fail(self.launching, f"the last launch failed: {event.error}", now)
            self._listed_at = -math.inf

    def _fail(self, backoff: Backoff, problem: str, now: float) -> None:
        if problem != backoff.problem:
            self._cluster.note("warning", "autoscaling is held up", pool=self.name, error=problem)
        backoff.fail(problem, now)

    def _terminated(self, watch: Watch, call: Terminate, error: str | None, now: float) -> None:
        cluster, instance = self._cluster, watch.instance
        if error is not None:
            self._fail(watch.terminating, f"terminating {instance.node} failed: {error}", now)
        elif call.ids == instance.ids:
            watch.terminating.clear()
            self._stop(watch, cluster.clock.wall if watch.missing_since is None else watch.alive_wall, now)
            watch.since, watch.lingers = now, False
            if call.ids:
                watch.terminating.until = now + min(self.settings.listing_lag_s, _TERMINATE_AGAIN_S)
            if not instance.terminated:
                cluster.record(fleet_records.InstanceTerminated(instance.node))

    def _stop(self, watch: Watch, wall: float, now: float) -> None:
        instance = watch.instance
        if watch.stage != "stopped":
            watch.stage, watch.since = "stopped", now
        if instance.started_at is not None and instance.stopped_at is None:
            at = max(min(wall, self._cluster.clock.wall), instance.started_at)
            self._cluster.record(fleet_records.InstanceStopped(instance.node, at))

    def _listed(self, sightings: Sequence[Sighting], now: float) -> None:
        by_node: dict[str, list[Sighting]] = {}
        for sighting in sightings:
            by_node.setdefault(sighting.node, []).append(sighting)
            if sighting.node not in self._cluster.state.fleet.instances and sighting.phase != "terminated":
                self._adopt(sighting.node, now)
        for node, watch in list(self.watches.items()):
            its = by_node.get(node, [])
            if watch.after >= self._listings or (watch.calling and watch.instance.doom):
                continue
            if watch.instance.terminated:
                self._check_gone(watch, its, now)
            elif not (its and self._sighted(watch, its, now)) and not watch.calling:
                self._missed(watch, now)

    def _adopt(self, node: str, now: float) -> None:
        """Take back one that was given up for gone. What this cluster never named is never touched."""
        own = re.fullmatch(f"{re.escape(self._prefix)}([1-9][0-9]{{0,15}})", node)
        if own and int(own[1]) <= self._cluster.state.fleet.last_serial:
            self._plan(int(own[1]), now).after = 0

    def _sighted(self, watch: Watch, sightings: Sequence[Sighting], now: float) -> bool:
        """Whether these say how the instance is. If it was launched twice, they may tell of only one."""
        cluster, instance = self._cluster, watch.instance
        if not instance.ids:
            self.launching.clear()
        for each in sightings:
            started = each.phase == "running" or (each.phase != "pending" and each.started_at is not None)
            is_new = each.id not in instance.ids and len(instance.ids) < _MAX_IDS
            if is_new or (started and instance.started_at is None):
                at = min(max(each.started_at or cluster.clock.wall, instance.planned_at), cluster.clock.wall)
                cluster.record(fleet_records.InstanceSeen(instance.node, each.id, at if started else None))
        if any(each.phase in ("pending", "running") for each in sightings):
            stage: Stage = "pending" if instance.started_at is None else "running"
            if watch.stage not in (stage, "stopped"):
                watch.stage, watch.since = stage, now
            watch.alive_wall, watch.missing_since = cluster.clock.wall, None
        elif {each.id for each in sightings} >= set(instance.ids):
            watch.detail = sightings[-1].detail
            self._stop(watch, max(each.stopped_at or watch.alive_wall for each in sightings), now)
        else:
            return False
        return True

    def _missed(self, watch: Watch, now: float) -> None:
        """Listings lag and may be wrong, so they never end a node that answers or has tasks."""
        cluster, node = self._cluster, watch.instance.node
        if not watch.instance.ids:
            watch.stage = "absent"
            return
        if watch.missing_since is None:
            watch.missing_since = self._listed_at
        if node in cluster.nodes and cluster.nodes[node].connected:
            watch.alive_wall = cluster.clock.wall
        elif self.is_overdue(watch) and not cluster.state.live.get(node) and watch.stage != "stopped":
            watch.detail = "its provider no longer lists it"
            self._stop(watch, watch.alive_wall, now)

    def is_overdue(self, watch: Watch) -> bool:
        """Whether listings have lacked it for longer than they may lag."""
        missing_since = watch.missing_since
        return missing_since is not None and self._listed_at - missing_since >= self.settings.listing_lag_s

    def _check_gone(self, watch: Watch, sightings: list[Sighting], now: float) -> None:
        known = watch.instance.ids
        if sightings:
            self._sighted(watch, sightings, now)
        alive = any(each.phase in ("pending", "running") for each in sightings)
        watch.lingers = alive or watch.instance.ids != known
        waited = self._listed_at - watch.since >= max(self.settings.listing_lag_s, _REMEMBER_S)
        if waited and not watch.lingers and all(each.phase == "terminated" for each in sightings):
            self._stop(watch, watch.alive_wall, now)
            self._cluster.record(fleet_records.InstanceForgotten(watch.instance.node))
            del self.watches[watch.instance.node]

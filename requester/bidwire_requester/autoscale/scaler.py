"""Runs the decider for each pool with an `autoscale` table, and turns decisions into records and calls."""

import math
from collections import Counter
from datetime import UTC, datetime

from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.autoscale import explain
from bidwire_requester.autoscale.decider import INCOMING, Facts, decide, state_of
from bidwire_requester.autoscale.demand import Supply, nodes_in, wanted_nodes
from bidwire_requester.autoscale.pool import Pool, Watch
from bidwire_requester.nodes.node_index import PlacementRequest
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.pools import full_pools
from bidwire_requester.provider_calls import ProviderEvent
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.registry import Registry
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import fleet_records
from bidwire_requester.state import records as node_records
from bidwire_requester.state.fleet import Instance
from bidwire_shared.protocol.messages import Introduce
from bidwire_shared.protocol.node_views import AutoscaleView, InstanceView
from bidwire_shared.wire import clip

# A tick looks at every instance, so in a large fleet a burst of answers is decided on together.
_GAP_PER_INSTANCE_S = 0.0002
_MOST_GAP_S = 0.1
# After the lead changes hands, the nodes that were there have this long to speak before others replace them.
_ROLL_CALL_S = 5.0


class Autoscaler:
    def __init__(self, cluster: SchedulerState, delivery: Delivery, registry: Registry) -> None:
        self._cluster, self._delivery, self._registry = cluster, delivery, registry
        self._pools = {
            name: Pool(cluster, name, each, self._now) for name, each in cluster.config.pools.items()
        }
        self._supplies: dict[str, Supply] = {}
        self._decisions: dict[str, tuple[str, datetime]] = {}
        self._ticked_at = -math.inf
        # Launched under a table that has since been removed, or given another provider.
        watched = {node for pool in self._pools.values() for node in pool.watches}
        self._orphans = [each for each in cluster.state.fleet.instances.values() if each.node not in watched]
        for instance in self._orphans:
            if not instance.terminated:
                cluster.note(
                    "warning", "an instance is no longer managed", error=explain.orphaned([instance])
                )

    @property
    def _now(self) -> float:
        return self._registry.listened_s

    def receive(self, event: ProviderEvent) -> None:
        self._pools[event.call.pool].receive(event, self._now)

    def tick(self) -> None:
        cluster = self._cluster
        self._orphans = [instance for instance in self._orphans if not self._write_off(instance)]
        gap_s = min(len(cluster.state.fleet.instances) * _GAP_PER_INSTANCE_S, _MOST_GAP_S)
        if not self._pools or cluster.clock.mono - self._ticked_at < gap_s:
            return
        self._ticked_at = cluster.clock.mono
        facts = {name: self._observe(pool) for name, pool in self._pools.items()}
        self._supplies = {name: self._supply(pool, facts[name]) for name, pool in self._pools.items()}
        wanted = wanted_nodes(cluster, list(self._supplies.values()))
        kept = {node.name for node in wanted.kept}
        for name, pool in self._pools.items():
            for node in kept & pool.watches.keys():
                pool.watches[node].worked_at = self._now
            its = [each._replace(working=True) if each.node in kept else each for each in facts[name]]
            self._act(pool, its, wanted.new[name])
            pool.make_calls(self._now)

    def _observe(self, pool: Pool) -> list[Facts]:
        """The instances that are not yet doomed."""
        found = []
        for name, watch in pool.watches.items():
            if watch.instance.doom:
                continue
            if node := self._cluster.nodes.get(name):
                if not watch.joined:
                    pool.connecting.clear()
                if not watch.joined or node.awards != watch.awards or self._is_working(name):
                    watch.awards, watch.worked_at = node.awards, self._now
                watch.heard_at = node.heard
            found.append(facts := self._facts(watch))
            state, _ = state_of(facts, pool.settings, self._now)
            if not watch.joined and state in ("disconnected", "stopped"):
                pool.never_connected(watch, explain.never_connected(watch, pool.settings), self._now)
        return found

    def _facts(self, watch: Watch) -> Facts:
        name = watch.instance.node
        node = self._cluster.nodes.get(name)
        connected, working = (node.connected, self._is_working(name)) if node else (False, False)
        serial, heard_at = watch.instance.serial, node.heard if node else watch.heard_at
        return Facts(name, serial, watch.stage, watch.since, heard_at, connected, working, watch.worked_at)

    def _is_working(self, node: str) -> bool:
        """A result that it has yet to publish counts as work, since it would go with the machine."""
        state = self._cluster.state
        return self._keeps_results(node) or any(
            self._cluster.queue.jobs[each.job].kind.keeps_node_busy for each in state.live[node].values()
        )

    def _keeps_results(self, name: str) -> bool:
        node = self._cluster.nodes.get(name)
        return bool(node and node.info.keeps_results)

    def _supply(self, pool: Pool, facts: list[Facts]) -> Supply:
        incoming = sum(state_of(each, pool.settings, self._now)[0] in INCOMING for each in facts)
        present = sum(not watch.gone for watch in pool.watches.values())
        nodes = dict.fromkeys(self._cluster.nodes[each.node] for each in facts if each.connected)
        pool.future_node.refresh(nodes, self._now)
        most = incoming + max(pool.settings.max - present, 0)
        troubled = explain.trouble(pool, self._now) is not None
        return Supply(pool.name, pool.future_node, incoming, most, troubled)

    def _act(self, pool: Pool, facts: list[Facts], wanted: int) -> None:
        going = sum(not watch.gone for watch in pool.watches.values()) - len(facts)
        decision = decide(pool.settings, facts, wanted, self._now, going)
        for each in facts:
            watch = pool.watches[each.node]
            if reason := decision.terminate.get(each.node):
                self._let_go(watch, each, f"{reason}: {watch.detail}" if watch.detail else reason)
            elif watch.instance.drained and each.node in self._cluster.nodes:
                self._drain(watch, False)
        if not self._awaits_roll_call() and (launched := pool.launch(decision.launch, self._now)):
            supply = self._supplies[pool.name]
            self._decided(pool.name, explain.launching(launched, wanted > supply.incoming, pool.settings))
            supply.incoming += launched

    def _awaits_roll_call(self) -> bool:
        cluster = self._cluster
        return self._now < _ROLL_CALL_S and any(
            not (cluster.nodes[name].connected or node.stopped or node.lost_at is not None)
            for name, node in cluster.state.nodes.items()
        )

    def _let_go(self, watch: Watch, facts: Facts, reason: str) -> None:
        cluster, instance = self._cluster, watch.instance
        node = cluster.nodes.get(instance.node)
        if node and facts.stage != "stopped" and (facts.connected or facts.working):
            if not cluster.stored(node).draining:
                if not facts.working and node.room != node.unused_room():
                    return  # It is bidding for the work that it may have been launched for.
                self._drain(watch, True)
                self._decided(instance.pool, f"drain {instance.node}: {reason}")
            if facts.working or not self._is_confirmed_empty(node):
                return
        cluster.record(fleet_records.InstanceDoomed(instance.node, reason, cluster.clock.wall))
        self._registry.retire(instance.node, clip(f"its instance went: {reason}"))
        self._decided(instance.pool, f"terminate {instance.node}: {reason}")

    def _drain(self, watch: Watch, draining: bool) -> None:
        cluster, node = self._cluster, watch.instance.node
        cluster.record(fleet_records.InstanceDrained(node, draining))
        cluster.record(node_records.NodeDrained(node, draining, False))

    def _is_confirmed_empty(self, node: NodeState) -> bool:
        """For a drained node with nothing but daemons. If not, it is asked to stop those and to report."""
        cluster = self._cluster
        if live := cluster.state.live[node.name]:
            if not all(attempt.stop for attempt in live.values()):
                cluster.record(node_records.NodeDrained(node.name, True, True))
                self._delivery.send_pending(node)
            return False
        # The state may lack what a node still runs or uploads after it was counted lost, so it has to say.
        if node.empty_through < cluster.stored(node).last_seq:
            cluster.send(node, Introduce())
            return False
        return True

    def _write_off(self, orphan: Instance) -> bool:
        """Once its node is lost, nothing more can be known of it."""
        cluster = self._cluster
        node = cluster.state.nodes.get(orphan.node)
        if node and node.lost_at is None:
            return False
        if orphan.stopped_at is None:
            cluster.record(fleet_records.InstanceStopped(orphan.node, orphan.doomed_at or cluster.clock.wall))
        cluster.record(fleet_records.InstanceForgotten(orphan.node))
        return True

    def _decided(self, pool: str, decision: str) -> None:
        self._decisions[pool] = (decision, self._cluster.clock.date)
        self._cluster.note("info", "autoscaling", pool=pool, decision=decision)

    def view(self, pool: str) -> AutoscaleView | None:
        orphans = [each for each in self._orphans if each.pool == pool]
        instances = [_instance_view(each, "unmanaged") for each in orphans]
        problems = [explain.orphaned(orphans)] if orphans else []
        if not (its := self._pools.get(pool)):
            if not orphans:
                return None
            return AutoscaleView(orphans[0].provider, 0, 0, instances, None, None, *problems)
        instances += [
            _instance_view(w.instance, self._shown(its, w)) for w in its.watches.values() if not w.gone
        ]
        problems += explain.problems(its, self._now)
        if keeping := [node for node in its.watches if self._keeps_results(node)]:
            problems.append(explain.keeping_results(keeping))
        decision, decided_at = self._decisions.get(pool, (None, None))
        settings, error = its.settings, "; ".join(problems) or None
        return AutoscaleView(
            settings.provider, settings.min, settings.max, instances, decision, decided_at, error
        )

    def _shown(self, pool: Pool, watch: Watch) -> str:
        if watch.instance.doom:
            return "terminating"
        state, _ = state_of(self._facts(watch), pool.settings, self._now)
        return "draining" if watch.instance.drained and state in ("busy", "idle") else state

    def may_grow_for(self, shape: Shape) -> bool:
        """Whether a pool that would take its tasks has a node on its way, or could launch one now."""
        count = shape.key.nodes
        return any(
            each.most and not each.troubled and each.future_node.takes_shape(shape.request)
            for each in self._supplies.values()
            if count == 1 or each.most + len(nodes_in(self._cluster, shape, each.name)[1]) >= count
        )

    def could_launch(self, request: PlacementRequest) -> bool:
        return any(pool.settings.max and pool.future_node.holds(request) for pool in self._pools.values())

    def most_nodes(self, request: PlacementRequest) -> dict[str, int]:
        """How many nodes for such a task each pool has, or would have at its maximum."""
        growing = {name: pool for name, pool in self._pools.items() if pool.future_node.holds(request)}
        counts = Counter({name: pool.settings.max for name, pool in growing.items()})
        for node in self._cluster.node_index.suitable(request):
            pool = growing.get(node.info.pool)
            counts[node.info.pool] += not (pool and node.name in pool.watches)
        return +counts

    def why_not(self, request: PlacementRequest) -> str | None:
        """Why no pool would launch a node for such a task. None if one would, or if no pool scales."""
        if self.could_launch(request):
            return None
        return explain.joined(
            f"pool {name} launches no node for it: "
            + (pool.future_node.why_not(request) if pool.settings.max else "its max is 0")
            for name, pool in self._pools.items()
        )

    def waiting_reason(self, queued: QueuedJob) -> str | None:
        if not self._pools or not queued.wanted or queued.kind.is_bound:
            return None
        full = full_pools(queued)
        suited = [
            s for s in self._supplies.values() if s.future_node.holds(queued.request) and s.name not in full
        ]
        if (count := queued.job.spec.nodes) > 1:
            most = self.most_nodes(queued.request)
            suited = [supply for supply in suited if most.get(supply.name, 0) >= count]
        suited.sort(key=lambda supply: not supply.incoming)
        return explain.joined(explain.outlook(self._pools[s.name], s, queued, self._now) for s in suited)


def _instance_view(instance: Instance, state: str) -> InstanceView:
    launched_at = datetime.fromtimestamp(instance.started_at or instance.planned_at, UTC)
    return InstanceView(", ".join(instance.ids), instance.node, state, launched_at)

"""The nodes: who is there under which name, what each reports, and when one counts as lost."""

import shlex

from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.attempts.failures import Failures
from bidwire_requester.attempts.rendezvous import Rendezvous
from bidwire_requester.attempts.reports import Reports
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler import Scheduler
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_requester.state.entities import Node
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.units import format_duration
from bidwire_shared.protocol.messages import (
    Ack,
    Bid,
    Decline,
    Down,
    DownItem,
    Ended,
    Goodbye,
    Heartbeat,
    Introduce,
    Present,
    Refusal,
    Returned,
    Started,
    Stop,
    Up,
    Welcome,
)
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.wire import clip

_MAX_RIVALS = 16
_RIVAL_WAIT_S = 10.0
_MANY_SILENT = 3
# A lost node holds nothing of anyone's, so this much goes for age even by default.
_LOST_NODES_KEPT_S = 30 * 86400.0


class Registry:
    """Silence is measured on `listened_s`, a clock that runs only while the requester can hear itself.

    The name of each of `token_nodes` stays with the first agent that had it. `own_node` is the one that
    `up` runs, which must start wherever the cluster is restored.
    """

    def __init__(
        self, cluster: SchedulerState, scheduler: Scheduler, delivery: Delivery, failures: Failures
    ) -> None:
        self._cluster, self._scheduler = cluster, scheduler
        self._delivery, self._failures = delivery, failures
        self._reports, self._rendezvous = Reports(cluster, failures), Rendezvous(cluster)
        self.heartbeat_s = min(cluster.config.lost_after_s / 6, 10.0)
        self.echo_s = min(self.heartbeat_s, 1.0)
        self.listened_s = 0.0
        self.token_nodes: frozenset[str] = frozenset()
        self.own_node: str | None = None
        self._echoed_at = cluster.clock.mono
        self._paused = False

    def receive(self, sender: str, up: Up) -> None:
        cluster = self._cluster
        node = cluster.nodes_by_subject.get(sender)
        stored = cluster.stored(node) if node else None
        beat = next((item for item in up.items if isinstance(item, Heartbeat)), None)
        info = beat.info if beat else None
        if info and (subject_id(info.name) != sender or (node and node.name != info.name)):
            cluster.note("warning", "dropped a node's info under another name", sender=sender, name=info.name)
            return
        if cluster.state.fleet.bars(info.name if info else node.name if node else ""):
            return
        known = stored and stored.id == up.node_id and stored.lost_at is None
        if stored and known and up.incarnation < stored.incarnation:
            return
        # A node that is past the last award joins anew, or it would pass over every award until there.
        current = stored and known and up.incarnation == stored.incarnation and up.applied <= stored.last_seq
        if beat and info and not (stored and current and beat.revision <= stored.revision):
            if node and stored and stored.id != up.node_id and not self._may_replace(node, up):
                return
            node = self._join(up, beat, info)
        elif not (node and current):
            self._tell(sender, up.node_id, up.incarnation, Introduce())
            return
        self._hear(node, up)

    def _tell(self, subject: str, node_id: str, incarnation: int, item: DownItem) -> None:
        """Send to an agent that is not, or not yet, the one known under its name."""
        self._cluster.output.downs.append(
            (subject, Down(self._cluster.leader, node_id, incarnation, 0, [item]))
        )

    def _may_replace(self, node: NodeState, up: Up) -> bool:
        """A new agent takes a name over only when the old one has left, or does not answer a call."""
        cluster = self._cluster
        stored = cluster.stored(node)
        if reason := self._why_taken(node):
            self._tell(node.subject, up.node_id, up.incarnation, Refusal(clip(reason)))
            return False
        if stored.stopped or stored.lost_at is not None:
            return True
        if up.node_id not in node.rivals and len(node.rivals) >= _MAX_RIVALS:
            del node.rivals[next(iter(node.rivals))]
        _, since = node.rivals.setdefault(up.node_id, (up.incarnation, self.listened_s))
        node.rivals[up.node_id] = (up.incarnation, since)
        cluster.send(node, Introduce())
        return self.listened_s - since >= min(_RIVAL_WAIT_S, cluster.config.lost_after_s)

    def _why_taken(self, node: NodeState) -> str | None:
        """Why no other agent may have this name, whether or not the node answers."""
        stored, name = self._cluster.stored(node), node.name
        if stored.released:
            return None
        mend = f"If that one is gone for good, free the name with `bidwire forget {shlex.quote(name)}`"
        if name in self.token_nodes:
            return (
                f"another machine, or another state folder, already has the name {name!r}, and its token is"
                f" bound to that one: each node needs its own `bidwire invite node NAME`. {mend}"
            )
        if name != self.own_node and self._cluster.state.live[name]:
            return (
                f"an agent with another state folder already has the name {name!r}, and may be running"
                f" tasks: choose another with --name. {mend}"
            )
        return None

    def _join(self, up: Up, beat: Heartbeat, info: NodeInfo) -> NodeState:
        cluster, name = self._cluster, info.name
        old = cluster.state.nodes.get(name)
        if old:
            self._settle_attempts(old, up, beat)
        # It may be a forgotten node, to which an award from before is still on its way.
        last_seq = max(old.last_seq if old else cluster.state.forgotten_seq, up.applied)
        cluster.record(
            records.NodeJoined(up.node_id, up.incarnation, beat.boot, beat.revision, info, last_seq)
        )
        node = cluster.nodes[name]
        restarted = not old or (old.id, old.incarnation) != (up.node_id, up.incarnation)
        if restarted or (old and old.lost_at is not None):
            cluster.note("info", "node joined", node=name, version=info.version)
            node.applied = up.applied
        if restarted and old:
            node.mix_version = 0
            node.rivals.clear()
            # Restarting the agent is how a node is usually mended.
            self._failures.resume(node)
            cluster.queue.ask_again(node, only_if_busy=False)
        return node

    def _settle_attempts(self, old: Node, up: Up, beat: Heartbeat) -> None:
        """Lose what the node no longer has, and adopt what was given up but still runs."""
        cluster, name, is_same = self._cluster, old.info.name, old.id == up.node_id
        held = set(beat.held) if is_same else set()
        if not is_same or old.boot != beat.boot:
            cause = "its machine restarted" if is_same else "another machine took its node's name"
            for attempt in [a for seq, a in cluster.state.live[name].items() if seq not in held]:
                self._reports.lose(attempt, cause)
        for seq in sorted(held & old.missing.keys()):
            if cluster.state.adoptable(name, seq):
                cluster.record(records.AttemptAdopted(name, seq))

    def _hear(self, node: NodeState, up: Up) -> None:
        cluster, reports = self._cluster, self._reports
        stored, live = cluster.stored(node), cluster.state.live[node.name]
        node.heard = self.listened_s
        node.applied = max(node.applied, up.applied)
        if up.self_check:
            node.self_check, node.clock_offset_s = up.self_check, up.self_check.time - cluster.clock.wall
        ack, strays = Ack(), []
        for item in up.items:
            if isinstance(item, Ended | Returned):
                if attempt := live.get(item.seq):
                    if isinstance(item, Ended):
                        reports.ended(node, attempt, item)
                    else:
                        reports.returned(node, attempt, item)
                elif isinstance(item, Ended) and item.result:
                    reports.published_late(node, item.result)
                ack.ended.append(item.seq)
            elif isinstance(item, Bid | Decline):
                self._scheduler.answered(node, item)
            elif isinstance(item, Started):
                if attempt := live.get(item.seq):
                    reports.started(attempt, item)
                else:
                    strays.append(item.seq)
                ack.started.append(item.seq)
            elif isinstance(item, Present):
                if attempt := live.get(item.seq):
                    self._rendezvous.hear(attempt, item)
            elif isinstance(item, Heartbeat):
                strays += self._reconcile(node, item, up.applied)
                self._delivery.send_timeouts(node)
            elif isinstance(item, Goodbye) and not stored.stopped:
                cluster.record(records.NodeStopped(node.name))
                cluster.note("info", "node stopped", node=node.name, running=len(live))
        if ack.started or ack.ended:
            cluster.send(node, ack)
        if strays:
            cluster.send(node, Stop(strays))
        if not stored.stopped:
            self._note_alive(node)

    def _note_alive(self, node: NodeState) -> None:
        if not node.connected:
            self._cluster.set_connected(node, True)
            self._delivery.send_pending(node)
        for node_id, (incarnation, _) in node.rivals.items():
            reason = f"a running agent already has the name {node.name!r}: choose another with --name"
            self._tell(node.subject, node_id, incarnation, Refusal(reason))
        node.rivals.clear()

    def _reconcile(self, node: NodeState, beat: Heartbeat, applied: int) -> list[int]:
        """Compare what the node holds with the state, and return what it should not be running."""
        cluster = self._cluster
        stored, live, held = cluster.stored(node), cluster.state.live[node.name], set(beat.held)
        if not held:
            node.empty_through = max(node.empty_through, applied)
        if beat.revision > stored.revision:
            cluster.send(node, Introduce())
        elif beat.info:
            cluster.send(node, Welcome(beat.revision, self.heartbeat_s))
        # A node keeps whatever it started until its end is acknowledged, so it never started these.
        for attempt in [a for seq, a in live.items() if seq <= applied and seq not in held]:
            if attempt.started_at is None:
                self._reports.returned(node, attempt, None)
            else:
                self._reports.lose(attempt, "its node has no record of it")
        for attempt in filter(None, map(live.get, beat.publishing)):
            self._reports.publishing(node, attempt)
        return [seq for seq in beat.held if seq not in live]

    def echo(self) -> None:
        """The requester heard its own message. A long wait for it was an outage, and counts for little."""
        cluster, config = self._cluster, self._cluster.config
        self.listened_s += min(cluster.clock.mono - self._echoed_at, 2 * self.echo_s)
        self._echoed_at = cluster.clock.mono
        self._rendezvous.forget_ended()
        cut = self.listened_s - config.lost_after_s / 2
        quiet = [p for p in cluster.nodes.values() if p.heard < cut and cluster.stored(p).lost_at is None]
        silent = sum(not cluster.stored(node).stopped for node in quiet)
        expected = cluster.node_index.supply.total() - (len(quiet) - silent)
        # So many at once points at the network or at this requester, and their tasks are likely running.
        paused = silent >= _MANY_SILENT and 2 * silent > expected
        if paused and not self._paused:
            cluster.note(
                "warning", "many nodes fell silent together, so their tasks stay for now", nodes=silent
            )
        if self._paused and not paused:
            # Nodes come back one by one after an outage, and the last of them need a moment too.
            for node in quiet:
                node.heard = node.heard if cluster.stored(node).stopped else cut
        self._paused = paused
        for node in quiet:
            cluster.set_connected(node, False)
            patient = paused or cluster.stored(node).stopped or cluster.stored(node).released
            limit_s = max(config.lost_after_s, config.restart_grace_s if patient else 0)
            if self.listened_s - node.heard > limit_s:
                cluster.note(
                    "warning", "node lost", node=node.name, running=len(cluster.state.live[node.name])
                )
                self._lose(node, f"its node was silent for {format_duration(limit_s)}")

    def _lose(self, node: NodeState, cause: str) -> None:
        cluster = self._cluster
        for attempt in list(cluster.state.live[node.name].values()):
            self._reports.lose(attempt, cause)
        cluster.record(records.NodeLost(node.name, cluster.clock.wall))

    def retire(self, name: str, cause: str) -> None:
        """The node's machine is gone for good. What still ran there is lost, for this `cause`."""
        if node := self._cluster.nodes.get(name):
            self._lose(node, cause)
            self._forget(name)

    def forget_lost_nodes(self) -> None:
        """A drained one stays, or it would come back undrained. One with a token keeps its name."""
        cutoff = self._cluster.clock.wall - min(self._cluster.config.keep_jobs_s, _LOST_NODES_KEPT_S)
        for name, node in list(self._cluster.state.nodes.items()):
            is_kept = node.draining or (name in self.token_nodes and not node.released)
            if node.lost_at is not None and node.lost_at < cutoff and not is_kept:
                self._forget(name)

    def _forget(self, name: str) -> None:
        self._failures.resume(self._cluster.nodes[name])
        self._cluster.record(records.NodeForgotten(name))

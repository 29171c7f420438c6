"""What only admins change: the nodes, and what follows from a change in who may connect."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bidwire_requester.api.caller import Caller
from bidwire_requester.api.job_changes import JobChanges
from bidwire_requester.api.views import node_view
from bidwire_requester.attempts.delivery import Delivery
from bidwire_requester.attempts.failures import Failures
from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.node_description import OWN_LABELS, parse_labels
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import Introduce
from bidwire_shared.protocol.node_views import NodeView
from bidwire_shared.protocol.subjects import subject_id

# A node that has not answered for this long, though asked again and again, is taken for dead.
_ANSWER_S = 3.0
_CALL_KEPT_S = 15.0


@dataclass
class Admin:
    """`_retire` takes a node's name, and why what still ran there is lost."""

    _cluster: SchedulerState
    _delivery: Delivery
    _failures: Failures
    _jobs: JobChanges
    _retire: Callable[[str, str], None]
    # For each node that `forget` is calling: since when, and when it had last been heard.
    _called: dict[str, tuple[float, float]] = field(default_factory=dict)

    def _node(self, caller: Caller, to: str, name: str) -> NodeState:
        caller.must_be_admin(f"{to} a node")
        return self._cluster.nodes[self._cluster.lookup.node(name)]

    def drain(self, caller: Caller, command: api.Drain) -> NodeView:
        cluster, node = self._cluster, self._node(caller, "drain", command.node)
        cluster.record(records.NodeDrained(node.name, True, command.evict, command.grace_s))
        caller.audit(cluster, "drain", node.name, "--evict" if command.evict else "")
        self._delivery.send_pending(node)
        return node_view(cluster, node)

    def resume(self, caller: Caller, command: api.Resume) -> NodeView:
        cluster, node = self._cluster, self._node(caller, "resume", command.node)
        cluster.record(records.NodeDrained(node.name, False))
        caller.audit(cluster, "resume", node.name)
        self._failures.resume(node)
        self._delivery.send_pending(node)
        return node_view(cluster, node)

    def label(self, caller: Caller, command: api.Label) -> NodeView:
        cluster, node = self._cluster, self._node(caller, "label", command.node)
        parse_labels({key: value or "" for key, value in command.labels.items()})
        changes = {key: value for key, value in command.labels.items() if node.info.labels.get(key) != value}
        if changes:
            then = (node.info.labels | changes).items()
            parse_labels({key: value for key, value in then if value is not None and key not in OWN_LABELS})
            cluster.record(records.NodeLabelled(node.name, changes))
            words = (
                f"--remove {key}" if value is None else f"{key}={value}" for key, value in changes.items()
            )
            caller.audit(cluster, "label", node.name, " ".join(words))
        return node_view(cluster, node)

    def forget(self, caller: Caller, command: api.Forget) -> NodeView:
        cluster, node = self._cluster, self._node(caller, "forget", command.node)
        stored = cluster.stored(node)
        if not stored.stopped and stored.lost_at is None:
            self._check_dead(node)
        view = node_view(cluster, node)
        self._retire(node.name, f"{caller.client} removed its node with `bidwire forget`")
        caller.audit(cluster, "forget", node.name)
        return view

    def _check_dead(self, node: NodeState) -> None:
        """Heartbeats are far apart, so this calls the node, and has the client ask again meanwhile."""
        now = self._cluster.clock.mono
        self._called = {name: call for name, call in self._called.items() if call[0] > now - _CALL_KEPT_S}
        since, heard = self._called.setdefault(node.name, (now, node.heard))
        if node.heard > heard:
            del self._called[node.name]
            raise InputError(
                f"the node {quoted(node.name)} is running: `bidwire drain` it and stop its agent first,"
                " or cut it off with `bidwire revoke`",
                "running",
            )
        if now < since + _ANSWER_S:
            self._cluster.send(node, Introduce())
            raise ClusterError(f"it is calling the node {quoted(node.name)}: try again", "busy")

    def access_changed(self, caller: Caller, change: api.AccessChanged) -> None:
        """The audit entry comes last, so that a change which a crash cut short is done again."""
        cluster, by, name = self._cluster, Caller(subject_id(change.by), True), subject_id(change.name)
        caller.must_be_admin("report a change of access")
        if change.number <= cluster.state.audit.access_seen.get(change.list_id, 0):
            return
        if change.action == "revoke" and change.role == "node":
            self._retire(change.name, f"{by.client} revoked its node")
        elif change.role == "node":
            if change.name in cluster.nodes:
                cluster.record(records.NodeReleased(change.name))
        elif change.action == "revoke" and not change.keep_jobs:
            self._jobs.cancel_all(by, api.CancelAll(name), most=None)
            cluster.record(records.SecretsRevoked(name))
        detail = change.role + " --admin" * change.admin + " --keep-jobs" * change.keep_jobs
        number = (change.list_id, change.number)
        cluster.record(records.Audited(change.at, by.client, change.action, change.name, detail, "", number))

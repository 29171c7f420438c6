"""What the records about nodes do."""

from bidwire_requester.state import records
from bidwire_requester.state.contents import Contents, Effects
from bidwire_requester.state.entities import (
    Node,
)


def _joined(state: Contents, record: records.NodeJoined) -> None:
    name = record.info.name
    old = state.nodes.get(name)
    state.live.setdefault(name, {})
    state.nodes[name] = Node(
        record.node_id,
        record.info,
        record.incarnation,
        record.boot,
        record.revision,
        record.last_seq,
    )
    if old:
        state.nodes[name].draining = old.draining
        state.nodes[name].keep_labels(old)


def _node_stopped(state: Contents, record: records.NodeStopped) -> None:
    state.nodes[record.node].stopped = True


def _node_lost(state: Contents, record: records.NodeLost) -> None:
    state.nodes[record.node].lost_at = record.at


def _drained(state: Contents, record: records.NodeDrained) -> None:
    state.nodes[record.node].draining = record.draining
    for there in state.live[record.node].values() if record.evict else ():
        for attempt in state.jobs[there.job].running_with(there):
            attempt.stop = attempt.stop or "evict"
            attempt.limit_grace(record.grace_s)


def _labelled(state: Contents, record: records.NodeLabelled) -> None:
    state.nodes[record.node].label(record.labels)


def _released(state: Contents, record: records.NodeReleased) -> None:
    state.nodes[record.node].released = True


def _node_forgotten(state: Contents, record: records.NodeForgotten) -> None:
    state.forgotten_seq = max(state.forgotten_seq, state.nodes[record.node].last_seq)
    del state.nodes[record.node], state.live[record.node]


EFFECTS: Effects = {
    records.NodeJoined: _joined,
    records.NodeStopped: _node_stopped,
    records.NodeLost: _node_lost,
    records.NodeDrained: _drained,
    records.NodeLabelled: _labelled,
    records.NodeReleased: _released,
    records.NodeForgotten: _node_forgotten,
}

"""The nodes' room as it would be after some tasks had started and others had stopped."""

from collections import Counter

from bidwire_requester.nodes.node_state import NodeState
from bidwire_shared.model.resources import Resources, Room, Shares
from bidwire_shared.model.volumes import Picks


class WhatIf:
    """It holds only the differences, so it is cheap to make, and the nodes themselves never change."""

    def __init__(self) -> None:
        self.rooms: dict[NodeState, Room] = {}
        # How many tasks it has put on each node.
        self.started: Counter[NodeState] = Counter()

    def room(self, node: NodeState) -> Room:
        return self.rooms.get(node, node.room)

    def start(self, node: NodeState, need: Resources, shares: Shares, picks: Picks = ()) -> None:
        self.rooms[node] = self.room(node).take(need, shares, picks)
        self.started[node] += 1

    def stop(self, node: NodeState, seq: int) -> None:
        self.rooms[node] = self.room(node).give(*node.claims[seq])

    def spare(self, node: NodeState, seq: int) -> bool:
        """Undo a stop, if what has been started still fits."""
        need, shares, picks = node.claims[seq]
        room = self.room(node).take(need, shares, picks)
        used = [room.gpu_milli[device] for device, _ in shares]
        used += [volume.free_bytes for index, volume in enumerate(room.volumes) if index in picks]
        if is_spared := min(room.cpu_milli, room.memory_bytes, room.disk_bytes, *used) >= 0:
            self.rooms[node] = room
        return is_spared

"""The nodes that have gained room since the last scheduling pass, and which needs they could meet."""

from collections.abc import Iterable

from bidwire_requester.nodes.node_state import NodeState
from bidwire_shared.model.resources import Resources, Room, fits


class Openings:
    """Rooms only shrink during a pass, so a ceiling taken earlier in it rules most needs out at a glance."""

    def __init__(self, nodes: Iterable[NodeState], least_cpu_milli: int) -> None:
        self._nodes = list(nodes)
        self._least_cpu_milli = least_cpu_milli
        self._ceiling: Room | None = None

    def __len__(self) -> int:
        return len(self._nodes)

    def pruned(self) -> list[NodeState]:
        """Without those that have filled up since."""
        self._nodes = [node for node in self._nodes if node.room.cpu_milli >= self._least_cpu_milli]
        return self._nodes

    def could_take(self, need: Resources) -> bool:
        ceiling = None if need.volumes else self._ceiling
        if ceiling and (
            not ceiling.covers(need) or (need.gpu_count and ceiling.gpu_milli[0] < max(need.gpu_milli, 1))
        ):
            return False
        if any(fits(node.info.hardware, node.room, need) for node in self._nodes):
            return True
        if rooms := [node.room for node in self.pruned()]:
            self._ceiling = Room(
                max(room.cpu_milli for room in rooms),
                max(room.memory_bytes for room in rooms),
                max(room.disk_bytes for room in rooms),
                (max(sum(milli for milli in room.gpu_milli if milli > 0) for room in rooms),),
            )
        return False

"""Packs tasks onto equal, empty nodes, first fit. Nodes with equal room are one entry, however many."""

from msgspec.structs import replace

from bidwire_shared.model.resources import Hardware, Resources, Room, usable_devices
from bidwire_shared.model.volumes import Volumes, after_taking, pick_volumes

# An agent runs no more than this, however little each task asks for.
_MOST_TASKS = 4096
# Gaps in nodes from further back are given up, which bounds the cost of a shape.
_OPEN_GROUPS = 32


class Packing:
    def __init__(self, hardware: Hardware, room: Room) -> None:
        self.nodes = 0
        self._hardware, self._room = hardware, room
        self._groups: list[tuple[Room, int]] = []

    def add(self, need: Resources, tasks: int, most_nodes: int) -> int:
        """Returns how many of the tasks did not fit on `most_nodes` nodes in all."""
        if each := how_many(self._hardware, self._room, need):
            tasks = self._fill(need, tasks)
            self.grow_to(min(self.nodes + -(-tasks // each), most_nodes))
        return self._fill(need, tasks)

    def grow_to(self, nodes: int) -> None:
        if nodes > self.nodes:
            self._groups.append((self._room, nodes - self.nodes))
            self.nodes = nodes

    def _fill(self, need: Resources, tasks: int) -> int:
        groups = []
        for room, count in self._groups:
            nodes = count
            each = how_many(self._hardware, room, need) if tasks else 0
            while each and tasks and nodes:
                each = min(each, tasks)
                filled = min(tasks // each, nodes)
                groups.append((room_after(self._hardware, room, need, each), filled))
                tasks, nodes = tasks - filled * each, nodes - filled
            if nodes:
                groups.append((room, nodes))
        self._groups = groups[-_OPEN_GROUPS:]
        return tasks


def how_many(hardware: Hardware, room: Room, need: Resources) -> int:
    if not room.covers(need):
        return 0
    amounts = (
        (room.cpu_milli, need.cpu_milli),
        (room.memory_bytes, need.memory_bytes),
        (room.disk_bytes, need.disk_bytes),
    )
    limits = [_MOST_TASKS, *(free // asked for free, asked in amounts if asked)]
    if need.gpu_count:
        shares = sum(room.gpu_milli[i] // share for i, share in usable_devices(hardware, room, need))
        limits.append(shares // need.gpu_count)
    return _with_volumes(room.volumes, need, min(limits))[0] if need.volumes else min(limits)


def _with_volumes(volumes: Volumes, need: Resources, most: int) -> tuple[int, Volumes]:
    """How many tasks, up to `most`, find their volumes, and what they leave."""
    tasks = 0
    while tasks < most and (picks := pick_volumes(volumes, need.volumes)):
        volumes, tasks = after_taking(volumes, need.volumes, picks), tasks + 1
    return tasks, volumes


def room_after(hardware: Hardware, room: Room, need: Resources, tasks: int) -> Room:
    """The fullest devices are filled first, which keeps whole ones free."""
    left, taken = tasks * need.gpu_count, []
    for index, share in sorted(
        usable_devices(hardware, room, need), key=lambda pair: room.gpu_milli[pair[0]]
    ):
        times = min(room.gpu_milli[index] // share, left)
        taken.append((index, times * share))
        left -= times
    room = room.take(need, (), times=tasks).take(Resources(cpu_milli=0), tuple(taken))
    return replace(room, volumes=_with_volumes(room.volumes, need, tasks)[1]) if need.volumes else room
